from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from pdray.cli.main import parse, settings_of
from pdray.protocol import setting_hints
from pdray.protocol.errors import SettingsError
from pdray.protocol.settings import Demand, Settings, make_settings

CLEAN = "model: org/model\nprefill: 2\nkv_tokens: 4096\ndtype: float32\ninterval_chunked_only: true\n"
EXPECTED = Settings(model="org/model", prefill=2, kv_tokens=4096, dtype="float32", interval_chunked_only=True)


def read(tmp_path, content):
    path = tmp_path / "pdray.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_settings({}, path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("kv_tokens", "kv-tokens"),
        CLEAN.replace("kv_tokens", "--kv-tokens"),
        CLEAN.replace("4096", '"4096"'),
        CLEAN.replace("true", "yes"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("\n", "  # why\n\n"),
        CLEAN.replace("org/model", "org/model\u00a0"),
        f"---\n{CLEAN}address:\nport: null\n",
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "decodes: 2", "line 6: unknown setting 'decodes'; did you mean 'decode'"),
        (CLEAN + "Port: 2", "did you mean 'port'"),
        (CLEAN + "kv-tokens: 16", "line 6: kv_tokens is set twice"),
        (CLEAN + "port: 010", "port cannot be '010'"),
        (CLEAN + "port: 30,000", "port cannot be '30,000'"),
        (CLEAN + "port: 70000", "<= 65535"),
        (CLEAN + "decode: 0", ">= 1"),
        (CLEAN + "decode: yes", "decode cannot be 'yes'"),
        (CLEAN + "device: gpu", "auto, cpu or cuda"),
        (CLEAN + "name: a/b", "name cannot be 'a/b'"),
        (CLEAN + "tp: 4\ndp_attention: 4", "use --dp-attention 4 alone"),
        (CLEAN + "decode_tp: 2\ndp_attention: 4", "cannot be combined with decode_tp"),
        (CLEAN + "decode_labels: decode", "wrong form .* as key=value"),
        (CLEAN + "decode_labels: a=1,a=2", "has a key twice"),
        (CLEAN + "decode_resources: slot=0.0", "as name=1"),
        (CLEAN + "decode_resources: slot=1,GPU=1", "custom Ray resources"),
        (CLEAN + "decode: [1]", "decode takes a single value"),
        (CLEAN + "\tdecode: 1", "line 6"),
        (CLEAN + "---\ndecode: 1", "single document"),
        ("model:org/model", "with a space after the colon"),
        ("# caf\xe9\n".encode("cp1252") + CLEAN.encode(), "cannot read the settings file"),
        (CLEAN.replace(": ", ":\u00a0", 1), "non-breaking spaces"),
        ("", "no model was given"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, content, message):
    with pytest.raises(SettingsError, match=message):
        read(tmp_path, content)


def test_each_role_has_its_own_demand(tmp_path):
    settings = read(tmp_path, CLEAN + "decode_tp: 2\ndecode_labels: zone=b, ray.io/x = H100\nprefill_resources: a=0.5")
    assert settings.demand("prefill") == Demand(1, (), (("a", 0.5),))
    assert settings.demand("decode") == Demand(2, (("ray.io/x", "H100"), ("zone", "b")), ())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"absent\.yaml"):
        make_settings({}, tmp_path / "absent.yaml")


def test_flags_override_the_file_and_share_its_record(tmp_path):
    read(tmp_path, CLEAN)
    flags = ["serve", "--config", str(tmp_path / "pdray.yaml"), "--prefill", "0", "--no-interval-chunked-only"]
    expected = make_settings({"model": "org/model", "prefill": 0, "kv_tokens": 4096, "dtype": "float32", "port": 30000})
    assert settings_of(parse(flags)) == expected


def test_a_misspelt_flag_or_keyword_names_its_nearest_match():
    with pytest.raises(SettingsError, match="did you mean '--kv-tokens'"):
        parse(["serve", "org/model", "--kv-token", "64"])
    with pytest.raises(SettingsError, match="did you mean 'prefill'"):
        make_settings({"model": "org/model", "prefil": 1})


