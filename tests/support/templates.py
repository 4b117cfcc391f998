"""Chat templates that behave as the families' published ones do, in what they show and drop."""

SMOLVLM = """\
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
{{- '<end_of_utterance>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

_SHOW = """\
{%- macro show(content) %}
{%- if content is string %}{{ content }}{% else %}
{%- for part in content %}
{%- if part.type == 'text' %}{{ part.text }}
{%- else %}{{ '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}{% endif %}
{%- endfor %}
{%- endif %}
{%- endmacro %}
"""
_ANSWER = "{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

# Any role is printed as it is. It knows nothing of tools.
QWEN2 = (
    _SHOW
    + """\
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\\nHelp.<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + show(message.content) + '<|im_end|>\\n' }}
{%- endfor %}
"""
    + _ANSWER
)

# It has a tool format, and drops any system message but the first.
QWEN3 = (
    _SHOW
    + """\
{%- if tools or messages[0].role == 'system' %}
{{- '<|im_start|>system\\n' }}
{%- if messages[0].role == 'system' %}{{ show(messages[0].content) }}{% endif %}
{%- for tool in tools or [] %}{{ '\\nTool: ' + tool | tojson }}{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages if message.role != 'system' %}
{%- if message.role == 'tool' %}
{{- '<|im_start|>user\\n<tool_response>' + show(message.content) + '</tool_response>' }}
{%- else %}
{{- '<|im_start|>' + message.role + '\\n' + show(message.content) }}
{%- for call in message.tool_calls %}
{{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
{%- endfor %}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
"""
    + _ANSWER
)

# No start token, images before text, only the first part of other turns, and no other roles.
LLAVA = """\
{%- for message in messages %}
{%- if message.role == 'user' %}
{{- '[INST] ' }}
{%- for part in message.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}
{%- for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}
{{- ' [/INST]' }}
{%- elif message.role == 'assistant' %}
{%- generation %}{{ ' ' + message.content[0].text + eos_token }}{% endgeneration %}
{%- elif message.role == 'system' %}{{ '<<SYS>>' + message.content[0].text + '<</SYS>>' }}
{%- else %}{{ raise_exception('Unknown role') }}
{%- endif %}
{%- endfor %}"""

# A text-only model's: content must be a string.
TEXT = (
    """\
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
"""
    + _ANSWER
)
