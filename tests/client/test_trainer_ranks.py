"""Ranks, played by threads, meet in a real store."""

from unittest import mock

import pytest
from torch.distributed import TCPStore, distributed_c10d

from pdray import WeightUpdateError
from pdray.client.trainer_ranks import TrainerRanks
from tests.engines import in_background, wait_until


@pytest.fixture
def store():
    return TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def ranks_at(port):
    def rank(number):
        with mock.patch.multiple(
            distributed_c10d, get_rank=lambda: number, _get_default_store=lambda: TCPStore("127.0.0.1", port)
        ):
            return TrainerRanks("engine", [0, 1, 2])

    return [rank(number) for number in range(3)]


def meet(ranks, calls="uuu", owners=(None,) * 3):
    """Each rank's call, or its error's message."""
    futures = [in_background(rank.meet, *own, lambda: True) for rank, *own in zip(ranks, calls, owners, strict=False)]
    return [str(each.exception()) if each.exception() else each.result() for each in futures]


def test_each_call_has_a_new_id_and_leaves_no_more_keys(store):
    ranks, ids, sizes = ranks_at(store.port), set(), set()
    for _ in range(20):
        (agreed,) = {call.id for call in meet(ranks)}
        ids.add(agreed)
        sizes.add(store.num_keys())
    assert (len(ids), len(sizes)) == (20, 1)


def test_an_update_goes_on_only_if_every_rank_still_has_it(store):
    ranks = ranks_at(store.port)
    assert {call.owner for call in meet(ranks, owners="aaa")} == {"a"}
    (owner,) = {call.owner for call in meet(ranks, owners=["a", None, "a"])}
    assert owner != "a"


def test_a_rank_that_missed_a_call_is_named_and_is_in_step_at_the_next(store, monkeypatch):
    ranks = ranks_at(store.port)
    with monkeypatch.context() as patch:
        patch.setattr("pdray.client.trainer_ranks.MEETING_TIMEOUT", 0.5)
        (error,) = set(meet(ranks[:2]))
    assert "ranks [2] did not call within 0.5 s" in error
    assert len({call.id for call in meet(ranks)}) == 1


def test_different_calls_fail_alike(store):
    (error,) = set(meet(ranks_at(store.port), calls=["step 1", "step 2", "step 1"]))
    assert "rank 1 called step 2" in error


def waiting(rank):
    """Returns once that rank waits for the others."""
    polls = []
    future = in_background(rank.meet, "u", None, lambda: polls.append(None) or True)
    wait_until(lambda: polls)
    return future


@pytest.mark.parametrize(("second", "cause"), [(1, "rank 1 cancelled its call"), (0, "rank 0 made two calls at once")])
def test_a_cancelled_or_doubled_call_ends_the_wait(store, second, cause):
    first = waiting(ranks_at(store.port)[0])
    with pytest.raises(WeightUpdateError, match=cause):
        ranks_at(store.port)[second].meet("u", None, lambda: False)
    assert cause in str(first.exception())


def test_the_death_of_the_stores_host_ends_the_wait():
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    first = waiting(ranks_at(store.port)[0])
    del store
    with pytest.raises(WeightUpdateError, match="store of the trainer's process group was lost"):
        first.result()
