import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_tokenizer
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from train_grpo import StopStrings

PIECES = ["a", "b", "ab", " ", "\n", "é", "语", "</x>", "."]


def merging_tokenizer():
    """Its tokens span several characters, and it drops a leading space."""
    backend = SentencePieceBPETokenizer()
    backend.train_from_iterator(["ab a.b </x>. é语 \n</x>\n bab"] * 3, vocab_size=40, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer)


def texts(most):
    return st.lists(st.sampled_from(PIECES), min_size=1, max_size=most).map("".join)


@pytest.mark.parametrize("tokenizer", [make_tokenizer(), merging_tokenizer()], ids=["bytes", "merges"])
@given(texts(30), st.lists(texts(2), min_size=1, max_size=3))
def test_the_first_token_that_completes_a_string_is_found(tokenizer, text, strings):
    ids, stops = tokenizer.encode(text, add_special_tokens=False), StopStrings(strings, tokenizer)
    prefixes = [ids[:n] for n in range(1, len(ids) + 1)]
    expected = next((part for part in prefixes if any(s in tokenizer.decode(part) for s in strings)), None)
    assert next(filter(stops.reached, prefixes), None) == expected


def test_the_text_ends_with_the_string_that_ends_first():
    stops = StopStrings(["</answer>", "ans"], make_tokenizer())
    assert [stops.cut(text) for text in ("4</answer>.", "none")] == ["4</ans", "none"]
