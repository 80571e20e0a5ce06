import numpy as np
import pytest
from support.teachable import SAMPLES, expected, last_logits

from mlxgpt.store.open import open_model

TEXT = "The kite 🪁 flew over the hill, and the wind  rose.\n" * 60


def assert_exports_alike(cli, run):
    exported = cli("export", run, "--format", "teachable", "--out", "model.zip")
    assert exported.status == 0, exported.stderr
    source, copy = open_model(run), open_model("model.zip")
    ids = source.tokenizer.encode(TEXT[:30])
    assert copy.tokenizer.encode(TEXT[:30]) == ids
    np.testing.assert_allclose(last_logits(copy, ids), last_logits(source, ids), atol=1e-3)


def test_generate_starts_its_prompt_with_bos(cli):
    bundle = open_model(SAMPLES / "v2_bpe.zip")
    ids = [1, *bundle.tokenizer.encode("We are")]
    result = cli(
        "generate",
        SAMPLES / "v2_bpe.zip",
        "We are",
        "--temperature",
        0,
        "--max-tokens",
        1,
        "--json",
    )
    assert result.json["token_ids"] == [last_logits(bundle, ids).argmax()]


@pytest.mark.parametrize(("family", "kind"), [("teachable-v1", "char"), ("teachable-v2", "bpe")])
def test_train_then_export(cli, workdir, family, kind):
    (workdir / "text.txt").write_text(TEXT, encoding="utf-8")
    shape = ["--architecture", family, "--tokenizer", kind, "--preset", "tiny"]
    assert (
        cli("train", "text.txt", *shape, "--steps", 2, "--out", "run", "--json").json["steps"] == 2
    )
    assert_exports_alike(cli, "run")


def test_finetuning_starts_from_the_zips_own_adapter(cli, workdir):
    (workdir / "pairs.jsonl").write_text('{"prompt": "Who?", "completion": "I am."}\n')
    options = ["--steps", 1, "--learning-rate", 1e-9, "--out", "run", "--json"]
    assert cli("finetune", SAMPLES / "v2_lora.zip", "pairs.jsonl", *options).json["steps"] == 1
    reference = expected("v2_lora")
    logits = last_logits(open_model("run"), reference["ids"])
    np.testing.assert_allclose(logits, reference["last_logits"], atol=1e-3)
    assert_exports_alike(cli, "run")
