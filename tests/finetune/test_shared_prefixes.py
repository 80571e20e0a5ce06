from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.finetune import TINY, write_pairs
from support.infer import SHAPES, TOLERANCE, random_ids, tiny_network

import mlxgpt
from mlxgpt.bench.models import write_random_model
from mlxgpt.data.tokens.batch import Batch
from mlxgpt.data.tokens.packing import MOST_SHAPES, Encoded
from mlxgpt.data.tokens.sharing import SharedBatches, Steps, fill_forests, forest_size
from mlxgpt.infer import scoring
from mlxgpt.infer.scoring import feed_of
from mlxgpt.jobs import layout
from mlxgpt.metal.ops.lineage import MOST_OPEN_FORKS, Lineage
from mlxgpt.model.network import TrainingMode, flattened
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.training.next_token import NextToken


def example(*parts, prompt=0):
    ids = np.concatenate(parts).astype(np.int32)
    return Encoded(ids[:-1], np.where(np.arange(1, len(ids)) < prompt, -1, ids[1:]))


def batches_of(examples, per_step, held_out=(), **options):
    steps = (Steps([[e] for e in some], per_step, seed=0) for some in (examples, held_out))
    usual = {"row_tokens": 4096, "least_rows": 1, "multiple": 32, "seed": 0}
    return SharedBatches(*steps, **usual | options)


def lessons_in(batch):
    """Each scored target, with the tokens that its position sees."""
    for row, index in np.argwhere(batch.targets >= 0):
        place = batch.places[row, index]
        seen = np.arange(place + 1)
        if batch.ends is not None:
            seen = seen[batch.ends[row, seen] > place]
            assert batch.depths[row, seen].tolist() == list(range(len(seen)))
        yield tuple(batch.inputs[row, seen]), batch.targets[row, index]


def lessons_of(examples):
    scored = ((e, place) for e in examples for place in np.flatnonzero(e.targets >= 0))
    return Counter((tuple(e.inputs[: place + 1]), e.targets[place]) for e, place in scored)


