"""Every tiny model, by name. Each one here is compared with transformers in test_exact.py."""

from tests.support import tiny, tiny_qwen

# A function for each name, which writes the checkpoint into a folder and returns the folder.
FAMILIES = {
    **tiny.WRITERS,
    **tiny.TEXT_WRITERS,
    **tiny_qwen.WRITERS,
}
