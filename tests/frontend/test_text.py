from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

from epd.frontend.detokenizer import Detokenizer
from tests.support.tiny import byte_tokenizer

TOKENIZER = byte_tokenizer(["<end>"])
TEXT = st.text("ab é猫😀", max_size=12)


def stream(tokens, stop=()):
    text, pieces = Detokenizer(TOKENIZER, stop), []
    for token in tokens:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return "".join(pieces) + text.flush(), bool(text.stopped)


@given(text=TEXT, cut=st.integers(0, 30))
def test_an_answer_cut_anywhere_holds_only_whole_characters(text, cut):
    expected = text.encode()[:cut].decode(errors="ignore")
    assert stream(TOKENIZER.encode(text).ids[:cut]) == (expected, False)


@settings(max_examples=300)
@given(text=TEXT, stop=st.text("ab猫", min_size=1, max_size=3))
def test_nothing_of_a_stop_string_is_sent(text, stop):
    before, found, _ = text.partition(stop)
    assert stream(TOKENIZER.encode(text).ids, [stop]) == (before, bool(found))


def test_special_tokens_give_no_text():
    assert stream(TOKENIZER.encode("a<end>b").ids) == ("ab", False)


def pieces_tokenizer(pieces):
    """Byte-level, with tokens of several bytes that may end inside a character."""
    tokenizer = byte_tokenizer([])
    vocabulary = tokenizer.get_vocab()
    for piece in pieces:
        vocabulary["".join(BYTE_NAMES[byte] for byte in piece)] = len(vocabulary)
    tokenizer.model = models.BPE(vocabulary, [])
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def sentencepiece_tokenizer():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a", "b"]
    tokenizer = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


BYTE_NAMES = bytes_to_unicode()
CAT = "猫".encode()
STRADDLING, EMPTY, END, UNKNOWN = 256, 257, 258, 999
PIECES = pieces_tokenizer([CAT[2:] + CAT[:2], b""])
SENTENCEPIECE = sentencepiece_tokenizer()


def of_bytes(data):
    return [PIECES.token_to_id(BYTE_NAMES[byte]) for byte in data]


RUNS = {
    "special": (PIECES, [END]),
    "empty": (PIECES, [EMPTY]),
    "beyond the vocabulary": (PIECES, [UNKNOWN]),
    "invalid bytes": (PIECES, of_bytes(b"\x80")),
    "cut characters": (PIECES, of_bytes(CAT[:2])),
    "replacement characters": (PIECES, of_bytes("\ufffd".encode())),
    "straddling characters": (PIECES, [STRADDLING]),
    "invalid fallback bytes": (SENTENCEPIECE, [0x80]),
    "spaces": (SENTENCEPIECE, [256]),
}


def text_of(tokenizer, tokens):
    return "".join(map(Detokenizer(tokenizer, ()).push, tokens))


@pytest.mark.parametrize(("tokenizer", "run"), RUNS.values(), ids=RUNS)
def test_ten_times_the_tokens_decode_ten_times_as_many(tokenizer, run):
    def work(repeats):
        def decode(tokens, **options):
            decoded.append(len(tokens))
            return tokenizer.decode(tokens, **options)

        decoded, tokens = [], [*run * repeats, tokenizer.token_to_id("b")]
        assert text_of(SimpleNamespace(decode=decode), tokens) == tokenizer.decode(tokens)
        return sum(decoded)

    assert work(2000) < 11 * work(200)


BYTE_RUNS = [run for tokenizer, run in RUNS.values() if tokenizer is PIECES]
BYTE_RUNS += [of_bytes(data) for data in (b"a", CAT, CAT[2:], b"\xf0\x9f", b"\x98\x80")]


@settings(max_examples=300)
@given(runs=st.lists(st.tuples(st.sampled_from(BYTE_RUNS), st.integers(1, 20)), max_size=8))
def test_any_bytes_stream_as_they_decode_whole(runs):
    tokens = [token for run, repeats in runs for token in run * repeats]
    assert text_of(PIECES, tokens) == PIECES.decode(tokens).rstrip("\ufffd")


@given(st.lists(st.sampled_from([[256], [257], [258], [259], list(CAT)]), max_size=40))
def test_sentencepiece_keeps_its_spaces_around_special_tokens(runs):
    tokens = [token for run in runs for token in run]
    assert text_of(SENTENCEPIECE, tokens) == SENTENCEPIECE.decode(tokens)


@settings(max_examples=300)
@given(
    text=st.text("ab", max_size=24),
    stops=st.lists(st.text("ab", min_size=1, max_size=7), min_size=1, max_size=3),
    min_tokens=st.integers(0, 8),
)
def test_the_first_stop_string_to_end_after_min_tokens_ends_the_text(text, stops, min_tokens):
    ends = range(min_tokens + 1, len(text) + 1)
    found = [(end, end - len(s)) for end in ends for s in stops if text[:end].endswith(s)]
    detokenizer, sent = Detokenizer(TOKENIZER, stops), ""
    for count, token in enumerate(TOKENIZER.encode(text).ids, 1):
        sent += detokenizer.push(token, count > min_tokens)
        if detokenizer.stopped:
            break
    assert sent + detokenizer.flush() == text[: min(found)[1] if found else None]


def test_a_stop_string_of_ten_times_the_length_costs_a_token_no_more():
    class Counted(str):
        reads = 0

        def __getitem__(self, index):
            self.reads += len(part := super().__getitem__(index))
            return part

    def work(length):
        stop = Counted("a" * (length - 1) + "c")
        assert stream(
            TOKENIZER.encode(text := ("a" * length + "b") * (2500 // length)).ids, [stop]
        ) == (text, False)
        return stop.reads

    assert work(250) < 1.2 * work(25)
