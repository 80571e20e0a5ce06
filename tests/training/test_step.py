import gc

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from support.training import TINY, assert_same_weights, train_tiny

from mlxgpt.bench.finetune_trainers import Work, time_ours
from mlxgpt.bench.models import write_random_model
from mlxgpt.bench.shapes import CONFIGS
from mlxgpt.data.tokens.batch import UNSCORED, Batch
from mlxgpt.data.tokens.windows import Part, Windows
from mlxgpt.device import machine
from mlxgpt.jobs import scratch_defaults
from mlxgpt.jobs.scratch import new_network
from mlxgpt.settings.run import RunSettings, TrainSettings
from mlxgpt.store.hf_config import read_architecture
from mlxgpt.training import schedule
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.job import completed
from mlxgpt.training.memory import plan_memory
from mlxgpt.training.next_token import NextToken
from mlxgpt.training.optimizer import Optimizer, orthogonalize
from mlxgpt.training.stacks import Stack
from mlxgpt.training.step import Stepper


def tiny_setup(**options):
    settings = scratch_defaults.with_budget(
        scratch_defaults.with_size(TrainSettings(**TINY | options), 0), 10**6
    )
    return new_network(scratch_defaults.architecture_of(settings, 50), 0), settings


def test_adamw_matches_mlx():
    settings = completed(RunSettings(weight_decay=0.1, clip_norm=0), 1)
    ours = Optimizer(settings, [Stack("matrix", (5, 3), ("w",))], {})
    theirs = optim.AdamW(0.01, [0.9, 0.95], weight_decay=0.1, bias_correction=True)
    weights = {"w": mx.random.normal((1, 5, 3), key=mx.random.key(0))}
    state = ours.first_state([weights["w"]])
    for step in range(5):
        gradient = mx.random.normal((1, 5, 3), key=mx.random.key(step + 1))
        state, norm = ours.update(state, [gradient], ours.rates(step, 0.01))
        weights = theirs.apply_gradients({"w": gradient}, weights)
        assert mx.allclose(norm, mx.linalg.norm(gradient))
    assert mx.allclose(state[0]["weight"], weights["w"], atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 16, 64), (2, 64, 16)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    u, _, vt = np.linalg.svd(matrices, full_matrices=False)
    result = np.array(orthogonalize(mx.array(matrices)).astype(mx.float32))
    core = u.swapaxes(1, 2) @ result @ vt.swapaxes(1, 2)
    values = core.diagonal(axis1=1, axis2=2)
    assert values.min() > 0.5 and values.max() < 1.5
    assert np.abs(core * (1 - np.eye(16))).max() < 0.06


@pytest.mark.parametrize(
    ("name", "rates"),
    [("linear", [1, 1, 0.5, 0]), ("cosine", [1, 0.794, 0.273, 0]), ("constant", [1, 1, 1, 1])],
)
def test_schedules(name, rates):
    settings = RunSettings(schedule=name, learning_rate=1, warmup_steps=4)
    found = [schedule.learning_rate(settings, 9, fraction) for fraction in (0, 0.3, 0.65, 1)]
    assert found == pytest.approx(rates, abs=1e-3)
    assert schedule.learning_rate(settings, 0, 0) == 0.25


def test_an_epoch_visits_every_window_once_and_validation_every_token():
    windows = Windows(Part(np.arange(1000)), Part(np.arange(77)), rows=4, length=10, seed=3)
    starts = np.concatenate([windows.train(step).inputs[:, 0] for step in range(50)])
    assert set(np.diff(np.sort(starts[:99]))) == set(np.diff(np.sort(starts[99:198]))) == {10}
    assert (windows.train(7).targets == windows.train(7).inputs + 1).all()
    targets = np.concatenate([batch.targets.ravel() for batch in windows.validation()])
    assert list(targets[targets != UNSCORED]) == list(range(1, 77))


def test_the_mean_is_over_real_targets_however_the_step_is_split():
    inputs = np.random.default_rng(0).integers(50, size=(4, 16), dtype=np.int32)
    targets = np.full_like(inputs, UNSCORED)
    targets[0, :3], targets[1] = 7, 9  # The last two rows have no target.
    results = []
    for accumulate in (1, 4):
        network, settings = tiny_setup(accumulate=accumulate, precision="float32")
        stepper = Stepper(
            network,
            NextToken(settings),
            settings,
            plan_memory(network, settings, (4, 16)),
            Cluster(),
        )
        results.append([float(x) for x in stepper.advance(Batch(inputs, targets), 0, 0.01)[:2]])
    assert results[0][0] == pytest.approx(np.log(50), abs=1e-4)
    assert results[0] == pytest.approx(results[1], rel=2e-3)


