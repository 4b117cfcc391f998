"""The name under which an item's embeddings are cached."""

from blake3 import blake3

from epd.models.family import ItemPlan


def mm_hash(model_identity: str, content_digest: bytes, plan: ItemPlan, reduced: bool) -> str:
    """The plan stands for every option that changes the embeddings or their positions."""
    digest = blake3(repr((model_identity, plan.recipe, plan.time_step, reduced)).encode())
    return digest.update(b"\0" + content_digest).hexdigest(16)


def adapted_hash(mm_hash: str, lora_digest: str) -> str:
    """The item's name under an adapter that touches the tower, and so has its own embeddings."""
    return blake3(f"{mm_hash} {lora_digest}".encode()).hexdigest(16)
