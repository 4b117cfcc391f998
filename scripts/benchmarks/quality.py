"""How far each fast mode is from transformers in float32. See scripts/benchmark."""

import torch
import transformers

from epd.config import DEFAULT_MODEL
from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.kernels.select import decoder_kernels, fastest_dtype, tower_kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.family import PartPixels
from epd.models.hub import open_model
from epd.protocol.prompt import blocks_for
from tests.support.oracle import Oracle
from tests.support.pictures import ask, photo

CPU = torch.device("cpu")
TOKENS = 128
PHOTOS = "astronaut.png camera.png chelsea.png coffee.png coins.png motorcycle_left.png rocket.jpg"
PHOTOS += " hubble_deep_field.jpg"


def reference():
    """Each photograph's pixels, its prompt and answer, and the answer's log-probabilities."""
    oracle = Oracle(DEFAULT_MODEL)
    question = "Describe this picture in great detail."
    rows = [oracle.inputs(ask(photo(name), question, detail="low")) for name in PHOTOS.split()]
    batch = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    output = oracle.model.generate(
        **batch, **lengths, use_cache=True, output_logits=True, return_dict_in_generate=True
    )
    pixels = ((batch["pixel_values"] + 1) * 127.5).round().to(torch.uint8).movedim(2, -1)
    expected = torch.stack(output.logits, dim=1).log_softmax(dim=-1)
    return pixels.contiguous(), output.sequences[:, :-1], expected, oracle.model.config


def forced(family, dtype, int8, pixels, sequences, placeholder):
    """The log-probabilities that epd gives at each token of the same answers."""
    tower = family.load_tower(family.weights(), tower_kernels(CPU, dtype, int8))
    kernels, length = decoder_kernels(CPU, dtype, int8), sequences.shape[1]
    runner = Runner(Decoder(family.decoder, family.weights(), kernels, Ranks()), 64)
    for tile, tokens in zip(pixels, sequences.tolist(), strict=True):
        rows = [row for row, token in enumerate(tokens) if token == placeholder]
        piece = SequenceSlice(0, length, range(blocks_for(length)))
        [embeddings] = tower([PartPixels(tile, None)])
        step = StepInput(runner.in_every_group(piece), tokens, rows, range(length - TOKENS, length))
        yield runner.forward(step, embeddings.to(dtype)).log_softmax(dim=-1)


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pixels, sequences, expected, config = reference()
    family, fastest = open_model(DEFAULT_MODEL), fastest_dtype(CPU)
    for name, int8 in [("float16", False), ("bfloat16", False), (fastest, True)]:
        mode = getattr(torch, name), int8
        actual = torch.stack(list(forced(family, *mode, pixels, sequences, config.image_token_id)))
        agreed = actual.argmax(dim=-1) == expected.argmax(dim=-1)
        divergence = (expected.exp() * (expected - actual)).sum(dim=-1).mean()
        print(
            f"{'int8' if int8 else name}: the top token agrees in {agreed.float().mean():.1%} of "
            f"{agreed.numel():,}, and the mean KL is {divergence:.2g}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
