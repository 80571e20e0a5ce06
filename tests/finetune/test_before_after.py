"""The scores that a fine-tune ends with, and their say in its checkpoint."""

import json
from pathlib import Path

import pytest
from support.finetune import FACTS, TINY, write_pairs

import mlxgpt
from mlxgpt.bench.models import write_random_model
from mlxgpt.errors import InputError
from mlxgpt.infer.examinee import Examinee
from mlxgpt.jobs.before_after import BeforeAfter
from mlxgpt.jobs.finetune import reopen
from mlxgpt.jobs.score_budget import Budget, Size
from mlxgpt.runs import events
from mlxgpt.runs.control import request
from mlxgpt.runs.folder import Run
from mlxgpt.scores.report import Report

LEARNING = {"targets": "*", "learning_rate": 4e-3}


def labelled(marks):
    return {f"{digit * 10}{n}": label for n in marks for digit, label in ("1x", "2y", "3z")}


@pytest.fixture
def base(workdir):
    write_pairs(workdir / "facts.csv", FACTS)
    (workdir / "set").mkdir()
    write_pairs(workdir / "set" / "train.csv", labelled("abcdefgh"))
    write_pairs(workdir / "set" / "valid.csv", labelled("ijkl"))
    return write_random_model(workdir / "base", TINY)


def stored(run):
    return Report.read(Run(run).scores_path)


def words(text):
    return " ".join(text.split())


def test_with_nothing_held_out_it_says_that_the_scores_are_of_recall(base, cli):
    flags = "--steps", 70, "--targets", "*", "--learning-rate", 4e-3
    shown = words(cli("finetune", base, "facts.csv", *flags).stdout)
    assert "Exact match 0.0% (0–56) 100.0% (44–100) +100.0 too few to tell" in shown
    assert "all 3 questions that it was trained on" in shown and "General questions" in shown
    table = shown[: shown.index("Saved in")]
    assert table.strip() in words(cli("runs", "runs/facts").stdout)
    assert "Exact match" not in cli("runs").stdout

    [listed] = cli("runs", "--json").json
    assert (listed["scores"]["exact_match"], listed["scores_before"]["exact_match"]) == (1, 0)
    assert listed["scored_on"] == "training" and listed["drift"]["divergence"] > 0.1
    again = cli("resume", "runs/facts", "--json").json
    for field in ("scores", "scores_before", "scored_on", "drift"):
        assert again[field] == listed[field]


@pytest.mark.parametrize("options", [LEARNING, {"method": "full", "learning_rate": 4e-3}])
def test_the_scores_are_those_that_eval_gives_the_saved_run(base, options):
    result = mlxgpt.finetune(base, "set", steps=40, final_answers=12, **options)
    found = mlxgpt.load(result.run).evaluate("set", against="base")
    assert (result.scores, result.scores_before) == (found.scores, found.against.scores)
    assert result.scores["accuracy"] > result.scores_before["accuracy"]
    report = stored(result.run)
    assert (result.scored_on, report.loss_after) == ("held_out", result.val_loss)
    assert {row.question for row in report.rows} == set(labelled("ijkl"))


def test_a_run_that_changes_nothing_has_not_drifted(base):
    result = mlxgpt.finetune(base, "facts.csv", steps=1, learning_rate=1e-12, precision="float32")
    assert result.drift["divergence"] < 1e-4 and result.drift["questions"] == 8
    assert all(row.before == row.after for row in stored(result.run).drift.rows)


@pytest.mark.parametrize(("data", "words"), [("facts.csv", "A lost answer"), ("set", "no harm")])
def test_lost_general_answers_are_counted_and_shown_unless_it_is_a_classifier(
    base, cli, data, words
):
    report = stored(run := mlxgpt.finetune(base, data, steps=1, eval_answers=0).run)
    for row in report.drift.rows[:3]:
        row.before.scores["right"] = 1.0
    report.drift.rows[0].after.scores["right"] = 1.0
    report.write(Run(run).scores_path)
    shown = " ".join(cli("runs", run).stdout.split())
    assert words in shown and "the base gets 3 right, and 1 of those is kept" in shown