@given(
    texts=st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=2, max_size=30),
    per_step=st.integers(1, 9),
    row_tokens=st.integers(1, 60),
    least_rows=st.integers(1, 3),
    epoch=st.integers(0, 50),
)
def test_an_epoch_teaches_each_target_once_after_its_own_tokens(
    texts, per_step, row_tokens, least_rows, epoch
):
    examples = [example(text, prompt=len(text) // 2) for text in texts]
    batches = batches_of(
        examples[1:], per_step, examples[:1], row_tokens=row_tokens, least_rows=least_rows
    )
    steps = batches.steps_per_epoch
    assert steps == -(-len(examples[1:]) // per_step)
    seen = [batches.train(epoch * steps + step) for step in range(steps)]
    assert Counter(one for batch in seen for one in lessons_in(batch)) == lessons_of(examples[1:])
    assert Counter(lessons_in(next(batches.validation()))) == lessons_of(examples[:1])
    assert sum(batch.tokens for batch in seen) == sum(map(len, examples[1:]))
    assert max(batch.inputs.size for batch in seen) == np.prod(batches.largest_shape)


def test_a_system_prompt_is_computed_once_a_step_in_few_shapes():
    system, lengths = random_ids(300), np.random.default_rng(0).lognormal(3.3, 0.5, 800)
    examples = [example(system, random_ids(int(n) + 2, seed)) for seed, n in enumerate(lengths)]
    batches = batches_of(examples, 16)
    epoch = [batches.train(step) for step in range(batches.steps_per_epoch)]
    ideal = 50 * 300 + sum(len(e) - 300 for e in examples)
    assert sum(batch.inputs.size for batch in epoch) < 1.1 * ideal
    assert len({batch.inputs.shape for batch in epoch}) <= MOST_SHAPES


def test_questions_on_a_passage_meet_in_a_step_and_those_that_begin_alike_do_not():
    passages = [random_ids(100, seed) for seed in range(6)]
    asked = [example(passage, [n, 7, 7]) for n in range(4) for passage in passages]
    steps = Steps([[e] for e in asked], 4, seed=0)
    assert all(forest_size(steps.rows(span, 1, 4096)[0]) == 108 for span in steps.spans)
    system = random_ids(100)
    alike = [example(system, [n % 2] * 5, [n, 7]) for n in range(64)]
    steps = Steps([[e] for e in alike], 16, seed=0)
    assert all(len({e.inputs[100] for e in steps.rows(s, 1, 4096)[0]}) == 2 for s in steps.spans)


def test_rows_of_unlike_batches_join():
    first, second = [example([1, 2, 3]), example([1, 2, 4, 5])], [example([6, 7]), example([6, 8])]
    joined = Batch.join([fill_forests([row], (1, 8)) for row in (first, second)], 3)
    assert Counter(lessons_in(joined)) == lessons_of(first + second)
    assert (joined.inputs.shape, joined.tokens) == ((3, 8), 7)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_shared_prefixes_give_the_loss_and_gradients_of_lone_examples(shape, checkpointing):
    system, passage, question = random_ids(11), random_ids(9, 1), random_ids(3, 2)
    examples = [
        example(system, passage, question, [30, 31, 32], prompt=23),
        example(system, passage, question, [40, 41], prompt=23),  # One position, two targets.
        example(system, passage, random_ids(8, 3), prompt=24),
        example(system, random_ids(1, 4), random_ids(7, 5), prompt=14),
        example(system[:6]),  # It ends within another, and all of it is scored.
        example(random_ids(10, 6), prompt=4),
    ]
    network = tiny_network(shape)

    def alone():
        losses = (
            nn.losses.cross_entropy(
                network.head(network(mx.array(e.inputs[None])))[0], mx.array(e.targets.clip(0))
            )
            * mx.array(e.targets >= 0)
            for e in examples
        )
        return sum(loss.sum() for loss in losses)

    wanted_loss, wanted = nn.value_and_grad(network, alone)()
    feed = feed_of(fill_forests([examples], (1, 64)))
    network.train().training_mode = TrainingMode(
        recomputed_blocks=checkpointing * len(network.blocks)
    )
    objective = NextToken(FinetuneSettings())
    (loss, _), found = nn.value_and_grad(network, objective.loss)(network, feed, mx.array(1.0))
    assert float(loss) == pytest.approx(float(wanted_loss), rel=TOLERANCE)
    for name, gradient in flattened(wanted).items():
        error = mx.abs(flattened(found)[name] - gradient).max()
        assert error <= 20 * TOLERANCE * mx.abs(gradient).max() + TOLERANCE, name


def test_finetune_and_eval_share_by_themselves(workdir, monkeypatch):
    write_random_model(workdir / "base", TINY)
    rule = "answer as the keeper of a small shop would do " * 3
    data = write_pairs(workdir / "data.csv", {f"{rule} item {n}": f"{n * 7}" for n in range(20)})
    options = {"steps": 2, "batch_size": 16, "validation_split": 0.2, "precision": "float32"}

    def run(out):
        result = mlxgpt.finetune("base", data, out=out, **options)
        return result, mlxgpt.load(out).evaluate(data, limit=0).loss

    shared, shared_loss = run("shared")
    monkeypatch.setattr(layout, "LEAST_SAVING", 1)
    monkeypatch.setattr(scoring, "LEAST_SAVING", 1)
    plain, plain_loss = run("plain")
    assert plain.computed_tokens >= plain.tokens == shared.tokens > 3 * shared.computed_tokens
    assert (shared.val_loss, shared_loss) == pytest.approx((plain.val_loss, plain_loss), rel=1e-3)


def test_a_note_tells_how_to_share_a_passage_that_follows_its_questions(workdir, notices):
    write_random_model(workdir / "base", TINY)
    passages = [f"shop {n} " + "sells tea and bread by the old bridge " * 3 for n in range(4)]
    rows = [f"{passage},{n} is it open?,yes {n}" for passage in passages for n in range(4)]
    (workdir / "data.csv").write_text("\n".join(["context,question,answer", *rows]))

    def run(out, **options):
        notices.clear()
        result = mlxgpt.finetune("base", "data.csv", out=out, steps=2, batch_size=8, **options)
        is_told = any("--prompt-column context,question" in note for note in notices)
        return is_told, result.computed_tokens < result.tokens / 2

    assert run("last") == (True, False)
    assert run("first", prompt_column="context,question") == (False, True)


@pytest.mark.parametrize("seed", range(4))
def test_forks_never_nest_deeper_than_recurrent_layers_can_hold(seed):
    random = np.random.default_rng(seed)
    examples = [example(random.integers(0, 2, random.integers(2, 12))) for _ in range(600)]
    batch = fill_forests([examples], (1, forest_size(examples)))
    assert Counter(lessons_in(batch)) == lessons_of(examples)
    assert Lineage.of(batch.inputs.shape, None, feed_of(batch).tree).levels.max() == MOST_OPEN_FORKS
