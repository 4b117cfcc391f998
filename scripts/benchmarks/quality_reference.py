"""transformers' float32 answers, which `quality.py` compares with. They are kept on disk."""

import hashlib
import json
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

from epd.bench.workloads import Workload, make_requests
from epd.config import DEFAULT_MODEL
from scripts.benchmarks.llama import FOLDER
from tests.support.oracle import Oracle
from tests.support.pictures import ask, photo
from tests.support.real import GRANITE_DOCLING

QUESTION = "Describe this picture in great detail."
_PHOTOS = "astronaut.png camera.png chelsea.png coffee.png coins.png motorcycle_left.png rocket.jpg"
_PHOTOS += " hubble_deep_field.jpg"
_PHOTO_TOKENS = 128
_PAGES = Workload.from_flags(workload="pages")
_TOP = 32  # log-probabilities that are kept for each position


@dataclass(frozen=True)
class Answer:
    tiles: Tensor  # [tile, height, width, 3], in bytes
    embeddings: Tensor  # of the tiles, [placeholder, width]
    prompt: list[int]
    placeholders: list[int]  # places in the prompt
    tokens: list[int]
    top_tokens: Tensor  # [position, rank]
    top_logprobs: Tensor


def photographs():
    """The model, and its answers of a fixed length about photographs of one tile."""
    chats = [ask(photo(name), QUESTION, detail="low") for name in _PHOTOS.split()]
    lengths = {"min_new_tokens": _PHOTO_TOKENS, "max_new_tokens": _PHOTO_TOKENS}
    return DEFAULT_MODEL, _kept(DEFAULT_MODEL, chats, lengths)


def pages(count):
    """The model, and its readings of so many pages, each to its end."""
    chats = [json.loads(each.body)["messages"] for each in make_requests(_PAGES, count, "quality")]
    return GRANITE_DOCLING, _kept(GRANITE_DOCLING, chats, {"max_new_tokens": _PAGES.max_tokens})


def _kept(model, chats, lengths):
    key = json.dumps([model, chats, lengths, transformers.__version__])
    path = FOLDER / f"answers-{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        torch.save([vars(answer) for answer in _generate(model, chats, lengths)], unfinished)
        unfinished.replace(path)
    return [Answer(**fields) for fields in torch.load(path)]


def _generate(model, chats, lengths):
    """The prompts have one length, so they make one batch."""
    oracle, embeddings = Oracle(model), []
    oracle.model.model.connector.register_forward_hook(lambda *call: embeddings.append(call[2]))
    rows = [oracle.inputs(chat) for chat in chats]
    batch = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
    output = oracle.model.generate(
        **batch, **lengths, use_cache=True, output_logits=True, return_dict_in_generate=True
    )
    pixels = ((batch["pixel_values"] + 1) * 127.5).round().to(torch.uint8).movedim(2, -1)
    tops = [logits.log_softmax(dim=-1).topk(_TOP) for logits in output.logits]
    logprobs, top_tokens = (torch.stack(each, dim=1) for each in zip(*tops, strict=True))
    end, placeholder = oracle.tokenizer.eos_token_id, oracle.model.config.image_token_id
    for n, prompt in enumerate(batch["input_ids"].tolist()):
        tokens = output.sequences[n, len(prompt) :].tolist()
        length = tokens.index(end) + 1 if end in tokens else len(tokens)
        yield Answer(
            tiles=pixels[n].contiguous(),
            embeddings=embeddings[0].flatten(0, 1).chunk(len(chats))[n],
            prompt=prompt,
            placeholders=[place for place, token in enumerate(prompt) if token == placeholder],
            tokens=tokens[:length],
            top_tokens=top_tokens[n, :length],
            top_logprobs=logprobs[n, :length],
        )
