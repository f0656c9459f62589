import argparse
import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from matplotlib.image import imread

from pdray.bench import command
from pdray.protocol.errors import PdrayError, SettingsError
from tests.engines import SMOL, fresh_prompt, params

ONCE = ("--warm-ups", 0, "--repeats", 1, "--new-tokens", 2)
TOKEN = {"choices": [{"text": "a"}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"usage": {"prompt_tokens": 128, "completion_tokens": 2}}


def bench(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


class Plain(BaseHTTPRequestHandler):
    """A server with OpenAI's completions and no extras, which streams the events that a test gives it."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.headers["authorization"], body))
        self.send_response(self.server.status if self.path == "/v1/completions" else 404)
        self.end_headers()
        events = (json.dumps(event, ensure_ascii=False) for event in self.server.events)
        with contextlib.suppress(ConnectionError):  # after one request fails, the command drops the others
            self.wfile.write("".join(f"data: {event}\n\n" for event in events).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def plain():
    with ThreadingHTTPServer(("127.0.0.1", 0), Plain) as server:
        server.requests, server.status, server.events = [], 200, [TOKEN, TOKEN, END, USAGE]
        server.flags = ("--url", f"http://127.0.0.1:{server.server_port}/v1/", "--model", "$\\m$", "--new-tokens", 2)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_every_workload_runs_against_an_engine(smol, tmp_path, capsys, request):
    request.addfinalizer(lambda: smol.rename_weights("default"))  # other files share this engine
    seen = fresh_prompt(20)
    smol.generate(seen, params(1))
    folder = Path(hf_hub_download(SMOL, "model.safetensors")).parent
    sizes = (
        "--prompts",
        2,
        "--prompt-tokens",
        15,
        "--copies",
        2,
        "--turns",
        2,
        "--turn-tokens",
        3,
        "--long-tokens",
        70,
    )
    files = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png", "--checkpoint", folder)
    assert bench(*command.WORKLOADS, "--url", smol.url, *ONCE, *sizes, *files) == 0

    report = json.loads((tmp_path / "out.json").read_text())
    figures, printed = report["workloads"], capsys.readouterr().out
    assert report["model"] == SMOL
    requests = {"single": 1, "batch": 2, "groups": 4, "tail": 4, "multi-turn": 4, "long-prompts": 2, "rl": 4}
    assert figures["tail"]["latency_ms"]["last_sample"]["p50"] >= figures["tail"]["latency_ms"]["request"]["p99"]
    for name, count in requests.items():
        latency = figures[name]["latency_ms"]
        assert [latency[wait]["count"] for wait in ("first_token", "token_gap", "request")] == [count] * 3
        assert 0 < latency["first_token"]["p50"] < latency["request"]["p50"]
        assert f"{figures[name]['tokens_per_second']:,.1f} output tokens/s" in printed
    assert figures["batch"]["cached_share"] == 0
    assert figures["multi-turn"]["cached_share"] == 16 / (15 + 20)  # a page that ends with a generated token
    assert figures["long-prompts"]["latency_ms"]["long_prompt"]["count"] >= 1
    assert figures["rl"]["latency_ms"]["update"]["count"] == 1
    assert smol.generate(seen, params(1))[0].cached_tokens == 0  # the update took place
    assert imread(tmp_path / "out.png").std() > 0


def test_an_engines_refusal_is_passed_on(smol, tmp_path):
    with pytest.raises(PdrayError, match=r"batch: /v1/completions answered 400: .*9,000 tokens but the model takes"):
        bench("batch", "--url", smol.url, "--prompts", 2, "--prompt-tokens", 9000)
    with pytest.raises(PdrayError, match="rl: /update_weights_from_disk answered 400"):
        bench("rl", "--url", smol.url, "--checkpoint", tmp_path / "absent")


def test_each_repeat_samples_fresh_prompts_and_the_warm_up_does_not_count(plain, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PDRAY_API_KEY", "secret")
    files = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg")
    bench("groups", *plain.flags, "--prompts", 1, "--copies", 2, "--send-keys", *files)

    written, printed = (tmp_path / "out.json").read_text(), capsys.readouterr().out
    assert {(key, body["temperature"], body["ignore_eos"]) for key, body in plain.requests} == {
        ("Bearer secret", 1, True)
    }
    assert (len(plain.requests), len({tuple(body["prompt"]) for _, body in plain.requests})) == (8, 4)
    assert json.loads(written)["workloads"]["groups"]["latency_ms"]["token_gap"]["count"] == 6
    assert "cached: the server does not say" in printed
    assert "secret" not in written + printed


def test_a_key_in_the_environment_is_not_sent_unasked(plain, monkeypatch):
    monkeypatch.setenv("PDRAY_API_KEY", "secret")
    bench("groups", *plain.flags, "--prompts", 1, "--copies", 1)
    assert {key for key, _ in plain.requests} == {None}


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        (["single", "rl", "--checkpoint", "x"], {}, "rl: the server lacks /update_weights_from_disk"),
        (["multi-turn", "--prompts", 2], {}, "multi-turn: the server ignores return_token_ids"),
        (["single", "--new-tokens", 3], {}, "after 2 of 3 tokens; the server must honour ignore_eos"),
        (["single"], {"status": 401}, "set PDRAY_API_KEY"),
        (["long-prompts", "--prompts", 2], {"status": 503}, "answered 503"),
        (["single"], {"events": [TOKEN]}, "did not stream tokens, then a finish_reason and its usage"),
        (["single"], {"events": [TOKEN, {"error": {"message": "lost"}}]}, "a stream failed: .*lost"),
        (["single"], {"events": ["text"]}, "cannot read the reply"),
    ],
)
def test_a_server_that_falls_short_gives_no_figure(plain, tmp_path, capsys, arguments, change, message):
    vars(plain).update(change)
    with pytest.raises(PdrayError, match=message):
        bench(*plain.flags, "--json", tmp_path / "out.json", *arguments)
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize("text", ["", "\u0085\u2028"])
def test_tokens_may_have_any_text(plain, capsys, text):
    plain.events = [{"choices": [{"text": text}]}] * 2 + [END, USAGE]
    assert bench("single", *plain.flags) == 0
    assert "output tokens/s" in capsys.readouterr().out


def test_an_address_that_is_dead_or_silent_is_named():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(PdrayError, match=f"cannot reach {url}"):
            bench("--url", url)
        held.listen()
        with pytest.raises(PdrayError, match="silent for 1 s"):
            bench("--url", url, "--timeout", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["multiturn"], "did you mean 'multi-turn'"),
        (["rl"], "needs --checkpoint"),
        (["--checkpoint", "x"], "only rl uses --checkpoint"),
        (["batch", "--turns", 2], "--turns would change nothing; it is a size of multi-turn"),
        (["--url", "127.0.0.1:30000"], "--url must look like"),
        (["--url", "http://127.0.0.1:99999"], "--url must look like"),
        (["--url", "http://127.0.0.300:30000"], "--url must look like"),
        (["--url", "http://user:key@127.0.0.1"], "may not hold credentials"),
        (["--json", "absent/out.json"], "a folder that exists"),
        (["--plot", "out.txt"], "--plot must end in"),
    ],
)
def test_bad_input_is_refused_before_any_request(plain, arguments, message):
    with pytest.raises(SettingsError, match=message):
        bench(*plain.flags, *arguments)
    assert not plain.requests
