import time
from types import SimpleNamespace

from pdray.cli.status_table import show
from pdray.launcher.activity_log import activity, logging_activity

VERSION = "[red]:smile:\x1b[2J" + "v" * 200
NODE = {"name": "decode-0", "role": "decode", "state": "serving", "host": "h", "pid": 1, "weight_version": VERSION}
NODE |= {"steps": 9, "pages_in_use": 64, "pages_total": 256, "queues": {"held": 0, "waiting": 260, "running": 8}}
NODE |= {"states_in_use": 0, "states_total": 0}
RATES = {"output_tokens_per_second": 1234.5, "prefill_tokens_per_second": 60, "samples_per_second": 2}
BUSY = {"name": "e", "healthy": True, "gate": "open", "weight_version": VERSION, "problems": [], "warnings": ["slow"]}
BUSY |= {"dtype": "bfloat16", "device": "cuda", "kv_tokens": 4096, "rates": RATES | {"cache_hit_rate": 0.5}}
BUSY |= {"nodes": [NODE], "quantization": "fp8", "asleep": [], "weights_dropped": False}
THROUGHPUT = "1,234.5 output and 60.0 prefill tokens/s, 2.0 samples/s, 50% cache hits"


def test_a_pipe_gets_whole_lines_in_which_a_users_text_stays_text(capsys):
    show(BUSY)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        f"e: healthy, generating, weight version {VERSION!r}",
        "bfloat16 with fp8 weights on cuda, with KV pools of 4,096 tokens",
        THROUGHPUT,
        "NODE STATE HOST PID VERSION STEPS PAGES QUEUES",
        f"decode-0 serving h 1 {VERSION!r} 9 64/256 waiting=260 running=8",
        "warning: slow",
    ]


def test_states_have_a_column_if_the_model_has_any(capsys):
    show(BUSY | {"nodes": [NODE | {"states_in_use": 8, "states_total": 32}]})
    table = " ".join(capsys.readouterr().out.split())
    assert "PAGES STATES QUEUES" in table and "64/256 8/32 waiting" in table


def test_an_engine_is_logged_while_it_has_work_even_if_it_is_paused():
    still = BUSY | {"rates": dict.fromkeys(RATES, 0) | {"cache_hit_rate": None}}
    assert activity(BUSY) == f"{THROUGHPUT}; 260 waiting, 8 running; KV 25% full"
    assert activity(still | {"gate": "retract"}).endswith("/s; 260 waiting, 8 running; KV 25% full; paused (retract)")
    asleep = still | {"gate": "retract", "asleep": ["weights"], "weights_dropped": True}
    assert activity(asleep).endswith("; asleep (weights) and waiting for a full update")
    assert activity(still | {"nodes": [NODE | {"queues": {"running": 0}}]}) is None


def test_the_log_goes_on_until_its_block_ends(capsys):
    calls = []
    with logging_activity(SimpleNamespace(status=lambda: calls.append(1) or BUSY), interval=0.01):
        while len(calls) < 3:
            time.sleep(0.01)
    assert capsys.readouterr().err.count(THROUGHPUT) == len(calls)
