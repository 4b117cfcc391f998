"""Divide a rank's memory among a model's cache groups."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

from epd.engine.cache.groups import layout_of
from epd.layers.caches import CacheGroup
from epd.protocol.prompt import blocks_for


@dataclass(frozen=True, slots=True)
class Demand:
    """The most that the settings let a worker be asked for."""

    sequences: int
    context: int  # tokens a sequence
    chunk: int  # tokens of one sequence in one step


def pool_sizes(
    block_bytes: Mapping[CacheGroup, int], room: int, demand: Demand, fill: bool
) -> dict[str, int]:
    """The blocks of each group. With `fill`, KV takes all the room, even beyond the demand.

    Windows and recurrent states need a fixed amount a sequence. They get that for every sequence,
    but at most half of the room, unless one sequence alone needs more. Full KV gets the rest.
    """
    growing = [group for group in block_bytes if layout_of(group).keeps_every_token]
    each = {
        group: layout_of(group).peak(demand.context, demand.chunk)
        for group in block_bytes
        if group not in growing
    }
    sizes: dict[str, int] = {}
    if each:
        fitting = room / sum(blocks * block_bytes[group] for group, blocks in each.items())
        sequences = min(fitting / 2 if growing else fitting, demand.sequences)
        longest = _longest_alone(block_bytes, room, demand)
        sizes = {
            group.name: max(int(blocks * sequences), layout_of(group).peak(longest, demand.chunk))
            for group, blocks in each.items()
        }
        room -= sum(sizes[group.name] * block_bytes[group] for group in each)
    if growing:
        blocks = max(room, 0) // sum(block_bytes[group] for group in growing)
        useful = demand.sequences * blocks_for(demand.context)
        sizes |= {group.name: blocks if fill else min(blocks, useful) for group in growing}
    return sizes


def _longest_alone(block_bytes: Mapping[CacheGroup, int], room: int, demand: Demand) -> int:
    """The tokens of the longest sequence that fits, if the room is divided for that one alone."""

    def needed(tokens: int) -> int:
        return sum(layout_of(g).peak(tokens, demand.chunk) * n for g, n in block_bytes.items())

    return bisect_right(range(1, demand.context + 1), room, key=needed)
