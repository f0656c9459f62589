import sys

import pytest

from tests import programs


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "FOLDER", tmp_path / "programs")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(programs.STRICT, raising=False)


def install_triton(folder, version):
    (record := folder / f"triton-{version}.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: triton\nVersion: {version}\n")


def test_a_program_that_cannot_be_fetched_skips_its_tests_but_fails_them_in_ci(tmp_path, monkeypatch):
    install_triton(tmp_path / "site", programs.INTERPRETER_TRITON)
    monkeypatch.syspath_prepend(tmp_path / "site")
    programs.fetch()
    with pytest.raises(pytest.skip.Exception, match=r"needs promtool; it could not be fetched: .*apt-get"):
        programs.require("promtool")
    monkeypatch.setenv(programs.STRICT, "1")
    with pytest.raises(BaseException, match="needs promtool") as outcome:
        programs.require("promtool")
    assert outcome.type is pytest.fail.Exception


def test_the_triton_that_torch_pins_is_left_in_place(tmp_path, monkeypatch):
    install_triton(tmp_path / "site", "3.6.0")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(programs, "DEBIAN_PACKAGES", {})

    def pip(*command):
        assert command[:4] == (sys.executable, "-m", "pip", "install")
        install_triton(command[command.index("--target") + 1], command[-1].removeprefix("triton=="))

    monkeypatch.setattr(programs, "_run", pip)
    programs.fetch()
    assert programs.interpreter_environment()["PYTHONPATH"].startswith(str(programs.FOLDER / "triton"))
