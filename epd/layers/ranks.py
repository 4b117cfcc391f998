"""The ranks that share one decoder's work."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Topic(IntEnum):
    """Messages keep their order within a topic, and no topic waits for another."""

    STEP = 0
    ORDER = 1
    REPORT = 2


class Ranks:
    """A rank on its own. `epd.cluster.group` has the subclass for tensor parallelism."""

    rank = 0
    size = 1

    def share(self, count: int) -> slice:
        """This rank's run of `count` rows or columns. The last rank may get fewer."""
        each = -(-count // self.size)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def sum(self, x: "Tensor") -> "Tensor":
        """An all-reduce: on every rank, `x` becomes the sum of all ranks' `x`."""
        return x

    def broadcast(self, x: "Tensor") -> "Tensor":
        """Fill `x` with rank 0's."""
        return x

    def join(self, x: "Tensor") -> "Tensor":
        """An all-gather: every rank's columns side by side. All must have equally many."""
        return x

    def all_gather(self, message: Any) -> list[Any]:
        return [message]

    def send(self, rank: int, topic: Topic, message: Any) -> None:
        """This and `receive` wait for the other side, and raise WorkerLost if it is gone."""
        raise ValueError(f"there is no rank {rank}")

    def receive(self, rank: int, topic: Topic) -> Any:
        raise ValueError(f"there is no rank {rank}")
