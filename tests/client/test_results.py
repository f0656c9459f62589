"""A result's scores, and the pieces that wait for a slow reader."""

import asyncio
import dataclasses
import pickle
import tracemalloc
from functools import reduce

import pytest

from pdray import EngineUnavailableError, TokenScore
from pdray.client.call import GenerateCall, deliver
from pdray.protocol.requests import FinishReason
from pdray.protocol.results import JoinedPieces, join
from tests.outputs import output, reader_for, score_row

LENGTH = FinishReason("length")


def test_scores_read_as_lists_of_token_scores():
    options = {"top_logprobs_num": 1, "token_ids_logprob": [3], "logprob_start_len": 0}
    (sample,) = reader_for(None).read([5, 6], None, options, stream=True)
    rows = [score_row((-token / 2, token), (-0.25, 1), (-9.0, 3)) for token in (6, 7, 8)]
    outputs = (
        output([]),
        output([7], output_scores=rows[1:2], prompt_scores=rows[:1]),
        output([8], output_scores=rows[2:]),
    )
    result = pickle.loads(pickle.dumps(reduce(join, map(sample.piece_for, outputs), None)))

    expected = [TokenScore(token, -token / 2, [(-0.25, 1)], [(-9.0, 3)]) for token in (6, 7, 8)]
    scores, first = result.output_scores, TokenScore(5, None, [], [])
    assert result.prompt_scores + scores == [first, *expected]
    assert scores == expected[1:] == list(scores) != expected[:2]
    assert (len(scores), scores[-1], scores[::-1], repr(scores)) == (
        2,
        expected[2],
        expected[:0:-1],
        repr(expected[1:]),
    )
    with pytest.raises(IndexError):
        scores[2]
    (plain,) = reader_for(None).read([5], None, {}, stream=True)
    assert plain.piece_for(output([7])).output_scores == []


def test_a_score_takes_about_eight_bytes():
    (sample,) = reader_for(None).read([5], {"max_new_tokens": 2048}, {"top_logprobs_num": 256}, stream=False)
    rows = [score_row(*[(-1.0, 7)] * 257)] * 32
    tracemalloc.start()
    result = reduce(join, (sample.piece_for(output([7] * 32, output_scores=rows)) for _ in range(64)), None)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(result.output_scores) == 2048
    assert held < 10 * 2048 * 257


def test_a_reader_that_falls_behind_gets_every_token_in_few_pieces():
    call = GenerateCall(samples := reader_for(None).read([5], {"n": 2, "max_new_tokens": 5000}, {}, stream=True))
    for token in 1, 2:
        deliver({call: [sample.piece_for(output([token])) for sample in samples]})
    assert [piece.token_ids for piece in call.read()] == [[1], [1], [2], [2]]

    for token in range(4000):
        deliver({call: [sample.piece_for(output([token], LENGTH if token == 3999 else None)) for sample in samples]})
    pieces = call.read()
    assert len(pieces) <= 130
    assert [result.token_ids for result in JoinedPieces(pieces).results()] == [list(range(4000))] * 2
    assert not call.unfinished


def test_an_error_follows_the_pieces_that_came_before_it():
    call = GenerateCall(samples := reader_for(None).read([5], None, {}, stream=True))
    deliver({call: [samples[0].piece_for(output([7]))]})
    deliver({call: EngineUnavailableError("it has shut down")})
    assert call.read()[0].token_ids == [7]
    with pytest.raises(EngineUnavailableError):
        call.read()


def test_a_piece_has_every_field():
    (sample,) = reader_for(None).read([5], None, {}, stream=True)
    piece = sample.piece_for(output([7]))
    assert [field.name for field in dataclasses.fields(piece) if not hasattr(piece, field.name)] == []


def test_pieces_gather_while_their_reader_rests():
    call = GenerateCall(samples := reader_for(None).read([5], None, {}, stream=True))

    async def read_after_a_rest():
        reading = asyncio.create_task(call.read_async(after=(rested := asyncio.Event())))
        for token in range(5):
            deliver({call: [samples[0].piece_for(output([token]))]})
            await asyncio.sleep(0)
        rested.set()
        return await reading

    assert [piece.token_ids for piece in asyncio.run(read_after_a_rest())] == [[token] for token in range(5)]
