from hypothesis import given, settings
from hypothesis import strategies as st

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
