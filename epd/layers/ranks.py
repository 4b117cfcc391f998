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
    """A rank on its own. `epd.cluster.group` has the kind that has peers."""

    rank = 0
    size = 1

    def share(self, count: int) -> slice:
        """This rank's run of `count` things. The last may get fewer."""
        each = -(-count // self.size)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def sum(self, x: "Tensor") -> "Tensor":
        """Add every rank's `x` into it, on all of them."""
        return x

    def broadcast(self, x: "Tensor") -> "Tensor":
        """Fill `x` with rank 0's."""
        return x

    def join(self, x: "Tensor") -> "Tensor":
        """Every rank's columns side by side. All must have equally many."""
        return x

    def all_gather(self, message: Any) -> list[Any]:
        return [message]

    def send(self, rank: int, topic: Topic, message: Any) -> None:
        """This and `receive` wait for the other side, and raise WorkerLost if it is gone."""
        raise ValueError(f"there is no rank {rank}")

    def receive(self, rank: int, topic: Topic) -> Any:
        raise ValueError(f"there is no rank {rank}")
