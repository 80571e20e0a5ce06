"""Correcting a run, training it again, and comparing the two."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from support.finetune import FACTS, TINY, write_pairs
from support.runs import run_with

import mlxgpt
from mlxgpt.bench.models import write_random_model
from mlxgpt.data.example import Conversation
from mlxgpt.data.tokens.tuning import ExampleEncoder
from mlxgpt.jobs.corrected import with_corrections
from mlxgpt.jobs.finetune_defaults import validation_split
from mlxgpt.runs.corrections import Correction, corrections_of, new_corrections, withdraw
from mlxgpt.runs.folder import Run
from mlxgpt.runs.orders import corrected_order, path_after, repeat_order, shown_settings
from mlxgpt.runs.status import summarize
from mlxgpt.scores.questions import Question, stable_sample
from mlxgpt.scores.results import results_of
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.tokenizer import load_tokenizer

LEARNS = {"method": "full", "steps": 60, "learning_rate": 0.004, "final_answers": 3}
ONE, TWO, NEW = "1" * 12, "2" * 12, "4" * 12


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("first")):
        write_random_model(Path("base"), TINY)
        mlxgpt.finetune("base", write_pairs(Path("facts.csv"), FACTS), out="runs/pets", **LEARNS)
    return folder


@pytest.fixture
def pets(first, workdir):
    """A copy whose base and data are the copies beside it."""
    shutil.copytree(first, workdir, dirs_exist_ok=True)
    record = Path("runs/pets/run.json")
    record.write_text(record.read_text().replace(str(first), str(workdir)))
    return Run("runs/pets")


def asked(question):
    return [{"role": "user", "content": question}]


def test_a_correction_overrules_the_data_in_a_new_run_and_changes_nothing_else(pets):
    data, record = Path("facts.csv").read_bytes(), pets.record_path.read_bytes()
    mlxgpt.correct(pets.path, ONE, "woof", rejected="mew")
    mlxgpt.correct(pets.path, NEW, "moo")
    second = mlxgpt.again(pets.path).run
    assert (Path("facts.csv").read_bytes(), pets.record_path.read_bytes()) == (data, record)
    answers = mlxgpt.load(second).generate_batch([ONE, TWO, NEW], temperature=0, max_tokens=8)
    assert (second.name, answers) == ("pets-2", ["woof", "baa", "moo"])
    assert summarize(Run(second)).headline == "base, tuned on facts.csv and 2 corrections"
    assert summarize(Run(second)).description.endswith(
        ": 2 examples and 2 corrections, none held out"
    )

    results = mlxgpt.compare(pets.path, second)
    assert results.settings["corrections"] == ("none", "2")
    assert "Corrections that it now answers word for word: 2 of 2." in results.notes
    assert results.report.rows and ONE not in [row.question for row in results.report.rows]
    changed = next(one.row for one in results.judged() if one.row.question == ONE)
    assert (changed.before.text, changed.after.text) == ("mew", "woof")

    assert len(corrections_of(Run(second))) == 2 and not new_corrections(Run(second))
    shutil.rmtree(pets.path)
    mlxgpt.correct(second, TWO, "later")
    assert mlxgpt.resume(second, steps=61).steps == 61
    assert [row.expected for row in results_of(Run(second)).report.corrected] == ["woof", "moo"]


def test_a_run_from_scratch_is_tuned_on_its_corrections_alone(workdir, cli):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog.\n" * 60)
    small = {"layers": 1, "width": 32, "heads": 2, "context": 32, "steps": 2}
    run = Run(mlxgpt.train("text.txt", preset="tiny", **small).run)
    assert shown_settings(run.record)["vocab size"] == str(run.record.architecture["vocab_size"])
    wider = Run(mlxgpt.again(run.path, width=48).run)
    assert mlxgpt.compare(run.path, wider.path).settings["width"] == ("32", "48")
    mlxgpt.correct(run.path, "fox?", "dog", rejected="cat")
    for objective in ("sft", "dpo"):
        order = corrected_order(run).changed(steps=2, objective=objective, final_answers=0)
        result = cli(*order.arguments(Path(objective)))
        assert result.status == 0 and "word for word" in result.stdout
        assert mlxgpt.resume(objective, steps=3).steps == 3
    assert summarize(Run("sft")).headline == "text, tuned on 1 correction"
    assert summarize(Run("sft")).description.endswith(": 1 correction, none held out")


def test_again_asks_for_what_was_asked_and_reads_the_data_as_it_is_now(pets):
    assert repeat_order(pets).options == LEARNS
    write_pairs(Path("facts.csv"), FACTS | {NEW: "moo"})
    second = Run(mlxgpt.again(pets.path, epochs=1, learning_rate=None, final_answers=0).run)
    assert second.record.asked == {"method": "full", "final_answers": 0, "epochs": 1}
    assert "4 examples" in summarize(second).description
    results = mlxgpt.compare(pets.path, second.path)
    assert results.settings["data"] == ("facts.csv", "facts.csv, with other content")
    assert "none of the same questions" in results.notes[0]
    assert path_after(second).name == "pets-3"


@pytest.mark.parametrize("name", ["scratch", "tuned"])
def test_a_run_of_the_first_format_can_be_done_again(workdir, name):
    shutil.copytree(Path(__file__).parents[1] / "store/stored/format-1", "old")
    old, new = Run(f"old/{name}"), Run(mlxgpt.again(f"old/{name}", steps=1).run)
    for setting in ("learning_rate", "batch_size", "seed"):
        assert new.record.settings[setting] == old.record.settings[setting]


def test_corrections_are_never_held_out_and_leave_the_draw_as_it_was(pets):
    encoder = ExampleEncoder(load_tokenizer(pets.tokenizer_dir), 256)
    data = [
        Conversation([*asked(f"q{n}"), {"role": "assistant", "content": "old"}]) for n in range(40)
    ]

    def split(*questions):
        corrections = [Correction(asked(question), "new") for question in questions]
        examples = with_corrections(data, corrections, FinetuneSettings(objective="sft"))
        parts = encoder.split(examples, [], 0.25, seed=0)[:2]
        return [[tuple(m["content"] for m in e.conversation.messages) for e in p] for p in parts]

    train, held = split()
    trained, unseen = train[0][0], held[0][0]
    new = [(question, "new") for question in (trained, unseen, "other")]
    assert split(trained, unseen, "other") == [train[1:] + 3 * new, held[1:]]


def test_only_the_corrected_turn_is_learned_and_large_data_repeats_it():
    prompt = [*asked("a"), {"role": "assistant", "content": "doubtful"}, *asked("b")]
    data = [Conversation([*asked("q"), {"role": "assistant", "content": "x" * 1000}])] * 250
    added = with_corrections(data, [Correction(prompt, "c")], FinetuneSettings(objective="sft"))
    assert len(added) == 255
    assert validation_split(added[-104:]) == 0 < validation_split(added[-105:])
    assert [turn.get("weight", 1) for turn in added[-1].messages[1::2]] == [0, 1]
    with pytest.raises(mlxgpt.InputError, match="finetune RUN --corrections RUN"):
        with_corrections(data, [Correction(prompt, "c")], FinetuneSettings(objective="dpo"))


def test_a_sample_of_questions_hardly_changes_with_the_data():
    questions = [Question(asked(f"q{n}")) for n in range(200)]
    chosen = stable_sample(questions, 20, seed=0)
    assert stable_sample([q for q in questions[::-1] if q != chosen[3]], 19, 0) == [
        *chosen[:3],
        *chosen[4:],
    ]
    assert stable_sample(questions, 20, seed=1) != chosen


def test_the_file_holds_one_correction_for_each_prompt_and_is_checked(workdir):
    run = run_with(Path("run"))
    for answer in ("one", "two"):
        mlxgpt.correct("run", "图?", answer)
    mlxgpt.correct("run", "other", "three")
    withdraw(run, asked("other"))
    assert corrections_of(run) == [Correction(asked("图?"), "two")]
    for prompt, answer in (("q", " "), ([], "a"), ([{"role": "assistant", "content": "q"}], "a")):
        with pytest.raises(mlxgpt.InputError, match="needs a"):
            mlxgpt.correct("run", prompt, answer)
    damaged = {"format": 1, "corrections": [{"prompt": 3, "answer": "a"}]}
    for stored, message in (({"format": 2}, "newer mlxgpt"), (damaged, "correction 1 needs")):
        run.corrections_path.write_text(json.dumps(stored))
        with pytest.raises(mlxgpt.InputError, match=message):
            mlxgpt.correct("run", "q", "a")
        assert json.loads(run.corrections_path.read_text()) == stored


def test_renaming_keeps_tuned_runs_working_and_refuses_what_would_lose_one(pets, cli):
    child = mlxgpt.finetune(pets.path, "facts.csv", out="runs/child", steps=1, final_answers=0).run
    for name in ("child", "", "../up", ".hidden", "a\nb"):
        with pytest.raises(mlxgpt.InputError, match="name"):
            mlxgpt.rename_run(pets.path, name)
    with Run(child).lock(), pytest.raises(mlxgpt.InputError, match="child is training"):
        mlxgpt.rename_run(pets.path, "zoo")
    assert mlxgpt.rename_run(pets.path, "my zoo") == Path("runs/my zoo").resolve()
    assert mlxgpt.load(child).generate(TWO, temperature=0, max_tokens=8) == "baa"
    assert [run["name"] for run in cli("runs", "--match=ZOO base", "--json").json] == ["my zoo"]
