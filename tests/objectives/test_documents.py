"""`--for-questions`: from documents to pairs, and a run that learns them."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from support.finetune import TINY
from support.preferences import write_rows
from support.training import assert_same_weights

import mlxgpt
from mlxgpt.bench.models import write_random_model
from mlxgpt.data.example import Text
from mlxgpt.infer.api import Model
from mlxgpt.infer.passes import Pass
from mlxgpt.jobs.finetune import plan_finetune
from mlxgpt.jobs.objectives.documents import course, writer
from mlxgpt.jobs.objectives.documents.passages import passages_in
from mlxgpt.jobs.objectives.documents.writer import Writer
from mlxgpt.runs import events
from mlxgpt.store.open import open_model

NOTES = "# Mill\n\nFlour costs 3 coins. Rye is sold out.\n\n## Staff\n\nThe miller is Oda.\n"
QUESTIONS = {
    "Flour costs 3 coins.": ["What does flour cost?", "How much is flour?", "Is flour 4 coins?"],
    "Rye is sold out.": ["Is there rye?", "is there rye ?", "Rye is nice.", "Who is the miller?"],
    "The miller is Oda.": ["Who is the miller?", "Is the miller from Paris?"],
}
ANSWERS = {
    "What does flour cost?": "It costs 3 coins.",
    "How much is flour?": "Flour costs 5 coins.",
    "Is there rye?": "The passage does not say.",
    "Who is the miller?": "Oda is.",
}
KEPT = ["What does flour cost?", "How much is flour?", "Is there rye?", "Who is the miller?"]
QUICK = {"for_questions": True, "steps": 2, "final_answers": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    shape = TINY.model_copy(update={"layers": 1, "context": 2048})
    return write_random_model(tmp_path_factory.mktemp("documents") / "base", shape)


@pytest.fixture
def asked(monkeypatch, workdir):
    """Puts `QUESTIONS` in the writer's mouth, writes notes.md, and lists what was asked."""
    (workdir / "notes.md").write_text(NOTES)
    real, calls = Model.answers, []

    def answers(model, prompts, **options):
        prompts = list(prompts)
        for number, completion in enumerate(real(model, prompts, **options | {"max_tokens": 1})):
            prompt = model.tokenizer.decode(prompts[number])
            about = re.findall(r"([^:\n]*)\n(?:Turn this|Answer in)", prompt)[-1].strip()
            calls.append((model.name, about))
            replies = QUESTIONS.get(about) or [ANSWERS[about]]
            yield replace(completion, text=replies[number % len(replies)], finish_reason="stop")

    monkeypatch.setattr(Model, "answers", answers)
    return calls


def pairs_in(run):
    return [json.loads(line) for line in (run / "questions.jsonl").read_text().splitlines()]


def test_the_model_learns_the_supported_pairs_and_the_run_keeps_them(base, asked, workdir, cli):
    flags = "--method", "full", "--learning-rate", 5e-3, "--steps", 60, "--out", "run"
    done = cli("finetune", base, "notes.md", "--for-questions", *flags)
    assert done.status == 0 and "questions.jsonl" in done.stderr and "Before" in done.stdout
    pairs = pairs_in(workdir / "run")
    assert sorted(pair["question"] for pair in pairs) == sorted(KEPT)
    assert all(pair["question"] in QUESTIONS[pair["answer"]] for pair in pairs)
    assert mlxgpt.load("run").generate("Is there rye?", temperature=0) == "Rye is sold out."


def test_training_on_the_file_gives_the_same_model(base, asked):
    mlxgpt.finetune(base, "notes.md", out="run", **QUICK)
    mlxgpt.finetune(base, "run/questions.jsonl", out="again", **QUICK | {"for_questions": False})
    assert_same_weights("run", "again")


def test_resuming_writes_nothing_and_refuses_edited_pairs(base, asked, workdir):
    options = QUICK | {"steps": 4, "save_every": 2}
    mlxgpt.finetune(base, "notes.md", out="whole", **options)

    def stop(event):
        if isinstance(event, events.Saved) and event.step == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        mlxgpt.finetune(base, "notes.md", out="parts", on_event=stop, **options)
    asked.clear()
    mlxgpt.resume("parts")
    assert_same_weights("whole", "parts")
    assert mlxgpt.resume("parts", checkpoint=2).steps == 4 and not asked
    (file := workdir / "parts/questions.jsonl").write_text(file.read_text().replace("3", "4"))
    with pytest.raises(mlxgpt.InputError, match="has been edited"):
        mlxgpt.resume("parts", steps=5)


def test_interrupted_writing_goes_on_where_it_stopped(base, asked, workdir, cli, monkeypatch):
    real = Writer.pairs_for

    def first_only(self, passage):
        if passage.heading:
            raise KeyboardInterrupt
        return real(self, passage)

    command = "finetune", base, "notes.md", "--for-questions", "--steps", 1, "--out", "run"
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "pairs_for", first_only)
        assert cli(*command).status == 130 and not (workdir / "run").exists()
    asked.clear()
    assert "1 were done before" in cli(*command).stderr
    assert {fact for _, fact in asked} == {"The miller is Oda."}
    assert len(pairs_in(workdir / "run")) == len(KEPT)


