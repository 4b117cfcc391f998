"""Which matrices bear four bits. A process without torch asks too, to estimate memory."""

import re

_NARROW = 2048  # a decoder of less width loses too much if all of its matrices have four bits


def bears_four_bits(name: str, is_gated: bool, width: int, layers: int) -> bool:
    """Whether the matrix `name`, in a decoder of `width` and `layers`, keeps enough quality.

    A narrow decoder has four bits only in its MLPs' gate and up projections, which cost the least
    error for their size. Those of the last fifth of its layers cost the most among them.
    """
    if width >= _NARROW:
        return True
    layer = re.search(r"layers\.(\d+)\.", name)
    return is_gated and not (layer and int(layer[1]) >= layers - layers // 5)
