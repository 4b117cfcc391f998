"""Keep what speculation needs of a decode step, besides its logits."""

from collections.abc import Sequence

from torch import Tensor

from epd.kernels import ops
from epd.kernels.program import Program


class Recorder:
    """Runs in place of a decoder's program, and keeps its output and its recurrent layers' inputs.

    It is for the CPU's kernels, whose delta rule leaves its input as it was.
    """

    def __init__(self, program: Program, most_rows: int) -> None:
        """A step of more than `most_rows` is not recorded, since that would hold much memory."""
        rules = [op for op in program.source if isinstance(op, ops.DeltaRule)]
        self.recurrent_groups: Sequence[str] = list({op.cache.group: None for op in rules})
        self._plain, self._most_rows = program, most_rows
        [self._output], self._inputs = program.results, ops.inputs_of(rules)
        self._recording = Program(program.kernels, program.source, [self._output, *self._inputs])
        self._rules = Program(program.kernels, rules, [])
        self._recorded: dict[ops.Value, Tensor] = {}

    @property
    def hidden(self) -> Tensor | None:
        """The last layer's output for each row, or None if the latest step was not recorded."""
        return self._recorded.get(self._output)

    def __call__(self, tensors: dict[ops.Value, Tensor], caches: ops.Caches) -> None:
        self.clear()
        if len(next(iter(tensors.values()))) > self._most_rows:
            self._plain(tensors, caches)
            return
        self._recording(tensors, caches)
        self._recorded = dict(tensors)

    def replay(self, rows: Tensor, caches: ops.Caches) -> None:
        """Advance the recurrent states of `caches` through these rows of the recorded step."""
        self._rules({value: self._recorded[value][rows] for value in self._inputs}, caches)

    def clear(self) -> None:
        self._recorded = {}
