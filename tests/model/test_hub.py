"""Models from the Hub: one commit, only the files that are needed, and errors that say what to do."""

import json

import pytest
from huggingface_hub import constants, snapshot_download
from transformers import AutoModelForCausalLM

from pdray.model.checkpoint import download_weights
from pdray.model.description import describe
from pdray.protocol.errors import LaunchError, SettingsError
from tests.fake_hub import MODEL, FakeHub
from tests.models import save_random_model
from tests.trained_tokenizers import save_tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache", "hf_stranger")
        yield hub


@pytest.fixture
def old(tmp_path):
    return save_tokenizer(save_random_model(tmp_path / "old"), "byte_level")


@pytest.fixture
def new(tmp_path):
    return save_random_model(tmp_path / "new", seed=1)


def weights(folder) -> bytes:
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_download_leaves_out_pickles_code_and_subfolders(hub, old, is_mirror):
    hub.is_mirror = is_mirror
    needed = {path.name for path in old.iterdir()}
    (old / "original").mkdir()
    for name in "pytorch_model.bin", "modeling.py", "consolidated.safetensors", "original/params.json":
        (old / name).touch()
    hub.push(old)
    assert describe(MODEL).tokenizer is not None
    assert set(hub.downloads) == needed


def test_shards_are_downloaded_by_their_index(hub, tmp_path, old):
    AutoModelForCausalLM.from_pretrained(old).save_pretrained(tmp_path / "shards", max_shard_size="300KB")
    hub.push(tmp_path / "shards")
    assert len(list(describe(MODEL).folder.glob("*.safetensors"))) > 1


def test_unsupported_model_is_refused_before_its_weights_download(hub, old):
    (old / "config.json").write_text(json.dumps(json.loads((old / "config.json").read_text()) | {"hidden_act": "gelu"}))
    hub.push(old)
    with pytest.raises(LaunchError, match="'gelu'"):
        describe(MODEL)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(hub, old, name):
    (old / name).unlink()
    hub.push(old)
    with pytest.raises(LaunchError, match=f"has no '{name}' on the Hugging Face Hub"):
        describe(MODEL)


def test_commit_is_resolved_once_for_every_host(hub, old, new, tmp_path, monkeypatch):
    commit = hub.push(old)
    hub.after_download = lambda name: hub.push(new)
    description = describe(MODEL)
    assert (description.commit, weights(description.folder)) == (commit, weights(old))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other host"))
    assert weights(describe(MODEL).folder) == weights(new)
    assert weights(download_weights(MODEL, commit)) == weights(old)


def test_revision_picks_a_branch_or_a_commit(hub, old, new):
    commit = hub.push(old)
    hub.push(new), hub.push(old, "first")
    assert weights(describe(MODEL, "first").folder) == weights(describe(MODEL, commit).folder) == weights(old)
    with pytest.raises(LaunchError, match="no branch, tag or commit 'second'"):
        describe(MODEL, "second")
    with pytest.raises(SettingsError, match=r"revision is for a model on the Hugging Face Hub, but .* is a folder"):
        describe(str(old), "first")


def test_snapshot_without_weights_is_completed(hub, old):
    commit = hub.push(old)
    snapshot_download(MODEL, allow_patterns="config.json")
    assert weights(download_weights(MODEL, commit)) == weights(old)


def test_offline_the_cache_serves_if_it_has_what_transformers_needs(hub, old, monkeypatch):
    (old / "original").mkdir()
    (old / "original/params.json").touch(), (old / "tokenizer.model").touch()
    hub.push(old)
    snapshot_download(MODEL, ignore_patterns=["original/*", "tokenizer.model"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert describe(MODEL).tokenizer is not None
    describe(MODEL).folder.joinpath("model.safetensors").unlink()
    with pytest.raises(LaunchError, match=r"wholly in this host's cache.*HF_HUB_OFFLINE"):
        describe(MODEL)


def test_gated_model_needs_a_token_that_no_error_shows(hub, old, monkeypatch):
    hub.token, commit = "hf_secret", hub.push(old)
    with pytest.raises(LaunchError, match=r"'org/model' is gated: ask for access.*HF_TOKEN") as refusal:
        describe(MODEL)
    assert "hf_stranger" not in str(refusal.value)
    assert weights(download_weights(MODEL, commit, "hf_secret")) == weights(old)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert describe(MODEL).commit == commit


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/typo", "'org/typo' is not a folder, and the Hugging Face Hub shows no such model: check its spelling"),
        ("/no/such/folder", "'/no/such/folder' is not a folder, nor a name"),
    ],
)
def test_mistyped_model_is_refused_in_one_line(hub, model, message):
    with pytest.raises(LaunchError, match=message) as refusal:
        describe(model)
    assert "\n" not in str(refusal.value)
