"""`--report-to`, read back with the trackers' own readers. W&B runs only offline."""

import json
import struct
import sys
from pathlib import Path

import pytest
from support.command import run_mlxgpt
from support.extras import needs
from support.training import flags, made_up_text, train_tiny

import mlxgpt
from mlxgpt.errors import InputError
from mlxgpt.runs.events import Progress, Sample, Started, Validation
from mlxgpt.runs.folder import Run
from mlxgpt.runs.log import EventReader
from mlxgpt.training import trackers


@pytest.fixture(autouse=True)
def offline(workdir, monkeypatch):
    Path("text.txt").write_text(made_up_text())
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(workdir / "home"))


def losses(kind):
    events = EventReader(Run("run"))
    return [(one.step, pytest.approx(one.loss)) for one in events if isinstance(one, kind)]


def board(tag, folder="run/tensorboard"):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    shown = EventAccumulator(folder).Reload().Tensors(tag)
    return [(one.step, make_ndarray(one.tensor_proto).item()) for one in shown]


@needs("tensorboard")
def test_tensorboard_gets_whole_curves_from_when_it_is_added_until_it_is_removed(cli):
    train_tiny("text.txt", "run", steps=4, eval_every=2, prompt="![a](b)\n")
    assert cli("resume", "run", "--steps", 6, "--report-to", "tensorboard").status == 0
    result = mlxgpt.resume("run", steps=8)
    assert board("train/loss") == losses(Progress) and board("train/loss")[-1][0] == 8
    assert board("validation/loss") == (expected := losses(Validation)) and len(expected) == 4
    assert board("final/val_loss")[-1] == (8, pytest.approx(result.val_loss))
    assert board("sample")[-1][1].startswith(b"    ![a](b)\n    ")
    mlxgpt.resume("run", steps=10, report_to="none")
    assert board("validation/loss") == expected


@needs("tensorboard")
def test_tensorboard_forgets_steps_that_a_crash_lost_and_shows_any_metric(workdir):
    for start, steps in ((0, (1, 2, 3)), (1, (2,))):
        tracker = trackers.TensorBoard(Run("run"), workdir / "board")
        tracker.add(Started(start, 3, "", 1, 1, 1, 1, "CPU"))
        for step in steps:
            tracker.add(Validation(step, 1.0, 0.5, False, metrics={"margin": start}))
        tracker.close()
    assert board("validation/margin", "board") == [(1, 0), (2, 1)]


@needs("tensorboard")
def test_a_tune_reports_too():
    Path("settings.toml").write_text('report_to = "tensorboard"')
    base = train_tiny("text.txt", "base", steps=1).run
    mlxgpt.finetune(base, "text.txt", out="run", steps=2, config="settings.toml")
    assert board("train/loss") == losses(Progress) != []


def wandb_records(path):
    """After a header of 7 bytes, each has a checksum, its length and its kind, as in LevelDB."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        _, length, kind = struct.unpack_from("<IHB", rest)
        assert kind == 1  # Whole: the file is too short for one to be split.
        yield Record.FromString(rest[7 : 7 + length])
        rest = rest[7 + length :]


@needs("wandb")
def test_wandb_gets_one_run_with_the_figures_and_none_of_the_text():
    options = flags(steps=4, eval_every=2, prompt="private words", report_to="wandb")
    first = run_mlxgpt("train", "text.txt", "--out", "run", *options, "--json")
    assert first.json["steps"] == 4
    assert run_mlxgpt("resume", "run", "--steps", 6).status == 0
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert (
        len(files) == 2 and len({(run.run_id, run.project, run.display_name) for run in runs}) == 1
    )
    assert {item.key: item.value_json for item in runs[0].config.update}["layers"] == "1"
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
    ]
    found = [(row["step"], row["validation/loss"]) for row in rows if "validation/loss" in row]
    assert found == losses(Validation) and len(found) == 3
    samples = [one.text for one in EventReader(Run("run")) if isinstance(one, Sample)]
    stored = b"".join(p.read_bytes() for p in [*files, *Path("run/wandb").glob("*/files/*")])
    assert not any(text.encode() in stored for text in ["private words", *samples])


def test_a_missing_library_is_named_before_any_work(cli, workdir, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    done = cli("train", "text.txt", "--report-to", "wandb")
    assert done.status == 2 and " 'wandb>=" in done.stderr
    assert not Path("runs").exists()
    with pytest.raises(InputError, match="--report-to 'mlflow'"):
        train_tiny("text.txt", "run", report_to="mlflow")
    run = Run(train_tiny("text.txt", "run", steps=2).run)
    run.update_record(settings=run.record.settings | {"report_to": ["wandb"]})
    assert mlxgpt.load("run").generate("a", max_tokens=1) is not None
    assert "--report-to none" in cli("resume", "run", "--steps", 4).stderr
    assert cli("resume", "run", "--steps", 4, "--report-to", "none", "--json").json["steps"] == 4


@needs("tensorboard")
def test_a_tracker_that_fails_costs_no_training(cli, monkeypatch, notices):
    def fail(*_):
        raise OSError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(trackers.TensorBoard, "__init__", fail)
        options = flags(steps=3, report_to="tensorboard")
        done = cli("train", "text.txt", "--out", "run", *options)
    assert done.status == 1 and "no room" in done.stderr and "mlxgpt resume run" in done.stderr
    monkeypatch.setattr(trackers.TensorBoard, "add", fail)
    assert mlxgpt.resume("run").steps == 3
    assert sum("without reporting to tensorboard: no room" in text for text in notices) == 1
