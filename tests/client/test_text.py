"""Text from tokens, for byte-level and SentencePiece tokenizers, across split and invalid characters."""

import random
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from pdray.client.text import stop_strings
from pdray.client.text.detokenizer import Detokenizer
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.validation import TextRules
from tests.engines import SMOL
from tests.trained_tokenizers import KINDS, random_text, random_tokens, train_tokenizer


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return train_tokenizer(request.param)


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer.to_str())


def streamed(vocabulary, tokens, stop=(), keep_stop=False, skip_special_tokens=True, min_tokens=0, takes=True):
    """The pieces, one for each token that counts and one for the end, and the stop string that matched."""
    detokenizer = Detokenizer(vocabulary, TextRules(tuple(stop), keep_stop, skip_special_tokens))
    pieces, matched = [], None
    for count, token in enumerate(tokens, start=1):
        if matched := detokenizer.add(token, may_stop=count >= min_tokens):
            break
        pieces.append(detokenizer.take(final=False) if takes else "")
    return [*pieces, detokenizer.take(final=True)], matched


def tokens_of(vocabulary, text):
    return vocabulary.encode(text, add_special_tokens=False)


def test_any_tokens_of_a_real_model_read_as_transformers_reads_them():
    tokenizer, rng = AutoTokenizer.from_pretrained(SMOL), random.Random(0)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str())
    for _ in range(300):
        # Low ids are special tokens and single bytes.
        tokens = [rng.randrange(rng.choice([300, len(tokenizer)])) for _ in range(20)]
        for skip in True, False:
            for spaces in True, False:
                expected = tokenizer.decode(tokens, skip_special_tokens=skip, spaces_between_special_tokens=spaces)
                assert "".join(streamed(vocabulary, tokens, skip_special_tokens=skip)[0]) == expected
        assert vocabulary.decode(tokens) == expected


def test_tokens_spell_the_bytes_of_their_text(tokenizer, vocabulary):
    rng = random.Random(1)
    for _ in range(300):
        tokens = tokens_of(vocabulary, text := random_text(rng))
        assert b"".join(vocabulary.text_bytes(tokens)) == text.encode()
        pieces, _ = streamed(vocabulary, tokens)
        assert "".join(pieces) == tokenizer.decode([1, *tokens], skip_special_tokens=False).removeprefix("<s>")


def test_invalid_bytes_hold_a_stream_back_for_three_tokens_at_most(vocabulary):
    rng = random.Random(2)
    for _ in range(300):
        tokens = [token for token in random_tokens(rng, vocabulary) if vocabulary.bytes_of(token)]
        pieces, _ = streamed(vocabulary, tokens, skip_special_tokens=False)
        assert "".join(pieces) == b"".join(map(vocabulary.bytes_of, tokens)).decode(errors="replace")
        assert all(any(pieces[start : start + 4]) for start in range(len(tokens) - 3))


@pytest.mark.parametrize("keep_stop", [False, True])
def test_no_part_of_a_stop_string_leaks(vocabulary, keep_stop):
    tokens = tokens_of(vocabulary, "The theme of these theses: 世界 鳥, then the end.")
    text = "".join(streamed(vocabulary, tokens)[0])
    for start in range(len(text)):
        for length in 1, 2, 5, 11:
            stop = text[start : start + length]
            pieces, matched = streamed(vocabulary, tokens, [stop, "the endless"], keep_stop)
            assert ("".join(pieces), matched) == (text[: text.index(stop) + keep_stop * len(stop)], stop)


def test_stop_strings_end_any_tokens_where_a_plain_search_does(vocabulary):
    rng, num_stopped = random.Random(3), 0
    for _ in range(400):
        tokens, min_tokens = random_tokens(rng, vocabulary), rng.choice([0, 0, 8])
        plain, _ = streamed(vocabulary, tokens, skip_special_tokens=False)
        whole = "".join(plain)
        cuts = [whole[(start := rng.randrange(len(whole))) : start + rng.randint(1, 12)] for _ in range(3)]
        stops = [cut + rng.choice(["", "~"]) for cut in cuts]
        expected, so_far = (whole, None), ""
        for count, piece in enumerate(plain[:-1], start=1):
            before, so_far = len(so_far), so_far + piece
            found = [(at, stop) for stop in stops if (at := so_far.find(stop, max(0, before - len(stop) + 1))) >= 0]
            if found and count >= min_tokens:
                at, stop = min(found, key=lambda pair: pair[0])
                expected, num_stopped = (so_far[:at], stop), num_stopped + 1
                break
        for takes in True, False:
            pieces, matched = streamed(vocabulary, tokens, stops, False, False, min_tokens, takes)
            assert ("".join(pieces), matched) == expected
    assert 200 < num_stopped < 400


@pytest.mark.parametrize(
    ("stop", "trimmed", "kept"),
    [
        ("<|im_start|>", "yes", "yes"),
        ("<|im_start|>user", "yes", "yesuser"),
        ("s<|im_start|>us", "ye", "yesus"),
        ("im_start", "yes", "yes"),
        ("sus", "ye", "yesus"),
    ],
)
def test_a_stop_string_may_hold_or_span_a_special_token(tokenizer, vocabulary, stop, trimmed, kept):
    tokens = [tokenizer.token_to_id(name) for name in (*"yes", "<|im_start|>", *"userno")]
    for keep_stop, text in (False, trimmed), (True, kept):
        pieces, matched = streamed(vocabulary, tokens, [stop], keep_stop)
        assert ("".join(pieces), matched) == (text, stop)


def test_matching_is_linear_in_the_text_and_shared_by_samples(tokenizer, vocabulary):
    stops = tuple("a" * 1020 + f"{number:04}" for number in range(256))
    with (
        mock.patch.object(stop_strings, "bisect_right", wraps=stop_strings.bisect_right) as look_up,
        mock.patch.object(stop_strings, "AhoCorasick", wraps=stop_strings.AhoCorasick) as build,
    ):
        stop_strings.matcher_for.cache_clear()
        for _ in range(2):
            pieces, matched = streamed(vocabulary, [tokenizer.token_to_id("a")] * 1500, stops)
            assert (pieces, matched) == ([""] * 1020 + ["a"] * 480 + ["a" * 1020], None)
    assert build.call_count == 1
    assert look_up.call_count <= 2 * 2 * 1500


@pytest.mark.parametrize(
    ("decoder", "names", "output", "whole"),
    [
        (decoders.Metaspace(), ["▁one", "▁two"], " one two two", "one two two"),
        (decoders.WordPiece(), ["one", "##two"], " onetwotwo", "onetwotwo"),
        (None, ["one", "two"], " one two two", "one two two"),
    ],
)
def test_spaces_survive_a_decoder_that_strips_the_first(decoder, names, output, whole):
    tokenizer = Tokenizer(models.WordLevel({names[0]: 0, names[1]: 1, "<s>": 2}, unk_token="<s>"))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    vocabulary = Vocabulary(tokenizer.to_str())
    assert "".join(streamed(vocabulary, [0, 2, 1, 1])[0]) == output
    assert vocabulary.decode([0, 1, 1]) == tokenizer.decode([0, 1, 1]) == whole
