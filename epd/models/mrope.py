"""Three-axis positions, from a prompt's metadata alone."""

import numpy as np

from epd.errors import PlaceholderMismatch
from epd.protocol.prompt import Prompt


def mrope_positions(prompt: Prompt) -> tuple[tuple[tuple[int, ...], ...], int]:
    """Each token's time, row and column, and the delta for the tokens that follow the prompt.

    Text counts up on all three axes. A span spreads over its item's grid, and the text after it
    goes on from the largest position so far.
    """
    length = len(prompt.token_ids)
    positions = np.empty((3, length), np.int64)
    done = delta = 0
    for item in prompt.items:
        _, rows, columns = item.grid
        for span in item.spans:
            if rows * columns < 1 or span.length % (rows * columns):
                raise PlaceholderMismatch(f"A run of {span.length} placeholders is no whole grid.")
            positions[:, done : span.start] = np.arange(done, span.start) + delta
            cells = np.indices((span.length // (rows * columns), rows, columns)).reshape(3, -1)
            # In float32 as the models were trained: the rounding decides some of the times.
            cells[0] = cells[0].astype(np.float32) * np.float32(item.time_step)
            positions[:, span.start : span.end] = cells + span.start + delta
            done, delta = span.end, delta + int(cells.max()) + 1 - span.length
    positions[:, done:] = np.arange(done, length) + delta
    return tuple(map(tuple, positions.tolist())), delta