@pytest.mark.parametrize(
    ("theirs", "hint"),
    [
        ("max_model_len", "equivalent is 'context_length'$"),
        ("max_model_length", "equivalent is 'context_length'$"),
        ("tensor_parallel_size", "equivalent is 'tp'$"),
        ("tp_size", "equivalent is 'tp'$"),
        ("max_num_seqs", "equivalent is 'max_running_requests'$"),
        ("chunked_prefill_size", "equivalent is 'chunk_tokens'$"),
        ("mem_fraction_static", "equivalent is 'memory_fraction', of each GPU"),
        ("max_total_tokens", "equivalent is 'kv_tokens', the size .* in tokens"),
        ("enable_deterministic_inference", "equivalent is 'deterministic'$"),
        ("dp", "equivalent is 'decode', the number of decode nodes"),
        ("trust_remote_code", "no equivalent of trust_remote_code: it runs no code"),
        ("no_enable_prefix_caching", "no equivalent of enable_prefix_caching: prefixes are always cached"),
        ("zebra", "`pdray serve --help` lists them$"),
    ],
)
def test_another_engines_setting_gets_our_equivalent(tmp_path, theirs, hint):
    with pytest.raises(SettingsError, match=f"unknown setting '{theirs}'; .*{hint}"):
        make_settings({"model": "org/model", theirs: 1})
    with pytest.raises(SettingsError, match=f"line 6: unknown setting '{theirs}'; .*{hint}"):
        read(tmp_path, f"{CLEAN}{theirs.replace('_', '-')}: 1")


def test_hints_lead_from_names_that_we_lack_to_names_that_we_have():
    ours = set(Settings.__struct_fields__)
    assert not ours & setting_hints._HINTS.keys()
    assert ours >= setting_hints._EQUIVALENTS.keys()


@pytest.mark.parametrize("ranks", [{"prefill_tp": 2}, {"tp": 4, "decode_tp": 2}, {"prefill": 0, "decode_tp": 2}])
def test_determinism_is_refused_where_the_roles_differ_in_tp(ranks):
    with pytest.raises(SettingsError, match="deterministic needs prefill_tp and decode_tp to be equal"):
        make_settings({"model": "org/model", "deterministic": True} | ranks)
    assert make_settings({"model": "org/model", "deterministic": True, "prefill_tp": 2, "decode_tp": 2}).deterministic


def test_a_trainers_own_objects_are_accepted():
    assert make_settings({"model": "org/model", "logits_dtype": torch.float32}).logits_dtype == "float32"
    given = {"dtype": torch.bfloat16, "device": torch.device("cuda"), "decode": np.int64(2), "overlap": np.True_}
    given |= {"node_timeout": np.float32(4), "weight_version": np.int32(7), "model": Path("/model")}
    expected = {"dtype": "bfloat16", "device": "cuda", "decode": 2, "overlap": True}
    assert make_settings(given) == Settings(model="/model", node_timeout=4.0, weight_version="7", **expected)
    assert make_settings({"model": "org/model", "weight_version": 0}).weight_version == "0"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("device", torch.device("cuda:1"), "CUDA_VISIBLE_DEVICES"),
        ("dtype", torch.int8, "bfloat16 or float16"),
        ("logits_dtype", torch.float64, "logits_dtype cannot be torch.float64.*float32, bfloat16 or float16"),
        ("decode", np.float32(1.5), "decode cannot be"),
        ("weight_version", True, "weight_version cannot be"),
    ],
)
def test_an_object_that_cannot_be_honoured_is_refused(name, value, message):
    with pytest.raises(SettingsError, match=message):
        make_settings({"model": "org/model", name: value})


def test_a_file_with_every_setting_of_the_first_release_still_loads(monkeypatch):
    for variable in "PDRAY_API_KEY", "PDRAY_ADMIN_KEY":
        monkeypatch.delenv(variable, raising=False)
    path = Path(__file__).with_name("settings_v1.yaml")
    assert make_settings({}, path) == Settings(**yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--max-model-len 4096 org/model", "equivalent is '--context-length'$"),
        ("org/model --tensor-parallel-size=2", "equivalent is '--tp'$"),
        ("org/model -tp 2", "did you mean '--tp'"),
        ("--model-path org/model", "the model needs no flag"),
        ("--model org/model", "the model needs no flag"),
        ("org/model --enforce-eager", "no equivalent of enforce_eager"),
        ("org/model --detatch", "did you mean '--detach'"),
    ],
)
def test_another_engines_flag_gets_our_equivalent(flags, hint):
    with pytest.raises(SettingsError, match=hint):
        parse(["serve", *flags.split()])
