import os

import pytest
from support.runs import finished, progress, run_with, started

from mlxgpt.errors import InputError
from mlxgpt.runs.events import Failed, Paused, Validation
from mlxgpt.runs.folder import Run
from mlxgpt.runs.launch import launch, launch_error
from mlxgpt.runs.status import delete_run, list_runs, summarize


@pytest.mark.parametrize(
    ("events", "while_locked", "afterwards"),
    [
        ([], "starting", "crashed"),
        ([started(), progress(1)], "running", "crashed"),
        ([started(), Paused(0, True)], "paused", "crashed"),
        ([started(), finished(9)], "starting", "done"),
        ([started(), finished(9, "stopped")], "starting", "stopped"),
        ([started(), Failed(3, "no memory")], "starting", "failed"),
        ([started(), Paused(0, True), finished(9, "stopped"), started(9)], "running", "crashed"),
    ],
)
def test_status(tmp_path, events, while_locked, afterwards):
    run = run_with(tmp_path, *events)
    for path in tmp_path.iterdir():
        os.utime(path, (1e9, 1e9))
    with run.lock():
        assert summarize(run).status == while_locked
    summary = summarize(run)
    assert summary.status == afterwards
    assert bool(summary.cause) == (afterwards in ("failed", "crashed"))


def test_a_damaged_run_is_listed_beside_the_others(tmp_path):
    run_with(tmp_path / "good", started(), progress(4), Validation(4, 2.5, 0.1, True))
    run_with(tmp_path / "group" / "bad").record_path.write_text("{")
    good, bad = list_runs(tmp_path)
    assert (good.name, good.step, good.total_steps, good.best_loss) == ("good", 4, 100, 2.5)
    assert bad.status == "unreadable" and "not valid JSON" in bad.cause


def test_delete_spares_live_runs_and_other_folders(tmp_path):
    run = run_with(tmp_path / "run")
    with pytest.raises(InputError, match="not a run"):
        delete_run(Run(tmp_path))
    with run.lock(), pytest.raises(InputError, match="in use"):
        delete_run(run)
    delete_run(run)
    assert list(tmp_path.iterdir()) == []


def test_a_launch_is_detached_and_says_why_it_failed(workdir):
    (workdir / "cyclopts.py").write_text("raise SystemExit(99)")
    process = launch(["runs", "nowhere"], workdir / "run")
    assert os.getsid(process.pid) == process.pid
    assert process.wait() == 2
    assert launch_error(workdir / "run") == "nowhere is not a folder"
