"""`make gpu`'s runner, on parts that stand in for the real ones."""

import json

import pytest

from benchmarks import gpu_run
from benchmarks.gpu_figures import Target, timed

SPEEDS = ("a slow step", 10), ("a quick step", 6)


@pytest.fixture
def run(tmp_path, monkeypatch):
    slow, quick = (json.dumps(timed(what, ms / 1000, 0.005, Target(0.75, 0.55))._asdict()) for what, ms in SPEEDS)
    parts = {
        "crashes": f"print({quick!r}); import a_missing_package",
        "hangs": "import time; time.sleep(60)",
        "slow": f"print({slow!r})",
        "tests": "print('3 passed, 1 skipped in 0.50s')",
        "untested": "print('4 skipped, 9 deselected in 0.50s')",
    }
    for name, source in parts.items():
        (tmp_path / f"part_{name}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("REHEARSE", raising=False)
    monkeypatch.setattr(gpu_run, "PARTS", {name: f"part_{name}" for name in parts})

    def run(machine, *names):
        monkeypatch.setattr(gpu_run, "_DESCRIBE_MACHINE", f"print({machine!r})")
        monkeypatch.setattr(gpu_run, "PART_SECONDS", 0.5 if "hangs" in names else 60)
        return gpu_run.main(["--out", str(tmp_path / "out"), *names]), (tmp_path / "out/report.md").read_text()

    return run


def test_parts_go_on_after_a_failure_and_add_up_to_one_report(run):
    assert run("A GPU", "hangs")[0] == run("A GPU", "crashes", "slow", "untested")[0] == 1
    status, report = run("A GPU", "tests")
    assert status == 0 and "rehearsal" not in report
    for row in (
        "| crashes | failed | 1 figures; this Python lacks a_missing_package |",
        "| hangs | failed | stopped after 0.5 s",
        "| slow | failed | 1 figures, 1 below the least |",
        "| tests | passed | 3 passed, 1 skipped |",
        "| untested | skipped |",
        "| a slow step | 10.000 ms | 5.000 ms | 50.0% | at least 55%; goal: 75% | below the least |",
        "| a quick step | 6.000 ms | 5.000 ms | 83.3% | at least 55%; goal: 75% | goal met |",
    ):
        assert row in report


def test_a_rehearsal_says_so_judges_nothing_and_is_never_mixed_with_a_real_run(run):
    status, report = run("No GPU", "slow")
    assert status == 0 and "These are not GPU figures" in report and "| not a GPU figure |" in report
    _, report = run("A GPU", "tests")
    assert "| slow | not run |" in report and "a slow step" not in report