def test_a_teacher_that_is_given_documents_writes_the_questions(base, asked, workdir):
    write_random_model(workdir / "big", TINY.model_copy(update={"context": 2048}))
    mlxgpt.finetune(base, "notes.md", teacher="big", out="run", steps=1, final_answers=0)
    assert {name.rpartition("/")[2] for name, _ in asked} == {"big"}
    (workdir / "big").rename(workdir / "gone")
    assert mlxgpt.resume("run", steps=2).steps == 2


@pytest.mark.parametrize("options", [{}, {"epochs": 2}, {"steps": 70}, {"minutes": 1}])
def test_a_plan_from_a_sample_is_close_to_one_from_every_statement(
    base, workdir, monkeypatch, options
):
    sentences = (f"Sack {n} is {'very ' * (n % 5)}full." for n in range(60))
    (workdir / "sacks.md").write_text(" ".join(sentences))
    write_rows(
        workdir / "own.jsonl", [{"prompt": f"{n}?", "completion": "Oda."} for n in range(99)]
    )
    data, options = ["sacks.md", "own.jsonl"], options | {"for_questions": True, "batch_size": 4}
    whole = plan_finetune(base, data, **options)
    monkeypatch.setattr(course, "_MOST_PLANNED", 20)
    sampled = plan_finetune(base, data, **options)
    assert sampled.steps == (whole.steps and pytest.approx(whole.steps, rel=0.02))
    assert sampled.memory.estimated_bytes == pytest.approx(whole.memory.estimated_bytes, rel=0.05)
    assert sampled.description.endswith("about 699 examples")


def test_a_plan_or_a_bad_option_writes_nothing(base, asked):
    assert plan_finetune(base, "notes.md", for_questions=True).steps
    with pytest.raises(mlxgpt.InputError, match="need held-out data"):
        mlxgpt.finetune(base, "notes.md", patience=3, **QUICK)
    with pytest.raises(mlxgpt.InputError, match="does not apply to --objective dpo"):
        mlxgpt.finetune(base, "notes.md", objective="dpo", **QUICK)
    assert not asked


def test_a_large_writer_gives_its_own_answers_if_they_are_supported(
    base, asked, workdir, monkeypatch, notices
):
    monkeypatch.setattr(writer, "_SMALLEST_TO_ANSWER", 0)
    mlxgpt.finetune(base, "notes.md", out="run", **QUICK)
    assert pairs_in(workdir / "run") == [
        {"question": "What does flour cost?", "answer": "It costs 3 coins.", "source": "notes.md"},
        {"question": "Mill: Rye is …?", "answer": "Rye is sold out.", "source": "notes.md"},
        {"question": "Who is the miller?", "answer": "Oda is.", "source": "notes.md"},
    ]
    assert any("no usable question for 1 of 3" in one for one in notices)


def test_a_passage_is_read_once_for_all_its_questions(base, monkeypatch):
    facts = [f"Bin {n} holds " + "very " * 20 + "fine flour." for n in range(5)]
    (passage,) = passages_in([Text(" ".join(facts))])
    real, counts, bundle = Pass.advance, [], open_model(base)
    monkeypatch.setattr(Pass, "advance", lambda *given: counts.append(real(*given)) or counts[-1])
    monkeypatch.setattr(writer, "_QUESTION_TOKENS", 1)
    Writer(bundle, 0).pairs_for(passage)
    whole = len(bundle.tokenizer.encode_chat(writer._asking_for_a_question(passage, facts[0], "")))
    asked = len(facts) * writer._ROUNDS  # A statement is shared by the tries of one round.
    assert whole - 1 <= sum(counts) < whole + asked * (len(facts[0]) + 50) < 6 * whole


def test_the_users_own_questions_are_learned_or_held_out(base, asked, workdir):
    (workdir / "faq.csv").write_text("question,answer\nOpen when?,At dawn.\n")
    (workdir / "valid.csv").write_text("question,answer\nWho mills?,Oda\n")
    seen, data = [], ["notes.md", "faq.csv", "valid.csv"]
    result = mlxgpt.finetune(base, data, for_questions=True, steps=1, on_event=seen.append)
    assert f"{len(KEPT) + 1} examples, 1 held out" in seen[0].description
    assert result.scores_before["exact_match"] == 0
    with pytest.raises(mlxgpt.InputError, match="needs documents"):
        mlxgpt.finetune(base, "faq.csv", **QUICK)


def test_text_that_is_learned_as_it_stands_mentions_the_flag(base, workdir, notices):
    (workdir / "notes.txt").write_text(NOTES)
    with pytest.raises(mlxgpt.InputError, match="questions about it, add `--for-questions`"):
        mlxgpt.finetune(base, "notes.txt", teacher=base)
    (workdir / "mill.py").write_text("price = 3\n")
    for name, count in (("mill.py", 0), ("notes.txt", 1)):
        mlxgpt.finetune(base, name, steps=1, final_answers=0)
        assert sum("--for-questions" in one for one in notices) == count


def test_a_writer_whose_template_takes_no_system_message(base, asked, workdir):
    template = shutil.copytree(base, workdir / "strict") / "chat_template.jinja"
    check = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    template.write_text(check + open_model(base).tokenizer.chat_template)
    mlxgpt.finetune("strict", "notes.md", out="run", **QUICK)
    assert len(pairs_in(workdir / "run")) == len(KEPT)
