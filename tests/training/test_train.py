import json
import math

import mlx.core as mx
import numpy as np
import pytest
from support.training import flags, latest_tensors, made_up_text, on_cpu, train_tiny

import mlxgpt
from mlxgpt.device import machine
from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.jobs.scratch import plan_training
from mlxgpt.runs import events
from mlxgpt.runs.folder import Run
from mlxgpt.runs.log import EventReader
from mlxgpt.settings.presets import PRESETS, fitting_preset
from mlxgpt.store.checkpoints import list_checkpoints


def held_out_loss(run, text):
    """The last tenth, scored window by window through the public API."""
    model = mlxgpt.load(run)
    ids = model.tokenizer.encode(text)
    ids, context = ids[int(len(ids) * 0.9) :], model.architecture.context
    losses = []
    for start in range(0, len(ids) - 1, context):
        window = ids[start : start + context + 1]
        logits = np.array(model.logits(window[:-1]).astype(mx.float32), np.float64)
        chosen = logits[np.arange(len(logits)), window[1:]]
        losses += list(np.log(np.exp(logits).sum(-1)) - chosen)
    return np.mean(losses)


def test_the_command_trains_and_reports_the_loss_of_the_saved_model(cli, text_file, tmp_path):
    result = cli("train", text_file, *flags(steps=60, out=tmp_path / "run"), "--json").json
    assert (result["steps"], result["tokens"]) == (60, 60 * 4 * 16)
    assert result["peak_memory_bytes"] > 0 and result["train_seconds"] > 0
    assert result["device"] == machine.device_name() and result["kernels"]
    assert result["val_loss"] < 1.8
    expected = held_out_loss(result["run"], text_file.read_text())
    assert result["val_loss"] == pytest.approx(
        expected, abs=1e-4 if machine.backend() == "cpu" else 0.02
    )


def test_the_callback_and_the_file_get_the_same_events(text_file, tmp_path):
    seen = []
    train_tiny(
        text_file, tmp_path / "run", steps=6, eval_every=3, prompt="the", on_event=seen.append
    )
    assert seen == list(EventReader(Run(tmp_path / "run")))
    assert isinstance(seen[0], events.Started) and isinstance(seen[-1], events.Finished)
    assert [e.step for e in seen if isinstance(e, events.Validation)] == [3, 6]
    assert [e.prompt for e in seen if isinstance(e, events.Sample)] == ["the", "the"]
    progress = [e for e in seen if isinstance(e, events.Progress)]
    assert [(e.step, e.fraction) for e in progress] == [(step, step / 6) for step in range(1, 7)]
    assert progress[-2].seconds < progress[-1].seconds <= seen[-1].train_seconds


def test_progress_shows_the_peak_memory_and_no_freed_buffers(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 10**12)
    seen = []
    result = train_tiny(text_file, tmp_path / "run", steps=4, on_event=seen.append)
    shown = [event.memory_bytes for event in seen if isinstance(event, events.Progress)]
    assert shown == sorted(shown) and 0 < shown[-1] <= result.peak_memory_bytes


def test_no_data_trains_on_the_built_in_text(cli, workdir):
    assert (
        cli("train", *flags(steps=2, validation_split=0.001), "--json").json["run"] == "runs/demo"
    )
    assert cli("generate", "runs/demo", "def", "--max-tokens=3", "--json").json["token_ids"]


def test_an_overfitting_run_stops_early_and_keeps_its_best_weights(tmp_path):
    text = made_up_text(120)
    (tmp_path / "few.txt").write_text(text)
    options = {"steps": 2000, "eval_every": 15, "patience": 3, "dropout": 0}
    result = train_tiny(tmp_path / "few.txt", tmp_path / "run", **options)
    assert result.reason == "no_gain" and result.best_step == result.steps - 45
    assert result.val_loss == pytest.approx(held_out_loss(result.run, text), abs=0.03)
    kept = [checkpoint.step for checkpoint in list_checkpoints(Run(result.run))]
    assert kept == [result.best_step, result.steps - 15, result.steps]


def test_each_kind_of_budget(text_file, tmp_path):
    by_epochs = train_tiny(text_file, tmp_path / "a", epochs=0.1)
    assert by_epochs.tokens == pytest.approx(0.09 * len(text_file.read_text()), abs=64)
    by_time = train_tiny(text_file, tmp_path / "b", minutes=0.002)
    assert by_time.reason == "done" and by_time.train_seconds >= 0.12
    by_loss = train_tiny(text_file, tmp_path / "c", steps=500, eval_every=5, target_loss=2.5)
    assert by_loss.reason == "target" and by_loss.val_loss <= 2.5 and by_loss.steps < 100


def trained_weight(folder, **option):
    """On a GPU two runs always differ a little, so any option would seem to act."""
    (folder / "text.txt").write_text(made_up_text())
    with on_cpu():
        run = train_tiny(
            folder / "text.txt", folder / "run", steps=12, validation_split=0, **option
        )
    assert run.val_loss is None
    return latest_tensors(run.run)["blocks.0.mlp.up.weight"]


