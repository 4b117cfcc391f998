"""Messages to tokens and tokens to text: templates, planning and output parsers."""
