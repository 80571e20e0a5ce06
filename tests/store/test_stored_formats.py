"""Files that an earlier version wrote. Never make them again: add a folder for each new format."""

import json
import re
import shutil
from pathlib import Path

import pytest

import mlxgpt
from mlxgpt.runs import events
from mlxgpt.runs.status import list_runs

STORED = Path(__file__).with_name("stored") / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def stored(workdir):
    """The runs were made in a folder that is gone, so they are also runs that have moved."""
    return Path(shutil.copytree(STORED, workdir, dirs_exist_ok=True))


@pytest.mark.parametrize(
    ("name", "model", "adapter"),
    [("scratch", "scratch", None), ("tuned", "tuned", None), ("adapter", "scratch", "adapter")],
)
def test_it_opens_and_computes_what_it_did(name, model, adapter, stored):
    opened = mlxgpt.load(model, adapter=adapter, dtype="float32")
    logits = opened.logits(EXPECTED["ids"])[-1, EXPECTED["ids"]]
    assert logits.tolist() == pytest.approx(EXPECTED[name], abs=0.02)
    assert opened.complete("soup", max_tokens=4, temperature=0).token_ids


def test_the_tokenizer_and_its_template_give_the_same_ids(stored):
    tokenizer = mlxgpt.load("tuned").tokenizer
    assert tokenizer.encode(EXPECTED["text"]) == EXPECTED["ids"]
    assert tokenizer.decode(EXPECTED["ids"]) == EXPECTED["text"]
    assert tokenizer.encode_chat([{"role": "user", "content": "soup?"}]) == EXPECTED["chat_ids"]


@pytest.mark.parametrize(("name", "steps"), [("scratch", 40), ("tuned", 30)])
def test_a_run_is_listed_and_resumes(name, steps, stored, notices):
    (summary,) = list_runs(stored / name)
    assert (summary.status, summary.step) == ("done", steps)
    assert mlxgpt.resume(name).val_loss == pytest.approx(summary.best_loss, abs=0.05)
    seen = []
    further = mlxgpt.resume(name, steps=steps + 2, on_event=seen.append)
    assert [event.step for event in seen if isinstance(event, events.Started)] == [steps]
    assert further.steps == steps + 2 and not notices
    assert further.computed_tokens > 0.9 * further.tokens  # Or it would claim to have saved work.
    record = json.loads((stored / name / "run.json").read_text())
    assert record["format"] == 2 and record["settings"]["legacy_reading"]


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != "events.jsonl"}


@pytest.mark.parametrize(
    ("pattern", "commands"),
    [
        ("scratch/run.json", ["generate scratch", "generate tuned", "resume scratch"]),
        ("scratch/checkpoints/*.safetensors", ["generate scratch", "resume scratch --steps=50"]),
        ("tuned/checkpoints/*.safetensors", ["generate tuned", "resume tuned"]),
        ("scratch/tokenizer/tokenizer_config.json", ["generate scratch", "resume scratch"]),
        ("adapter/*.safetensors", ["generate scratch --adapter=adapter"]),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(pattern, commands, stored, cli):
    path = max(stored.glob(pattern))
    newer, count = re.subn(rb'(format": ?"?)1', rb"\g<1>9", path.read_bytes())
    assert count == 1
    path.write_bytes(newer)
    before = contents(stored)
    for command in commands:
        result = cli(*command.split())
        assert result.status == 2 and "newer mlxgpt" in result.stderr, command
    assert contents(stored) == before


class TestATypeThatOpenedThroughMlxLm:
    """These runs hold mlx-lm's names. `resumed` is where that version got to, two steps later."""

    STORED = STORED.with_name("format-1-qwen3_5_moe")
    EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))

    @pytest.fixture(autouse=True)
    def copied(self, workdir):
        shutil.copytree(self.STORED, workdir, dirs_exist_ok=True)

    def assert_computes(self, name, model):
        ids = self.EXPECTED["ids"]
        assert model.logits(ids)[-1, ids].tolist() == pytest.approx(self.EXPECTED[name], abs=0.02)

    @pytest.mark.parametrize("name", ["lora", "last"])
    def test_a_run_opens_resumes_and_goes_to_mlx_lm(self, name):
        self.assert_computes(name, mlxgpt.load(name, dtype="float32"))
        mlxgpt.resume(name, steps=5)
        self.assert_computes(f"{name} resumed", mlxgpt.load(name, dtype="float32"))
        exported = mlxgpt.load(mlxgpt.export(name, format="mlx").path, dtype="float32")
        assert exported.bundle.network.packs  # So it opens natively.
        self.assert_computes(f"{name} resumed", exported)

    def test_a_run_is_an_adapter(self):
        self.assert_computes("lora", mlxgpt.load("base", adapter="lora", dtype="float32"))

    def test_an_exported_adapter_goes_onto_the_native_model(self):
        model = mlxgpt.load("base", adapter="adapter", dtype="float32")
        assert model.bundle.network.packs
        self.assert_computes("adapter", model)
