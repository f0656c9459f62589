from array import array

import pytest

from pdray.core import episode_store
from pdray.core.episode_store import EpisodeStore
from pdray.protocol.episodes import NewTurn, Turn
from pdray.protocol.errors import EpisodeNotFoundError, InvalidRequestError, QueueFullError


def turn(prompt, reply):
    record = Turn(
        **dict.fromkeys(Turn.__annotations__) | {"start": len(prompt), "end": len(prompt) + len(reply)},
    )
    return NewTurn(record, array("I", prompt + reply).tobytes(), b"", None)


def shape(store, episode="a", now=0):
    segments = store.segments(episode, now)
    return [(array("I", each.tokens).tolist(), [(t.start, t.end) for t in each.turns]) for each in segments]


@pytest.fixture
def store():
    store = EpisodeStore(ttl=10)
    store.create("a", b"key", now=0)
    return store


def test_each_reply_stands_once_and_only_after_the_prompt_that_it_saw(store):
    store.record("a", [turn([1], [2])], 0)
    before = store.segments("a", 0)
    store.record("a", [turn([1, 2, 3], [4]), turn([1, 2, 3], [5])], 0)  # two samples
    store.record("a", [turn([1, 2, 3], [4])], 0)  # a retry, with the same tokens
    store.record("a", [turn([1, 2, 3, 5, 6], [7])], 0)
    store.record("a", [turn([1, 2, 3], [4, 8])], 0)  # only its reply goes on from a segment
    assert shape(store) == [
        ([1, 2, 3, 4], [(1, 2), (3, 4)]),
        ([1, 2, 3, 5, 6, 7], [(3, 4), (5, 6)]),
        ([1, 2, 3, 4], [(3, 4)]),
        ([1, 2, 3, 4, 8], [(3, 5)]),
    ]
    assert (len(before[0].tokens), len(before[0].turns)) == (8, 1)


def test_an_episode_lasts_while_its_own_key_or_the_trainer_uses_it(store):
    store.create("b", b"other", now=0)
    assert store.open("a", b"key", now=8).replies == []
    assert store.open("b", b"key", now=8) is None
    assert shape(store, now=16) == []
    for episode, now in ("b", 16), ("a", 27):
        with pytest.raises(EpisodeNotFoundError, match="unused for 10 s"):
            store.record(episode, [turn([1], [2])], now)
        with pytest.raises(EpisodeNotFoundError):
            store.segments(episode, now)


@pytest.mark.parametrize(
    ("limit", "value", "error"),
    [
        ("MAX_TURNS", 2, InvalidRequestError),
        ("MAX_EPISODE_TOKENS", 6, InvalidRequestError),
        ("MAX_STORED_TOKENS", 600, QueueFullError),
    ],
)
def test_a_call_past_a_limit_is_refused_whole_and_deleting_makes_room(store, monkeypatch, limit, value, error):
    monkeypatch.setattr(episode_store, limit, value)
    store.record("a", [turn([1], [2])], 0)
    with pytest.raises(error, match="limit"):
        store.record("a", [turn([1, 2, 3], [4]), turn([1, 2, 3], [5])], 0)
    assert shape(store) == [([1, 2], [(1, 2)])]
    store.delete("a")
    store.create("b", b"", 0)
    store.record("b", [turn([1], [2]), turn([1], [3])], 0)


def test_the_number_of_episodes_is_bounded(store, monkeypatch):
    monkeypatch.setattr(episode_store, "MAX_EPISODES", 1)
    with pytest.raises(QueueFullError, match="1 episodes"):
        store.create("b", b"", now=5)
    store.create("b", b"", now=11)
