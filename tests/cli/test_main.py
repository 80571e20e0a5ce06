import errno
import importlib.util
import os
import platform
import subprocess
import sys

import pytest
from pydantic import BaseModel, Field
from support.command import MLXGPT, run_mlxgpt
from support.runs import finished, progress, run_with, started

import mlxgpt
from mlxgpt.cli import runs
from mlxgpt.cli.main import COMMANDS, build_app
from mlxgpt.errors import Interrupted
from mlxgpt.notices import notice


@pytest.fixture
def failing(cli, monkeypatch):
    """Runs a command whose work is `action`."""

    def run(action):
        monkeypatch.setattr(runs, "list_runs", lambda folder: action())
        return cli("runs")

    return run


def test_help_lists_every_command_and_imports_nothing_heavy():
    result = run_mlxgpt("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(f" {name} " in result.stdout for name in COMMANDS)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"mlx.core", "numpy", "pydantic", "textual", "scipy_openblas32"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    result = cli(command, "--help")
    assert result.status == 0 and f"mlxgpt {command}" in result.stdout
    assert "legacy" not in result.stdout


def test_help_is_wrapped_to_the_terminal_and_not_as_its_source_is():
    shown = run_mlxgpt("eval", "--help", env=os.environ | {"COLUMNS": "200"}).stdout
    assert shown.startswith("Usage: ") and "the two are compared on general questions." in shown


@pytest.mark.parametrize("name", dir(mlxgpt))
def test_every_public_name_resolves(name):
    assert getattr(mlxgpt, name)


def test_version(cli):
    assert cli("--version").stdout == f"{mlxgpt.__version__}\n"


def test_no_arguments_open_the_app(cli, monkeypatch):
    opened = []
    monkeypatch.setattr("mlxgpt.cli.tui.tui", lambda: opened.append(True))
    assert cli().status == 0 and opened


def test_tab_completes_commands_and_flags(tmp_path):
    (tmp_path / "script").write_text(build_app().generate_completion(shell="bash"))
    press_tab = """
    source ./script; handler=$(complete -p mlxgpt | sed 's/.*-F \\([^ ]*\\).*/\\1/')
    COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMP_LINE="$*"; COMP_POINT=${#COMP_LINE}
    $handler 2>/dev/null; echo "${COMPREPLY[@]}"
    """
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
    for words, expected in [(["fine"], "finetune"), (["bench", "--qu"], "--quick")]:
        command = ["bash", "-c", press_tab, "bash", "mlxgpt", *words]
        offered = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PATH": path})
        assert offered.decode().split() == [expected]


@pytest.mark.parametrize(("args", "hint"), [(["rnus"], "runs"), (["runs", "--jsno"], "--json")])
def test_a_slip_gets_a_suggestion(cli, args, hint):
    result = cli(*args)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert hint in result.stderr


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space", "a/b"), 1, "error: a/b: the disk is full\n"),
        (OSError(errno.EROFS, "Read-only", "a"), 1, "error: a: Read-only\n"),
        (OSError(errno.ENOENT, "Missing", "[/\x1b[2J"), 2, "error: [/\\x1b[2J: Missing\n"),
        (Interrupted("saved", 15), 143, "stopped: saved\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_expected_failures_are_one_message(failing, error, status, message):
    def fail():
        raise error

    result = failing(fail)
    assert (result.status, result.stdout, result.stderr) == (status, "", message)


def test_a_bug_keeps_its_traceback(failing):
    with pytest.raises(ZeroDivisionError):
        failing(lambda: 1 / 0)


def test_an_invalid_setting_names_its_flag(failing):
    class Options(BaseModel):
        batch_size: int = Field(gt=0)

    result = failing(lambda: Options(batch_size=0))
    assert result.status == 2
    assert result.stderr == "error: --batch-size 0: input should be greater than 0\n"


def test_notices_go_to_standard_error_as_text(failing):
    assert failing(lambda: notice("[bold]\x07") or []).stderr.startswith("note: [bold]\\x07\n")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_silent(workdir, flags):
    run_with(workdir / "runs" / "a", started(), finished(1))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*MLXGPT, "runs", *flags], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_during_the_first_imports_is_silent(tmp_path):
    (tmp_path / "cyclopts.py").write_text("raise KeyboardInterrupt")
    result = run_mlxgpt("runs", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (result.status, result.stdout, result.stderr) == (130, "", "")


def test_closed_streams_are_no_error(workdir):
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *MLXGPT, "runs"]).returncode == 0


@pytest.mark.parametrize(
    ("machine", "kernel", "release", "words"),
    [
        ("x86_64", "RELEASE_X86_64", "15.1", "Intel Mac"),
        ("x86_64", "RELEASE_ARM64_T8112", "15.1", "Rosetta"),
        ("arm64", "RELEASE_ARM64_T8112", "13.6", "macOS 14 or later, and this Mac runs 13.6"),
        ("arm64", "RELEASE_ARM64_T8112", "26.0", "MLX is not installed"),
    ],
)
def test_unsupported_machines_get_one_sentence(cli, monkeypatch, machine, kernel, release, words):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "version", lambda: f"Darwin Kernel: root:xnu-11215/{kernel}")
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), machine))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = cli("train")
    assert result.status == 1 and words in result.stderr and result.stderr.count("\n") == 1
    assert cli("--version").status == 0


def test_a_piped_table_does_not_wrap(cli, workdir):
    run_with(workdir / "runs" / ("long" * 30), started(), finished(9))
    assert cli("runs").stdout.splitlines()[1].split()[:2] == ["runs/" + "long" * 30, "train"]


def test_runs_are_listed_with_their_names_as_text(cli, workdir):
    assert cli("runs", "--json").json == []
    run_with(workdir / "runs" / "[bold]\x1b", started(), progress(1), progress(9), finished(9))
    [row] = cli("runs", "--json").json
    assert (row["run"], row["status"], row["best_loss"]) == ("runs/[bold]\x1b", "done", 1.5)
    line = cli("runs").stdout.splitlines()[1]
    assert line.split() == ["runs/[bold]\\x1b", "train", "done", "9/100", "1.500", "█▁"]
