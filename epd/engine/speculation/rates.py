"""How often drafts have lately been accepted."""


class Rate:
    """A running share of hits, which returns to its prior while nothing is counted.

    So a source whose drafts were bad is tried again now and then, and no more than that.
    """

    def __init__(self, prior: "Rate | float", weight: float, steps: float) -> None:
        """The prior counts as `weight` drafts. A draft is remembered for about `steps` steps."""
        self._prior = prior
        self._weight = weight
        self._decay = 1 - 1 / steps
        self._hits = self._drafts = 0.0

    def __float__(self) -> float:
        return (self._hits + float(self._prior) * self._weight) / (self._drafts + self._weight)

    def count_step(self, hits: int, drafts: int) -> None:
        self._hits = self._hits * self._decay + hits
        self._drafts = self._drafts * self._decay + drafts
