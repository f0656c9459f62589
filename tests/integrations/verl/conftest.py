import pytest

from tests.integrations.verl.training import save_model


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"), "qwen3")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")
