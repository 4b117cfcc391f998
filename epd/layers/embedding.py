"""A table of embeddings whose rows are divided among the tensor-parallel ranks."""

from torch import Tensor

from epd.kernels.reference import Lookup
from epd.layers.ranks import Ranks


def across_ranks(own_rows: Lookup, table_rows: int, ranks: Ranks) -> Lookup:
    """A lookup in the whole table, from one in this rank's share. All ranks must call it."""
    if ranks.size == 1:
        return own_rows
    own = ranks.share(table_rows)

    def lookup(token_ids: Tensor) -> Tensor:
        indices = token_ids - own.start
        nearest = indices.clamp(0, own.stop - own.start - 1)
        return ranks.sum(own_rows(nearest).masked_fill_((nearest != indices)[:, None], 0))

    return lookup
