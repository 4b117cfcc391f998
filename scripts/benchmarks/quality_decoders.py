"""The decoders that `quality.py` measures: epd's in any mode, and llama.cpp's in any format.

`prefill` takes all of a prompt but its last token. `forward` puts tokens in place of those from
`start` on, and returns their logits.
"""

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from epd.engine.runner import Runner, StepInput
from epd.kernels.batch import SequenceSlice
from epd.kernels.select import decoder_kernels, tower_kernels
from epd.layers.decoder import Decoder
from epd.layers.ranks import Ranks
from epd.models.family import PartPixels
from epd.protocol.prompt import blocks_for
from scripts.benchmarks import llama

CPU = torch.device("cpu")
CONTEXT = 4096


class Epd:
    """The tower and the decoder, both in the mode that a server would run them in."""

    def __init__(self, family, dtype, quantization=None):
        self._dtype = getattr(torch, dtype)
        mode = CPU, self._dtype, quantization
        self._tower = family.load_tower(family.weights(), tower_kernels(*mode))
        decoder = Decoder(family.decoder, family.weights(), decoder_kernels(*mode), Ranks())
        self._runner = Runner(decoder, blocks_for(CONTEXT))

    def prefill(self, answer):
        tiles = [self._tower([PartPixels(tile[None], None)])[0] for tile in answer.tiles]
        self._run(0, answer.prompt[:-1], [0], answer.placeholders, torch.cat(tiles).to(self._dtype))

    def forward(self, start, tokens):
        return self._run(start, tokens, range(len(tokens)), [], None)

    def close(self):
        del self._tower, self._runner

    def _run(self, start, tokens, logit_rows, placeholders, embeddings):
        piece = SequenceSlice(start, len(tokens), range(blocks_for(start + len(tokens))))
        step = StepInput(self._runner.in_every_group(piece), tokens, placeholders, logit_rows)
        return self._runner.forward(step, embeddings)


class LlamaCpp:
    """Its decoder gets the float32 tower's embeddings, since it would cut and resize a picture
    in its own way. So its figures leave out any error of its tower."""

    def __init__(self, model, kind, vocabulary):
        llama.convert(model, "model", kind)
        self._c, self._vocabulary = _build(), vocabulary
        path = bytes(llama.gguf(model, "model", kind))
        self._context = self._c.open_decoder(path, CONTEXT, torch.get_num_threads())
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot load {path.decode()}")

    def prefill(self, answer):
        rows = {place: row for row, place in enumerate(answer.placeholders)}
        for is_picture, run in groupby(range(len(answer.prompt) - 1), rows.__contains__):
            places = list(run)
            if is_picture:
                self._run(places[0], embeddings=answer.embeddings[[rows[p] for p in places]])
            else:
                self._run(places[0], torch.tensor(answer.prompt, dtype=torch.int32)[places])

    def forward(self, start, tokens):
        logits = torch.empty(len(tokens), self._vocabulary)
        self._run(start, torch.tensor(tokens, dtype=torch.int32), logits=logits)
        return logits

    def close(self):
        self._c.close_decoder(self._context)

    def _run(self, start, tokens=None, embeddings=None, logits=None):
        count = len(embeddings if tokens is None else tokens)
        pointers = (t if t is None else t.data_ptr() for t in (tokens, embeddings, logits))
        if self._c.forward(self._context, start, count, *pointers):
            raise RuntimeError("llama_decode failed")


def _build():
    source, libraries = Path(__file__).with_name("quality_llama.c"), llama.SERVER.parent
    headers = (f"-I{llama.SOURCE / folder}" for folder in ("include", "ggml/include"))
    links = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"
    with TemporaryDirectory() as folder:
        llama.run(
            "gcc", "-w", "-shared", "-fPIC", *headers, source, *links, "-o", f"{folder}/decoder.so"
        )
        c = ctypes.CDLL(f"{folder}/decoder.so")
    c.open_decoder.argtypes, c.open_decoder.restype = [c_char_p, c_int, c_int], c_void_p
    c.close_decoder.argtypes = [c_void_p]
    c.forward.argtypes = [c_void_p, c_int, c_int, *[c_void_p] * 3]
    return c