@pytest.mark.parametrize("change", [{"checkpointing": True, "dropout": 0.2}, {"accumulate": 3}])
def test_saving_memory_does_not_change_the_result(change, text_file, tmp_path):
    same = {"steps": 6, "layers": 2, "precision": "float32", "dropout": change.get("dropout", 0)}
    train_tiny(text_file, tmp_path / "plain", **same)
    train_tiny(text_file, tmp_path / "changed", **same | change)
    assert_same_weights(tmp_path / "plain", tmp_path / "changed", tolerance=1e-3)


def test_a_step_that_does_not_fit_is_split_and_then_recomputed(monkeypatch):
    network, settings = tiny_setup(layers=12, context=256)

    def plan(limit):
        monkeypatch.setattr(machine, "memory_limit", lambda: limit)
        return plan_memory(network, settings, (16, 256))

    roomy = plan(10**12)
    split = plan(roomy.estimated_bytes // 3)
    assert not roomy.notes and "split" in split.notes[0] and not split.recomputed_blocks
    assert split.estimated_bytes < split.limit_bytes
    one_row = plan_memory(network, settings.model_copy(update={"accumulate": 16}), (16, 256))
    tight, tighter = (plan(int(share * one_row.estimated_bytes)) for share in (1, 0.7))
    assert 0 < tight.recomputed_blocks < tighter.recomputed_blocks < 12
    assert tighter.estimated_bytes < tighter.limit_bytes
    assert f"{tight.recomputed_blocks} of the 12 blocks" in tight.notes[0]


def test_recomputing_some_blocks_brings_a_step_within_the_limit(monkeypatch):
    def peak_and_plan(limit):
        network, settings = tiny_setup(layers=12, width=128, context=512, dropout=0)
        monkeypatch.setattr(machine, "memory_limit", lambda: limit)
        plan, ids = plan_memory(network, settings, (1, 512)), np.ones((1, 512), np.int32)
        gc.collect()
        mx.synchronize()
        before = mx.get_active_memory()
        stepper = Stepper(network, NextToken(settings), settings, plan, Cluster())
        mx.reset_peak_memory()
        mx.eval(stepper.build(Batch(ids, ids), 0, 0.01), stepper.state.arrays)
        return mx.get_peak_memory() - before, plan

    whole, roomy = peak_and_plan(10**12)
    # MLX's thread may free a buffer late, which can only raise a peak.
    tries = [peak_and_plan(int(0.8 * roomy.estimated_bytes)) for _ in range(3)]
    part, tight = min(peak for peak, _ in tries), tries[0][1]
    assert 0 < tight.recomputed_blocks < 12
    assert part < 0.85 * whole and part < tight.limit_bytes


@pytest.mark.parametrize(("checkpointing", "bits"), [(False, None), (True, None), (True, 4)])
def test_the_plan_for_lora_is_near_its_peak(checkpointing, bits, tmp_path):
    sizes = {"num_hidden_layers": 12, "hidden_size": 320, "intermediate_size": 1024}
    config = CONFIGS["SmolLM2-135M"] | sizes | {"vocab_size": 2048}
    model = write_random_model(tmp_path, read_architecture(config, "small"), bits)
    work = Work(model, [(list(range(3, 259)), 128)], 1, repeats=0, checkpointing=checkpointing)
    tries = [time_ours(work) for _ in range(3)]
    least = min(one.peak_bytes - one.weight_bytes for one in tries)
    assert tries[0].estimated_bytes - tries[0].weight_bytes == pytest.approx(least, rel=0.25)


def test_passes_on_metal_stay_short_for_the_watchdog(monkeypatch):
    network, settings = tiny_setup(layers=24, width=2048, heads=16, context=256)
    monkeypatch.setattr(machine, "memory_limit", lambda: 10**12)
    monkeypatch.setattr(machine, "backend", lambda: "metal")
    plan = plan_memory(network, settings, (64, 256))
    assert 6 * plan.parameters * plan.micro_batch_tokens < 1e13 and plan.notes


def test_two_lanes_give_what_one_does(text_file, tmp_path, monkeypatch):
    options = {"steps": 5, "batch_size": 33, "dropout": 0, "precision": "float32"}
    two = train_tiny(text_file, tmp_path / "two", **options)
    monkeypatch.setattr("mlxgpt.training.micro_batches.suits_lanes", lambda *_: False)
    one = train_tiny(text_file, tmp_path / "one", **options)
    assert two.val_loss == pytest.approx(one.val_loss, abs=1e-3)
    assert_same_weights(one.run, two.run, tolerance=1e-3)
