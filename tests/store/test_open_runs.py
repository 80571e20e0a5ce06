"""Runs as models: which checkpoint, which tokenizer, which base."""

import shutil

import pytest
from support.store import (
    assert_close,
    edit_json,
    edit_tensors,
    our_logits,
    save_model,
    scratch_run,
    tuned_run,
)

from mlxgpt.errors import InputError
from mlxgpt.model.lora import Adapters
from mlxgpt.store.checkpoints import choose_checkpoint, write_checkpoint
from mlxgpt.store.open import describe_model, open_model, open_tokenizer
from mlxgpt.tokenizer import train_tokenizer


def logits_of(model, **options):
    return our_logits(open_model(model, dtype="float32", **options))


def test_the_best_checkpoint_is_the_default(workdir):
    scratch_run("run")
    choices = (None, "best", "latest", 20, "10")
    assert [open_model("run", checkpoint=c).origin.step for c in choices] == [10, 10, 20, 20, 10]
    assert abs(logits_of("run") - logits_of("run", checkpoint=20)).max() > 1
    with pytest.raises(InputError, match="10, 20"):
        open_model("run", checkpoint=15)


def test_another_tokenizer_in_a_run_is_refused(workdir):
    run = scratch_run("run", "bpe")
    train_tokenizer("bpe", ["other words, in another order " * 9], 300).save(run.tokenizer_dir)
    with pytest.raises(InputError, match="not the tokenizer"):
        open_model("run")


@pytest.mark.parametrize(
    ("changes", "cause"), [({"layers": 3}, "does not fit"), ({"layers": 0}, "damaged")]
)
def test_a_record_that_disagrees_with_the_weights_is_refused(changes, cause, workdir):
    run = scratch_run("run")
    edit_json(run.record_path, architecture=run.record.architecture | changes)
    with pytest.raises(InputError, match=cause):
        open_model("run")


@pytest.mark.parametrize(
    "options", [{}, {"bits": 4}, {"method": "full"}, {"method": "last", "blocks": 1}]
)
def test_a_tuned_run_is_its_base_and_its_checkpoint(options, workdir):
    save_model("qwen3", workdir / "base")
    expected = tuned_run("run", "base", **options)
    assert_close(logits_of("run"), expected)
    assert describe_model("run") == describe_model("base")
    assert open_tokenizer("run").fingerprint == open_tokenizer("base").fingerprint


def test_a_lora_run_comes_off_its_base_and_goes_onto_it(workdir):
    save_model("llama", workdir / "base")
    expected = tuned_run("run", "base")
    bundle = open_model("run", dtype="float32")
    Adapters(bundle.network).detach()
    assert_close(our_logits(bundle), logits_of("base"))
    assert_close(logits_of("base", adapter="run"), expected)


def test_a_run_tuned_on_a_tuned_run(workdir):
    scratch_run("first")
    tuned_run("second", "first")
    expected = tuned_run("third", "second")
    assert_close(logits_of("third"), expected)


@pytest.mark.parametrize("change", ["weights", "config"])
def test_a_changed_base_is_refused(change, workdir):
    save_model("llama", workdir / "base")
    tuned_run("run", "base")
    if change == "config":
        edit_json(workdir / "base/config.json", rms_norm_eps=0.5)
    else:
        edit_tensors(
            workdir / "base", lambda t: t | {"model.norm.weight": t["model.norm.weight"] + 1e-3}
        )
    with pytest.raises(InputError, match="has changed"):
        open_model("run")


def test_a_run_and_its_base_can_move_together_but_not_apart(workdir):
    scratch_run("old/base")
    expected = tuned_run("old/run", "old/base")
    shutil.move("old", "new")
    assert_close(logits_of("new/run"), expected)
    shutil.rmtree("new/base")
    with pytest.raises(InputError, match="no longer there"):
        open_model("new/run")


def test_training_a_base_further_leaves_what_was_tuned_on_it_alone(workdir):
    base = scratch_run("base")
    expected = tuned_run("run", "base")
    weights = choose_checkpoint(base, "latest").tensors()
    for step in (30, 40, 50):
        write_checkpoint(base, step, step, {}, weights, {})
    assert_close(logits_of("run"), expected)


def test_a_run_that_names_itself_as_its_base_is_refused(workdir):
    scratch_run("base")
    tuned_run("a", "base")
    tuned_run("b", "a")
    edit_json(workdir / "a/run.json", base={"source": str(workdir / "b")})
    for opener in (open_model, describe_model):
        with pytest.raises(InputError, match="its own base"):
            opener("a")
