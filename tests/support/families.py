"""Every tiny model, by name. Each one here is compared with transformers in test_exact.py."""

from tests.support import tiny, tiny_gemma, tiny_pixtral_paddle, tiny_qwen

# A function for each name, which writes the checkpoint into a folder and returns the folder.
FAMILIES = {
    **tiny.WRITERS,
    **tiny_gemma.WRITERS,
    **tiny.TEXT_WRITERS,
    **tiny_qwen.WRITERS,
    **tiny_pixtral_paddle.WRITERS,
}
