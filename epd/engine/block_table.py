"""Which blocks one sequence has in one cache group."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class BlockTable:
    blocks: list[int] = field(default_factory=list)
    first: int = 0  # the entries before this have left the attention window, and are not held
    # Copy on write: a block that others also hold. The next step copies it into the sequence's own
    # block before it writes there.
    copy_from: int | None = None

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first :] + ([] if self.copy_from is None else [self.copy_from])
