import re

import pytest

import pdray
from pdray.policies.access import Access
from pdray.protocol.episodes import KEY_PREFIX
from pdray.protocol.errors import SettingsError
from pdray.protocol.settings import make_settings
from tests.server.route_table import AGENTS_ROUTES, ROUTES, call, gateway

PAGES = {("GET", "/docs"), ("GET", "/openapi.json")}
EVERYTHING = {*ROUTES, *PAGES}
OPEN = {("GET", "/live"), ("GET", "/health"), ("GET", "/health_generate"), *PAGES}
_CONTROL_WORDS = (
    "/(episodes|sleep|wake_up|release|pause|continue|resume|abort|flush|reset"
    "|init|shutdown|collective|.*update|.*load_lora|weights_checker)"
)
GENERATION = {route for route in EVERYTHING if not re.match(_CONTROL_WORDS, route[1])}
WIDE = {"host": "0.0.0.0"}
TRUSTED = WIDE | {"trusted_network": True}
PROXIED = {"allowed_hosts": "Proxy.example, [fd00::1]"}


def opened(client, headers, refusals=(401, 403)):
    return {route for route in EVERYTHING if call(client, route, headers=headers).status_code not in refusals}


@pytest.mark.parametrize(
    ("settings", "by_none", "by_api_key", "by_admin_key"),
    [
        ({}, EVERYTHING, EVERYTHING, EVERYTHING),
        ({"api_key": "a"}, OPEN, EVERYTHING, OPEN),
        ({"admin_key": "b"}, GENERATION, GENERATION, EVERYTHING),
        ({"api_key": "a", "admin_key": "b"}, OPEN, GENERATION, EVERYTHING),
        (WIDE | {"api_key": "a"}, OPEN, GENERATION, OPEN),
        (WIDE | {"api_key": "a", "admin_key": "b"}, OPEN, GENERATION, EVERYTHING),
        (TRUSTED, EVERYTHING, EVERYTHING, EVERYTHING),
        (TRUSTED | {"api_key": "a"}, OPEN, EVERYTHING, OPEN),
        (TRUSTED | {"admin_key": "b"}, GENERATION, GENERATION, EVERYTHING),
    ],
)
def test_each_key_opens_its_own_routes(settings, by_none, by_api_key, by_admin_key):
    assert OPEN < GENERATION < EVERYTHING
    with gateway(**settings) as client:
        assert opened(client, {}) == by_none
        for wrong in "Bearer ab", "Bearer é", "Bearer", "Basic a":
            assert opened(client, {"Authorization": wrong.encode()}) == by_none
        assert opened(client, {"Authorization": "Bearer a"}) == by_api_key
        assert opened(client, {"Authorization": "Bearer b"}) == by_admin_key


@pytest.mark.parametrize("settings", [{}, {"api_key": "a"}, {"admin_key": "b"}, TRUSTED])
def test_an_episodes_key_and_its_routes_go_only_with_each_other(settings):
    assert {path.partition("}")[2] for _, path in AGENTS_ROUTES} == {
        "/v1/models",
        "/v1/completions",
        "/v1/chat/completions",
    }
    with gateway(**settings) as client:
        assert opened(client, {"Authorization": f"Bearer {KEY_PREFIX}x"}) == OPEN
        for headers in {}, {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}:
            assert {call(client, route, headers=headers).status_code for route in AGENTS_ROUTES} == {401}


FOREIGN = [
    {"Origin": "https://other.example"},
    {"Origin": "null"},
    {"Origin": "http://127.0.0.1:8080"},
    {"Origin": "http://proxy.example.other.example"},
    {"Referer": "http://other.example/127.0.0.1:30000"},
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site"},
    {"Host": "other.example:30000"},
    {"Host": "other.example:30000", "Origin": "http://other.example:30000", "Sec-Fetch-Site": "same-origin"},
    {"Host": "localhost.other.example"},
    {"Host": "other.example@localhost"},
    {"Host": "["},
]


@pytest.mark.parametrize("settings", [{}, {"admin_key": "b"}, PROXIED, TRUSTED])
def test_without_an_api_key_no_route_answers_a_foreign_page_or_host(settings):
    with gateway(**settings) as client:
        for headers in FOREIGN:
            assert not opened(client, headers, [403]), headers
            assert "allowed_hosts" in client.options("/anything", headers=headers).text


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, {"Host": "localhost:8000", "Content-Type": "application/x-www-form-urlencoded"}),
        ({}, {"Host": "[::1]:30000", "Authorization": "Bearer None"}),
        ({}, {"Origin": "http://127.0.0.1:30000", "Sec-Fetch-Site": "same-origin", "User-Agent": "Mozilla/5.0"}),
        (PROXIED, {"Host": "proxy.example:443"}),
        (PROXIED, {"Host": "[fd00::1]"}),
        (PROXIED, {"Origin": "https://proxy.example", "Sec-Fetch-Site": "cross-site"}),
        (TRUSTED, {"Host": "192.0.2.7:30000"}),
        (TRUSTED, {"Host": "node7:30000"}),
        ({"api_key": "a"}, {"Host": "any.example", "Origin": "https://other.example", "Authorization": "Bearer a"}),
    ],
)
def test_the_users_own_callers_reach_every_route(settings, headers):
    with gateway(**settings) as client:
        assert opened(client, headers) == EVERYTHING


def test_a_browser_that_hides_its_page_controls_nothing():
    with gateway(**TRUSTED) as client:
        assert opened(client, {"Host": "192.0.2.7", "User-Agent": "Mozilla/5.0"}) == GENERATION


def test_the_docs_page_loads_only_pinned_files():
    tags = re.findall(r"<[^>]*//[^>]*>", gateway().get("/docs").text)
    assert len(tags) == 2
    assert all(re.search(r'@\d+\.\d+\.\d+/.*integrity="sha384-', tag, re.DOTALL) for tag in tags)


def test_an_open_port_beyond_loopback_refuses_the_launch(monkeypatch):
    monkeypatch.setenv("PDRAY_API_KEY", "")
    for keys in {}, {"admin_key": "b"}:
        with pytest.raises(SettingsError, match=r"no API key.*trusted_network"):
            pdray.launch("org/model", host="0.0.0.0", port=0, **keys)
    with pytest.raises(SettingsError, match="api_key must be"):
        pdray.launch("org/model", host="0.0.0.0", port=0, api_key="")


def test_a_bad_key_is_not_repeated():
    with pytest.raises(SettingsError, match="api_key must be") as caught:
        make_settings({"model": "m", "api_key": "top secret"})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "is_safe"),
    [
        (WIDE, False),
        ({"host": "node7", "admin_key": "b"}, False),
        ({"host": "::", "api_key": "a"}, True),
        ({"host": "::1"}, True),
        ({"host": "localhost"}, True),
        (TRUSTED, True),
    ],
)
def test_beyond_loopback_only_a_key_or_a_trusted_network_is_safe(settings, is_safe):
    assert (Access.of(make_settings({"model": "m"} | settings)).why_unsafe() is None) == is_safe