@pytest.fixture(scope="module")
def plain_weight(tmp_path_factory):
    return trained_weight(tmp_path_factory.mktemp("plain"))


def test_with_no_option_changed_a_run_repeats_exactly(plain_weight, tmp_path):
    assert mx.array_equal(trained_weight(tmp_path), plain_weight)


@pytest.mark.parametrize(
    "option",
    [
        {"optimizer": "adamw"},
        {"schedule": "cosine"},
        {"warmup_steps": 2},
        {"final_rate": 0.5},
        {"weight_decay": 0.5},
        {"clip_norm": 0},
        {"average": 0.5},
        {"dropout": 0.2},
        {"attention_dropout": 0.2},
        {"layer_drop": 0.3},
        {"label_smoothing": 0.2},
        {"orthogonal_gradients": True},
        {"seed": 1},
        {"precision": "bfloat16"},
    ],
    ids=str,
)
def test_every_option_acts(option, plain_weight, tmp_path):
    weight = trained_weight(tmp_path, **option)
    assert weight.dtype == mx.float32 and 1e-5 < mx.abs(weight - plain_weight).max() < 10


@pytest.mark.parametrize("family", ["qwen3", "arcee", "teachable-v1", "teachable-v2"])
def test_every_family_learns(family, text_file, tmp_path):
    assert train_tiny(text_file, tmp_path / "run", steps=50, architecture=family).val_loss < 2.2


def test_a_corpus_shorter_than_the_context_shrinks_it(tmp_path, notices):
    (tmp_path / "short.txt").write_text(made_up_text(20))
    result = train_tiny(tmp_path / "short.txt", tmp_path / "run", context=256, steps=2)
    context = mlxgpt.load(result.run).architecture.context
    assert context < 64 and any(f"cut to {context}" in text for text in notices)


def test_a_corpus_too_short_to_train_on_states_the_tokens_needed(cli, workdir):
    (workdir / "word.txt").write_text("hello")
    result = cli("train", "word.txt", "--out=run")
    assert result.status == 2 and "found 5 tokens" in result.stderr and "40" in result.stderr
    assert not (workdir / "run").exists()


def test_the_model_is_sized_from_the_tokenizer_that_results(tmp_path):
    (tmp_path / "small.txt").write_text(made_up_text(400))
    model = mlxgpt.load(
        train_tiny(tmp_path / "small.txt", tmp_path / "run", vocab_size=8000, steps=1).run
    )
    assert model.logits([1]).shape[-1] == model.tokenizer.vocab_size < 500


def test_divergence_fails_and_leaves_the_last_good_checkpoint(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mlxgpt.training.schedule.learning_rate", lambda _, step, __: 0.01 if step < 5 else math.inf
    )
    with pytest.raises(MlxgptError, match="diverged") as failure:
        train_tiny(text_file, tmp_path / "run", steps=20, save_every=1)
    run = Run(tmp_path / "run")
    assert failure.value.exit_status == 1 and list_checkpoints(run)[-1].step == 5
    assert all(mx.isfinite(x).all() for x in latest_tensors(run.path).values())
    assert isinstance(list(EventReader(run))[-1], events.Failed)


def test_the_same_folder_twice_is_refused(cli, text_file, tmp_path):
    out = train_tiny(text_file, tmp_path / "run", steps=1).run
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert cli("train", text_file, *flags(steps=2, out=out)).status == 2
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_flag_wins_over_the_settings_file(cli, text_file, workdir):
    (workdir / "run.toml").write_text("epochs = 9\nlayers = 3\nlearning-rate = 0.005\n")
    cli("train", text_file, "--config=run.toml", *flags(steps=1, out="run"))
    settings = json.loads((workdir / "run/run.json").read_text())["settings"]
    assert (settings["steps"], settings["layers"], settings["learning_rate"]) == (1, 1, 0.005)


@pytest.mark.parametrize(
    ("line", "message"),
    [("layerz = 2", "run.toml: layerz is not a known"), ("steps = 0", "run.toml: steps 0")],
)
def test_a_faulty_settings_file_is_refused(line, message, cli, text_file, workdir):
    (workdir / "run.toml").write_text(line)
    result = cli("train", text_file, "--config=run.toml")
    assert result.status == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 30, "heads": 4}, "does not split"),
        ({"heads": 4, "kv_heads": 3}, "cannot share"),
        ({"layers": 1000, "width": 65536, "heads": 64}, "needs about"),
    ],
)
def test_an_impossible_model_is_refused_before_any_file_is_written(
    options, message, text_file, tmp_path
):
    with pytest.raises(InputError, match=message):
        train_tiny(text_file, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_size_follows_the_data_and_the_machine(text_file):
    assert [fitting_preset(10**power, True) for power in (3, 5, 7, 9, 10)] == list(PRESETS)
    assert fitting_preset(10**10, False) == "mini"
    assert 80e6 < plan_training(text_file, preset="gpt2").memory.parameters < 130e6
