import httpx
import pytest
from fastapi.testclient import TestClient

from pdray.protocol.errors import SettingsError
from pdray.protocol.settings import make_settings
from pdray.server.access import Keys
from pdray.server.app import make_app
from tests.engines import launch

OPEN = {"/live", "/health", "/health_generate"}
CONTROL = ("pause", "continue", "resume", "abort", "flush", "update", "weights_checker")


def opened_by(keys, key):
    """With no engine behind it, a route that lets a caller in answers anything but 401."""
    app = make_app(keys)
    headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
    with TestClient(app) as client:
        return {
            path
            for path, methods in app.openapi()["paths"].items()
            for method in methods
            if client.request(method, path, headers=headers).status_code != 401
        }


def test_each_key_opens_its_own_routes():
    everything = opened_by(Keys(), None)
    generation = {path for path in everything if path == "/is_paused" or not any(word in path for word in CONTROL)}
    assert OPEN < generation < everything

    both = Keys("a", "b")
    assert opened_by(both, None) == opened_by(both, "ab") == opened_by(both, "é") == OPEN
    assert opened_by(both, "a") == opened_by(Keys(admin="b"), None) == generation
    assert opened_by(both, "b") == opened_by(Keys(api="a"), "a") == everything
    assert opened_by(Keys(api="a"), None) == OPEN


def test_keys_come_from_the_environment_and_are_shown_nowhere(shared_ray, checkpoints, monkeypatch, capfd):
    monkeypatch.setenv("PDRAY_ADMIN_KEY", "secret-admin")
    with launch(checkpoints[0], prefill=0, port=0, api_key="secret-api") as engine:
        client = httpx.Client(base_url=engine.url, timeout=120, headers={"Authorization": "Bearer secret-api"})
        assert (
            client.post("/generate", json={"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}).status_code
            == 200
        )
        assert client.post("/flush_cache").status_code == 401
        assert client.post("/flush_cache", headers={"Authorization": "Bearer secret-admin"}).status_code == 200
        shown = [client.get(path).text for path in ("/server_info", "/nodes", "/openapi.json")]
    assert "tp_size" in shown[0]
    assert "secret" not in str([shown, engine._handle.connect().deployment, capfd.readouterr()])


def test_a_bad_key_is_not_repeated():
    with pytest.raises(SettingsError, match="api_key must be") as caught:
        make_settings({"model": "m", "api_key": "top secret"})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("keys", "host", "warns"),
    [(Keys(), "0.0.0.0", True), (Keys(admin="b"), "node7", True), (Keys("a"), "::", False), (Keys(), "::1", False)],
)
def test_an_open_port_beyond_loopback_is_warned_of(keys, host, warns):
    assert bool(keys.warning(host)) == warns
