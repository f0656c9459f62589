"""A request runs only on the weights that it asked for: the base, or the adapter that was loaded by name."""

import pytest

from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import submit, succeed, versions
from tests.sim.test_adapters import load, unload


@pytest.fixture
def cluster():
    return Cluster(Setup(max_sequences=1))


def running(cluster, **fields):
    stream = submit(cluster, 1, 20, 200, **fields)
    cluster.run_until(lambda: stream.tokens)
    return stream


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_load_ends_every_request_for_the_base_before_the_adapter_makes_a_token(cluster, mode):
    under_way, waiting = running(cluster), submit(cluster, 2)
    succeed(cluster, cluster.pause(mode))
    held, early = submit(cluster, 3), submit(cluster, 4, adapter="policy")
    assert load(cluster, 1, "policy") is None
    succeed(cluster, cluster.resume())
    late, other = submit(cluster, 5), submit(cluster, 6, adapter="other")
    cluster.finish(*cluster.streams)
    for stream in under_way, waiting, held, late, other:
        assert "is not served while the adapter 'policy' is loaded" in stream.ending.message
        assert "1" not in versions(stream)
    assert (early.succeeded, set(versions(early))) == (True, {"1"})


def test_a_request_outlasts_an_unload_only_if_its_adapter_is_back_by_the_continue(cluster):
    assert load(cluster, 1, "policy") is None
    stream = running(cluster, adapter="policy")
    succeed(cluster, cluster.pause("retract"))
    assert (unload(cluster, "policy"), load(cluster, 2, "policy")) == (None, None)
    succeed(cluster, cluster.resume())
    cluster.run_until(lambda: "2" in versions(stream))
    assert unload(cluster, "policy") is None
    cluster.finish(stream)
    assert "the adapter 'policy' is not loaded" in stream.ending.message
    assert set(versions(stream)) == {"1", "2"}
    cluster.check_ending()
