"""The gateway's app with no engine behind it. A call that passes every guard then gets a 503, or its own answer."""

from fastapi.testclient import TestClient

from pdray.policies.access import Access
from pdray.protocol.settings import make_settings
from pdray.server.app import make_app

_PATHS = make_app(Access()).openapi()["paths"]
_ALL = {(method.upper(), path): spec for path, methods in _PATHS.items() for method, spec in methods.items()}
AGENTS_ROUTES = {route for route in _ALL if route[1].startswith("/episodes/{episode_id}/")}  # others' twins
ROUTES = {route: spec for route, spec in _ALL.items() if route not in AGENTS_ROUTES}

REQUIRED = {
    "/generate": {"text": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/detokenize": {"tokens": [1]},
    "/update_weights_from_disk": {"model_path": "a"},
    "/update_weights_from_distributed": {"names": [], "dtypes": [], "shapes": []},
    "/init_weights_update_group": {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2},
    "/update_weight_version": {"new_version": "a"},
    "/inference/v1/generate": {"token_ids": [1]},
    "/update_weights": {"weight_dir": "a"},
    **{f"{root}/load_lora_adapter": {"lora_name": "a", "lora_path": "a"} for root in ("", "/v1")},
    **{f"{root}/unload_lora_adapter": {"lora_name": "a"} for root in ("", "/v1")},
}
ALWAYS_REFUSED = {route for route, spec in ROUTES.items() if "501" in spec["responses"]}


def gateway(**settings):
    return TestClient(make_app(Access.of(make_settings({"model": "m"} | settings))), base_url="http://127.0.0.1:30000")


def call(client, route, fields=None, **options):
    method, path = route
    return client.request(method, path, json=REQUIRED.get(path, {}) | (fields or {}), **options)
