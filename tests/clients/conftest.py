import pytest
from transformers import AutoTokenizer

from tests.engines import SMOL, Checkpoint, assert_sound, launch
from tests.models import save_random_model


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Two sets of weights for a small random model that has a real tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tokenizer.save_pretrained(save_random_model(folder, seed=seed, vocab_size=len(tokenizer)))
    return [Checkpoint(folder) for folder in folders]


@pytest.fixture(scope="session")
def pair(shared_ray, weights):
    settings = {"port": 0, "kv_tokens": 8192}
    with launch(weights[0], **settings) as split, launch(weights[0], prefill=0, **settings) as plain:
        yield [split, plain]


@pytest.fixture
def engines(pair, weights):
    """Two engines on the first weights. The first has a prefill node. A test must leave both sound."""
    yield pair
    gates = [engine.status()["gate"] for engine in pair]
    for engine in pair:
        engine.discard_weights()
        engine.continue_generation()  # or one failure during a pause would hang every later test
        engine.update_weights_from_disk(weights[0].folder, "default")
        assert_sound(engine, weights[0])
    assert gates == ["open", "open"]
