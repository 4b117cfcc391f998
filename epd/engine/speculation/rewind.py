"""Take rejected drafts out of a recurrent state, without running the model again."""

from collections.abc import Mapping

from epd.engine.runner import Runner
from epd.engine.scheduler import Chunk
from epd.kernels.batch import PagedBatch, SequenceSlice
from epd.kernels.device import upload
from epd.kernels.ops import Cache
from epd.layers.recorder import Recorder


def rewind(runner: Runner, recorder: Recorder, kept: Mapping[Chunk, int]) -> None:
    """Leave each chunk's state as it was after its `kept` rows. `recorder` has recorded the step.

    A step with drafts works on a copy of the state. The copy is made again, and the kept rows pass
    through the recurrence alone, which reads none of the model's matrices.
    """
    rows: list[int] = []
    chunks, first = [], 0
    for chunk, count in kept.items():
        if 0 < count < chunk.length:
            chunks.append(chunk)
            rows += range(first, first + count)
        first += chunk.length
    if not (chunks and recorder.recurrent_groups):
        return
    device, caches = runner.decoder.kernels.device, {}
    for name in recorder.recurrent_groups:
        pool = runner.pools[name]
        for group, source, target in (copy for chunk in chunks for copy in chunk.blocks.copies):
            if group == name:
                pool[target] = pool[source]
        slices = [SequenceSlice(c.start, kept[c], c.blocks.tables[name]) for c in chunks]
        caches[name] = Cache(pool, PagedBatch(slices, device))
    recorder.replay(upload(rows, device), caches)
    for chunk in chunks:
        chunk.blocks.rewound_to = chunk.start + kept[chunk]