def test_plain_text_gets_a_continuation_and_drift(base, cli):
    Path("text.txt").write_text("one two three four five. " * 80)
    shown = cli("finetune", base, "text.txt", "--steps", 2, "--max-length", 64).stdout
    assert all(part in shown for part in ("Held-out loss", "General questions", "An example"))
    assert stored("runs/text").figures()["scores"] == {}


def test_the_users_prompt_is_answered_and_the_questions_can_be_left_out(base, cli):
    flags = "--steps", 1, "--prompt", "Who?", "--final-answers", 0
    shown = cli("finetune", base, "facts.csv", *flags).stdout
    assert "Prompt Who?" in words(shown) and "General questions" not in shown
    assert stored("runs/facts").figures()["drift"] is None


@pytest.fixture
def asked(monkeypatch):
    """How many questions were put at each sitting."""
    counts, reply = [], Examinee.reply
    monkeypatch.setattr(Examinee, "reply", lambda s, a: counts.append(len(a)) or reply(s, a))
    return counts


def test_with_no_final_answers_nothing_is_asked(base, cli, asked):
    result = cli("finetune", base, "facts.csv", "--steps", 1, "--final-answers", 0)
    assert result.status == 0 and "An example" not in result.stdout and not any(asked)


@pytest.mark.parametrize("content", [None, "{", '{"format": 1, "rows": 3}'])
def test_a_resumed_run_asks_its_base_again_only_if_it_must(base, cli, asked, content):
    options = {"method": "full", "schedule": "constant", "warmup_steps": 1}
    whole = mlxgpt.finetune(base, "facts.csv", out="whole", steps=4, **options).run
    mlxgpt.finetune(base, "facts.csv", out="half", steps=2, **options)
    if content:
        Path("half/scores.json").write_text(content)
        listed = cli("runs", "half")
        assert listed.status == 0 and "scores the run again" in listed.stderr
    asked.clear()
    mlxgpt.resume("half", steps=4)
    assert len(asked) == (2 if content else 1)
    assert [row.before for row in stored("half").rows] == [row.before for row in stored(whole).rows]
    assert stored("half").step == 4


def test_scores_in_a_newer_format_are_not_replaced(base):
    path = Run(mlxgpt.finetune(base, "facts.csv", steps=1, final_answers=0).run).scores_path
    path.write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer mlxgpt"):
        mlxgpt.resume(path.parent)
    assert path.read_text() == '{"format": 2}'


