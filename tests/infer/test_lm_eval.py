"""The adapter beside lm-eval's own transformers back end, on tasks that need no network."""

import json
import sys
from pathlib import Path

import pytest
from support.extras import needs
from support.infer import TOLERANCE
from support.opening import published_model
from support.store import edit_json

import mlxgpt

CONTEXT = 96
ROWS = [
    {"question": "The ferry left at", "options": ["7:45", "noon, or later", "é"], "right": 0},
    {"question": "Who followed it? ", "options": ["boats", "the fishermen's boats"], "right": 1},
    {"question": "", "options": ["Café", "图书馆"], "right": 1},
    {"question": "quiz jumps " * 30 + "?", "options": ["too long", "to fit"], "right": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "right",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{question}}",
        "doc_to_target": "{{options[right]}}",
        "gen_prefix": "A:",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12},
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} and {{options[0]}}",
    },
}
ROWS_MODULE = f"""
import datasets

def rows(**_):
    return datasets.DatasetDict(test=datasets.Dataset.from_list({ROWS!r}))
"""


@pytest.fixture
def tasks(workdir, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds.
    edit_json(published_model("model") / "config.json", max_position_embeddings=CONTEXT)
    Path("made_up.py").write_text(ROWS_MODULE, encoding="utf-8")
    for name, fields in TASKS.items():
        fields = {"task": name, "test_split": "test", **fields}
        lines = [f"{key}: {json.dumps(value)}" for key, value in fields.items()]
        lines.append("custom_dataset: !function made_up.rows")
        Path(f"{name}.yaml").write_text("\n".join(lines))
    return [f"{name}.yaml" for name in TASKS]


def run_harness(model, tasks, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    return simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


def reference():
    from lm_eval.models.huggingface import HFLM

    return HFLM("model", device="cpu", dtype="float32")


@needs("lm_eval")
@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "num_fewshot": 1}], ids=str)
def test_every_request_gets_what_transformers_gives(tasks, options):
    from mlxgpt.infer.lm_eval_adapter import LmEvalAdapter

    ours = run_harness(LmEvalAdapter(mlxgpt.load("model", dtype="float32")), tasks, **options)
    theirs = run_harness(reference(), tasks, **options)
    for task in TASKS:
        assert len(ours["samples"][task]) == len(ROWS)
        for found, expected in zip(ours["samples"][task], theirs["samples"][task], strict=True):
            assert found["arguments"] == expected["arguments"]
            for (one,), (other,) in zip(found["resps"], expected["resps"], strict=True):
                assert one == (other if task == "write" else pytest.approx(other, rel=TOLERANCE))
    written = [sample["resps"][0][0] for sample in ours["samples"]["write"]]
    assert len(set(map(len, written))) > 1


@needs("lm_eval")
def test_the_command_prints_the_harness_figures(tasks, cli):
    found = cli("lm-eval", "model", "choose.yaml", "--limit", 3, "--chat", "--json").json
    expected = run_harness(reference(), tasks[:1], limit=3, apply_chat_template=True)
    assert found["results"]["choose"]["acc,none"] == expected["results"]["choose"]["acc,none"]
    assert found["n-samples"] == {"choose": {"original": 4, "effective": 3}}
    assert "bits_per_byte" in cli("lm-eval", "model", "read.yaml").stdout


@needs("lm_eval")
def test_a_task_that_cannot_be_run_says_why(tasks, cli):
    path = Path("write.yaml")
    path.write_text(path.read_text().replace('"max_gen_toks": 12', '"max_gen_toks": 500'))
    done = cli("lm-eval", "model", path)
    assert done.status == 2 and f"500 tokens, and the model's context is {CONTEXT}" in done.stderr
    path.write_text(path.read_text().replace("made_up.rows", "made_up.lost"))
    done = cli("lm-eval", "model", path)
    assert done.status == 1 and "lm-eval failed" in done.stderr and "lost" in done.stderr
    done = cli("lm-eval", "model", "absent.yaml")
    assert done.status == 2 and "absent.yaml does not exist" in done.stderr


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    done = cli("lm-eval", "model", "arc_easy")
    assert done.status == 2 and " 'lm-eval>=" in done.stderr
