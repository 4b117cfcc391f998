"""How far each fast mode and each quantised copy is from float32. See scripts/benchmark."""

import argparse
import sys
from contextlib import closing
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from epd.kernels.select import fastest_dtype
from epd.models.hub import open_model
from scripts.benchmarks import quality_reference
from scripts.benchmarks.quality_decoders import CPU, Epd, LlamaCpp
from scripts.benchmarks.quality_reference import QUESTION
from tests.support.local import serve_locally
from tests.support.oracle import Oracle
from tests.support.pictures import ask, photo
from tests.support.quantize import CompressedTensors, Fp8, fp8, ints, write_quantized

SETS = "photographs", "pages"
MODES = "float16", "bfloat16", "int8", "int4", "q8_0", "q4_0"  # the last two are llama.cpp's
AGREEMENT_FLOORS = {"int8": 0.95, "int4": 0.88}
TEXT_FLOORS = {"int8": 0.99}
ROWS_AT_ONCE = 128
SERVED_TOKENS = 32
COPIES = {  # of the decoder's layers, rounded to the nearest level with no calibration data
    "four bits in groups of 32, with zeros": CompressedTensors(ints(4, 32, zeros=True)),
    "FP8 by block": Fp8(fp8("block", block_structure=[128, 128])),
}


def open_decoder(model, mode):
    family = open_model(model)
    if mode.startswith("q"):
        return LlamaCpp(model, mode, family.decoder.vocab_size)
    return Epd(family, fastest_dtype(CPU), mode) if mode.startswith("int") else Epd(family, mode)


def forced(decoder, answer):
    """The decoder's top token at each position of the reference's answer, and its KL there.

    The KL takes the tokens outside the reference's top few as one.
    """
    decoder.prefill(answer)
    start, inputs = len(answer.prompt) - 1, answer.prompt[-1:] + answer.tokens[:-1]
    tops, logprobs = [], []
    for first in range(0, len(inputs), ROWS_AT_ONCE):
        rows = slice(first, first + ROWS_AT_ONCE)
        logits = decoder.forward(start + first, inputs[rows])
        tops.append(logits.argmax(dim=1))
        logprobs.append(logits.double().log_softmax(dim=1).gather(1, answer.top_tokens[rows]))
    expected, actual = _with_the_rest(answer.top_logprobs), _with_the_rest(torch.cat(logprobs))
    return torch.cat(tops), (expected * (expected / actual).log()).sum(dim=1)


def _with_the_rest(logprobs):
    top = logprobs.double().exp()
    shares = torch.cat([top, 1 - top.sum(dim=1, keepdim=True)], dim=1).clamp(min=1e-12)
    return shares / shares.sum(dim=1, keepdim=True)


def greedy(decoder, answer, tops):
    """The decoder's own answer. `tops` is from `forced`, and gives it up to its first deviation."""
    same = next((n for n, token in enumerate(answer.tokens) if token != tops[n]), len(tops))
    tokens, end = tops[: same + 1].tolist(), answer.tokens[-1]
    while tokens[-1] != end and len(tokens) < 2 * len(answer.tokens):
        logits = decoder.forward(len(answer.prompt) + len(tokens) - 1, tokens[-1:])
        tokens.append(int(logits.argmax()))
    return tokens


def measure(label, decoder, answers, tokenizer=None):
    """Print the figures, and return whether they meet the floors. A tokenizer adds the text's."""
    agreed, divergences, texts = [], [], []
    for answer in answers:
        tops, divergence = forced(decoder, answer)
        agreed.append(tops == answer.top_tokens[:, 0])
        divergences.append(divergence)
        if tokenizer:
            both = map(tokenizer.decode, (answer.tokens, greedy(decoder, answer, tops)))
            texts.append(SequenceMatcher(None, *both, autojunk=False).ratio())
    agreement = torch.cat(agreed).float().mean()
    is_met = agreement >= AGREEMENT_FLOORS.get(label, 0)
    is_met = is_met and all(share >= TEXT_FLOORS.get(label, 0) for share in texts)
    print(
        f"  {label}: the top token agrees in {agreement:.1%} of {sum(map(len, agreed)):,}, and the "
        f"mean KL is {torch.cat(divergences).mean():.2g}.",
        *[f"The same text, by page: {', '.join(f'{share:.1%}' for share in texts)}."] * bool(texts),
        *["BELOW ITS FLOOR."] * (not is_met),
        flush=True,
    )
    return is_met


def served_beside_twin(folder, twin):
    """Serve a quantised copy split in float32, and compare it with its twin in transformers."""
    messages, oracle = ask(photo("coffee.png"), QUESTION, detail="low"), Oracle(twin)
    with serve_locally(folder, "1E1P1D", dtype="float32", kv_cache_bytes=64 << 20) as server:
        [choice] = server.chat(messages, SERVED_TOKENS, logprobs=True).choices
    tokens = zip(choice.token_ids, oracle.greedy(messages, SERVED_TOKENS).token_ids, strict=True)
    logprobs = zip(choice.logprobs.content, oracle.logprobs(messages, SERVED_TOKENS), strict=True)
    print(
        f"  Served in float32, {sum(a == b for a, b in tokens)} of {SERVED_TOKENS} tokens are its "
        f"twin's, with logprobs within {max(abs(a.logprob - b) for a, b in logprobs):.1g}.",
        flush=True,
    )


def measure_copies():
    model, answers = quality_reference.photographs()
    for label, recipe in COPIES.items():
        with TemporaryDirectory() as scratch:
            folder, twin = Path(scratch, "copy"), Path(scratch, "twin")
            source = open_model(model).checkpoint.folder
            write_quantized(source, folder, recipe, twin, "model.text_model")
            measure(label, Epd(open_model(str(folder)), fastest_dtype(CPU)), answers)
            served_beside_twin(folder, twin)


def measure_modes(name, modes, pages):
    """Returns whether all meet their floors."""
    is_pages = name == "pages"
    model, answers = quality_reference.pages(pages) if is_pages else quality_reference.photographs()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model) if is_pages else None
    print(f"{len(answers)} {name}, with {model}:")
    is_met = True
    for mode in modes:
        with closing(open_decoder(model, mode)) as decoder:
            is_met &= measure(mode, decoder, answers, tokenizer)
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", choices=SETS, nargs="+", default=SETS)
    parser.add_argument("--modes", choices=MODES, nargs="+", default=MODES)
    parser.add_argument("--pages", type=int, default=2)
    parser.add_argument("--copies", action="store_true", help="measure only the quantised copies")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.copies:
        measure_copies()
        return
    are_met = [measure_modes(name, arguments.modes, arguments.pages) for name in arguments.sets]
    if not all(are_met):
        sys.exit("A mode is below its floor.")


if __name__ == "__main__":
    main()
