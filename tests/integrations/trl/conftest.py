import pytest

from tests.engines import launch
from tests.integrations.trl.training import save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def served(shared_ray, model):
    """A prefill and a decode node behind HTTP, with no weights but those that a trainer sends."""
    with launch(model, port=0, kv_tokens=16384, load_weights=False, min_handoff_tokens=8) as engine:
        yield engine
