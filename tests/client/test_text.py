import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from pdray.client.text.detokenizer import TextStream, Vocabulary
from pdray.protocol.validation import TextRules
from tests.engines import SMOL


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer.backend_tokenizer.to_str())


def streamed(vocabulary, tokens, stop=(), keep_stop=False, skip_special_tokens=True):
    stream, pieces, matched = TextStream(vocabulary, TextRules(tuple(stop), keep_stop, skip_special_tokens)), [], None
    for token in tokens:
        if matched := stream.add(token, may_stop=True):
            break
        pieces.append(stream.take(final=False))
    return [*pieces, stream.take(final=True)], matched


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_read_as_transformers_reads_them(tokenizer, vocabulary, skip):
    rng = random.Random(0)
    for _ in range(300):
        # Low ids are special tokens and single bytes.
        tokens = [rng.randrange(rng.choice([300, len(tokenizer)])) for _ in range(20)]
        for spaces in True, False:
            expected = tokenizer.decode(tokens, skip_special_tokens=skip, spaces_between_special_tokens=spaces)
            assert "".join(streamed(vocabulary, tokens, skip_special_tokens=skip)[0]) == expected


def test_no_piece_holds_part_of_a_character(vocabulary):
    text = "naïve 世界 🦙🦙 done"
    pieces, _ = streamed(vocabulary, vocabulary.encode(text))
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


@pytest.mark.parametrize("keep_stop", [False, True])
def test_no_part_of_a_stop_string_leaks(vocabulary, keep_stop):
    text = "The theme of these theses: 世界, then the end."
    for start in range(len(text)):
        for length in 1, 2, 5, 11:
            stop = text[start : start + length]
            pieces, matched = streamed(vocabulary, vocabulary.encode(text), [stop, "the endless"], keep_stop)
            assert ("".join(pieces), matched) == (text[: text.index(stop) + keep_stop * len(stop)], stop)


def test_spaces_survive_a_decoder_that_strips_the_first():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, unk_token="<s>"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    assert "".join(streamed(Vocabulary(tokenizer.to_str()), [0, 2, 1, 1])[0]) == "one two two"

    continuation = TextStream(Vocabulary(tokenizer.to_str()), TextRules((), False, True), after=0)
    continuation.add(1, may_stop=True)
    assert continuation.take(final=True) == " two"
