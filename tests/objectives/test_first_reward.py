"""What someone meets who brings a checker and files that were not made for it."""

import re
import shlex
from pathlib import Path

import pytest
from support.finetune import TINY
from support.preferences import prompt_rows, write_reward, write_rows

import mlxgpt
from mlxgpt.bench.models import write_random_model
from mlxgpt.data.example import AmbiguousData
from mlxgpt.jobs.objectives import read_material
from mlxgpt.scores.questions import questions_in
from mlxgpt.settings.finetune import FinetuneSettings

QUICK = "--steps", 1, "--answer-tokens", 3, "--group-size", 2, "--final-answers", 0, "--out", "run"
STORY = "Ann has 3 pears and buys 4."


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_reward") / "base"
    return write_random_model(folder, TINY.model_copy(update={"layers": 1}))


def asked(rows, reward="check.py:score", **options):
    path = write_rows(Path("data.jsonl"), rows)
    material, _ = read_material([path], FinetuneSettings(reward=reward, **options))
    return [question for example in material.train for question in questions_in(example)]


@pytest.mark.parametrize(
    ("row", "column", "prompt"),
    [
        ({"Body": STORY, "Question": "How many?", "Answer": 7}, "Body", "Body,Question"),
        ({"question": "How many?", "options": ["3 pears", "7"]}, "options", "question,options"),
    ],
)
def test_a_passage_or_choices_do_not_go_to_the_reward_alone_unasked(workdir, row, column, prompt):
    with pytest.raises(AmbiguousData, match="the model would not see it") as refusal:
        asked([row])
    flags = [f"--prompt-column {prompt}", f"--ignore-columns {column}"]
    assert list(refusal.value.choices.values()) == flags
    assert "3 pears" in asked([row], prompt_column=prompt)[0].text
    (kept_apart,) = asked([row], ignore_columns=[column])
    assert (kept_apart.text, kept_apart.row[column]) == ("How many?", row[column])


@pytest.mark.parametrize("nums", [[44, 19, 35], "[44, 19, 35]"])
def test_a_puzzle_with_no_prompt_does_not_lose_its_target_unasked(workdir, nums):
    rows = [{"target": 98, "nums": nums}]
    with pytest.raises(AmbiguousData, match="line 1: no column holds a prompt") as refusal:
        asked(rows)
    both, one = (flags.removeprefix("--prompt-column ") for flags in refusal.value.choices.values())
    (shown,), (hidden,) = (asked(rows, prompt_column=columns) for columns in (both, one))
    assert (shown.text, shown.row["nums"]) == ("nums: [44, 19, 35]\ntarget: 98", nums)
    assert (hidden.text, hidden.expected) == ("[44, 19, 35]", "98")


def test_a_list_of_numbers_is_a_prompt_only_if_it_is_named(workdir):
    with pytest.raises(mlxgpt.InputError, match=r"'nums' holds a list of numbers.*--prompt-column"):
        asked([{"target": 98, "nums": [44, 19, 35]}], "final_number")


def test_a_passage_that_the_prompt_holds_is_not_asked_about(workdir):
    assert len(asked([{"prompt": f"{STORY} How many?", "body": STORY, "test": "x == 7"}])) == 1


def test_a_prompt_with_no_answer_is_kept_among_those_that_have_one(workdir, notices):
    rows = [{"question": "A?", "answer": ""}, {"question": "B?", "answer": "b"}]
    assert {(one.text, one.expected) for one in asked(rows)} == {("A?", ""), ("B?", "b")}
    assert not notices


@pytest.mark.parametrize("rows", [[], [{"question": "", "gold": 1}]])
def test_a_file_with_no_prompts_is_named(workdir, rows):
    with pytest.raises(mlxgpt.InputError, match=r"data\.jsonl: holds no prompts"):
        asked(rows)


@pytest.mark.parametrize("prompt", ["Sum?", [{"role": "user", "content": "Sum?"}]])
def test_the_advice_does_not_put_the_expected_answer_in_the_prompt(workdir, prompt):
    rows = [{"prompt": prompt, "ground_truth": "7"}]
    with pytest.raises(AmbiguousData) as refusal:
        asked(rows, "final_number")
    assert "--prompt-column prompt --completion-column ground_truth`" in str(refusal.value)
    (one,) = asked(rows, "final_number", prompt_column="prompt", completion_column="ground_truth")
    assert (one.text, one.expected) == ("Sum?", "7")


def test_a_bug_is_named_by_its_line_and_the_command_to_go_on_can_be_pasted(base, workdir, cli):
    data, code = write_rows(workdir / "data.jsonl", prompt_rows(4)), workdir / "my check.py"
    code.write_text("def score(row, answer):\n    return len(row['Prompt'])\n")
    failed = cli("finetune", base, data, "--reward", "my check.py:score", *QUICK)
    assert "KeyError: 'Prompt' (my check.py, line 2). The row has 'prompt', " in failed.stderr
    code.write_text(code.read_text().replace("Prompt", "prompt"))
    assert cli(*shlex.split(failed.stderr.rpartition("save: mlxgpt ")[2])).status == 0


@pytest.mark.parametrize(
    ("name", "content"), [("new.txt", "Why?\nHow?\n"), ("new.csv", "question,n\nWhy?,1\nHow?,2\n")]
)
def test_eval_scores_prompts_that_have_no_answers(base, workdir, cli, name, content):
    (workdir / name).write_text(content)
    (workdir / "why.py").write_text("def why(row, _): return 'Why' in row['_prompt'][0]['content']")
    command = "eval", base, name, "--metric", "why.py:why", "--against", base, "--max-tokens", 2
    figures = cli(*command, "--json").json
    assert figures["scores"] == figures["against"]["scores"] == {"why": 0.5}
    assert (figures["loss"], figures["tokens"]) == (None, 0)
    shown = cli(*command).stdout
    assert "all 2 questions" in shown and "Loss" not in shown


def test_a_run_is_listed_by_its_reward_and_says_how_to_score_more(base, workdir, cli):
    data = write_rows(workdir / "data.jsonl", prompt_rows(4))
    (workdir / "two.py").write_text("def two(row, answer): return 2")
    done = cli("finetune", base, data, "--reward", "two.py:two", "--validation-split", 0.3, *QUICK)
    assert "eval run DATA --against base --metric FILE.py:FUNCTION" in done.stdout
    assert re.search(r"1/1 +reward 2\.000 +reward ", cli("runs", "run").stdout)


def test_a_run_with_no_figures_prints_no_empty_table(base, workdir, cli):
    data = write_rows(workdir / "data.jsonl", prompt_rows(4))
    done = cli("finetune", base, data, "--reward", write_reward(workdir), *QUICK)
    assert "Saved in run" in done.stdout and not re.search("Before +After|loss", done.stdout)


def test_data_shows_that_a_thumb_judges_only_the_last_answer(base, workdir, cli):
    turns = zip(["user", "assistant"] * 2, ["Hi", "Earlier", "And?", "Last"], strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    rows = [{"messages": messages, "label": label} for label in (True, False)]
    shown = cli("data", write_rows(workdir / "data.jsonl", rows), "--model", base).stdout
    assert "thumbs       up" in shown and "Answers" not in shown
    assert "  scored       Last" in shown and "  scored       Earlier" not in shown