@pytest.mark.parametrize("sitting", ["begin", "check", "conclude"])
def test_a_stop_cuts_the_answers_short_and_a_resume_gives_them(base, cli, monkeypatch, sitting):
    work = getattr(BeforeAfter, sitting)

    def stopped(*arguments):
        request(Run("run"), "stop")
        return work(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("mlxgpt.training.control._SECONDS_TO_FINISH", 0)
        patch.setattr("mlxgpt.training.control.POLL_SECONDS", 0)
        patch.setattr(BeforeAfter, sitting, stopped)
        result = mlxgpt.finetune(base, "set", out="run", steps=2, eval_answers=4)
    assert (result.reason, result.scores, result.drift) == ("stopped", {}, None)
    assert "Accuracy" not in cli("runs", "run").stdout
    assert "accuracy" in mlxgpt.resume("run").scores


def scripted(monkeypatch, rights):
    """At each evaluation in turn, that many of 12 answers are right."""
    checks = iter([1.0] * right + [0.0] * (12 - right) for right in rights)
    monkeypatch.setattr(BeforeAfter, "check", lambda *_: next(checks))


@pytest.mark.parametrize(
    ("rights", "best"),
    [([2, 6, 9, 12], 4), ([2, 12, 11, 10], 4), ([12, 9, 6, 3], 2), ([12, 0, 11, 0], 3)],
)
def test_a_classifier_loads_its_last_checkpoint_that_is_not_clearly_worse(
    base, monkeypatch, rights, best
):
    scripted(monkeypatch, rights)
    mlxgpt.finetune(base, "set", out="run", steps=2, eval_every=1, eval_answers=12)
    assert mlxgpt.resume("run", steps=4).best_step == best == mlxgpt.load("run").bundle.origin.step
    assert stored("run").chose_checkpoint


def test_short_answers_go_by_the_highest_score_and_then_by_loss(base, monkeypatch):
    write_pairs(Path("set/train.csv"), FACTS)
    write_pairs(Path("set/valid.csv"), {f"{prompt}a": word for prompt, word in FACTS.items()})
    scripted(monkeypatch, [3, 5, 5, 4])
    options = {"steps": 4, "eval_every": 1, "eval_answers": 3, "targets": "*"}
    assert mlxgpt.finetune(base, "set", **options).best_step == 3


def test_validations_report_the_score_of_the_weights_at_that_step(base):
    seen = []
    options = {"steps": 40, "eval_every": 20, "eval_answers": 12, "final_answers": 12}
    result = mlxgpt.finetune(base, "set", on_event=seen.append, **options, **LEARNING)
    checks = {e.step: e.metrics for e in seen if isinstance(e, events.Validation) and e.step}
    assert checks[result.best_step] == {"answer_accuracy": result.scores["accuracy"]}


@pytest.mark.parametrize(
    ("options", "chooses"),
    [
        ({"epochs": 400}, True),
        ({"epochs": 2}, False),  # It cannot afford to.
        ({"epochs": 400, "patience": 3}, False),
        ({"epochs": 400, "eval_answers": 0}, False),
    ],
)
def test_the_score_chooses_by_default_where_the_run_can_afford_it(base, options, chooses):
    def stop(event):
        request(Run("run"), "stop")

    data = write_pairs(Path("many.csv"), labelled(map(str, range(60))))
    mlxgpt.finetune(base, data, out="run", on_event=stop, final_answers=0, **options)
    settings = Run("run").record.settings
    assert settings["eval_answers"] == 9 * chooses
    assert settings["default_checkpoint"] == (
        "best" if chooses or "patience" in options else "latest"
    )
    assert bool(reopen(Run("run")).examiner.chooses_by) == chooses


def test_a_run_from_before_scores_goes_on_by_loss(base):
    mlxgpt.finetune(base, "set", out="run", steps=1)
    record = json.loads(Path("run/run.json").read_text())
    del record["settings"]["eval_answers"]
    record["settings"]["steps"] = 100_000
    Path("run/run.json").write_text(json.dumps(record))
    assert reopen(Run("run")).examiner.chooses_by is None


def test_a_score_cannot_choose_with_nothing_held_out_or_beside_a_rule_on_loss(base):
    with pytest.raises(InputError, match="go by loss"):
        mlxgpt.finetune(base, "set", eval_answers=5, patience=2)
    with pytest.raises(InputError, match="--eval-answers needs held-out"):
        mlxgpt.finetune(base, "facts.csv", eval_answers=5)


def budget(work, answer=5):
    own, general = Size(20, answer + 24, answer), Size(15, 24, 24)
    return Budget(work, [own] * 500, [general] * 120, evaluations=10, is_classifier=False)


def test_a_longer_run_is_asked_more_from_the_fewest_to_all():
    counts = [budget(work).for_table(0) for work in (0, 5_000, 20_000, 10**6)]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == ((4, 8), (500, 120))
    assert budget(5_000).to_choose() == 0
    assert 8 <= (chosen := budget(20_000).to_choose()) <= budget(20_000).for_table(chosen)[0]
    assert budget(20_000).for_table(chosen) < counts[2]
    assert budget(100, answer=2000).for_table(0) == (0, 8)  # A trial of a few steps stays quick.


def test_scoring_reads_and_writes_a_small_share_of_what_training_does(base, monkeypatch):
    tokens, reply = [], Examinee.reply

    def counted(model, asks):
        replies = reply(model, asks)
        tokens.extend(len(one.ids) for one in replies)
        return replies

    monkeypatch.setattr(Examinee, "reply", counted)
    data = write_pairs(Path("many.csv"), {f"{n} " * 20: f"{n}." for n in range(90)})
    result = mlxgpt.finetune(base, data, steps=30, batch_size=16)
    assert 4 < len(stored(result.run).rows) < 90
    assert sum(tokens) < 2 * result.computed_tokens / 9  # A trained token goes forward and back.
