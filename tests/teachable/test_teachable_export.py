import zipfile

import numpy as np
import pytest
from support.teachable import SAMPLES, expected, last_logits, unpack

from mlxgpt.errors import InputError
from mlxgpt.exporters.teachable import write_teachable
from mlxgpt.store.teachable import open_teachable


@pytest.mark.parametrize("sample", ["v1_char_rope", "v2_bpe"])
def test_an_export_holds_what_the_library_itself_wrote(sample, tmp_path):
    write_teachable(open_teachable(SAMPLES / f"{sample}.zip"), tmp_path / "a.zip")
    ours, theirs = unpack(tmp_path / "a.zip"), unpack(SAMPLES / f"{sample}.zip")
    np.testing.assert_equal(ours["model.safetensors"], theirs["model.safetensors"])
    assert ours["config.json"] == theirs["config.json"] | {"useRope": True}
    for member in ("tokeniser.json", "meta.json"):
        assert all(theirs[member].get(key, value) == value for key, value in ours[member].items())
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert archive.read("model.safetensors")[0] % 4 == 0


def test_an_adapter_is_merged(tmp_path):
    write_teachable(open_teachable(SAMPLES / "v2_lora.zip"), tmp_path / "a.zip")
    members, reference = unpack(tmp_path / "a.zip"), expected("v2_lora")
    assert not any("lora" in key for member in members.values() for key in member)
    assert members["meta.json"]["mode"] == "conversational"
    logits = last_logits(open_teachable(tmp_path / "a.zip"), reference["ids"])
    np.testing.assert_allclose(logits, reference["last_logits"], atol=1e-3)


def test_another_architecture_is_refused(tmp_path):
    bundle = open_teachable(SAMPLES / "v2_bpe.zip")
    bundle.network.architecture = bundle.network.architecture.model_copy(update={"family": "qwen3"})
    with pytest.raises(InputError, match="--architecture teachable-v1"):
        write_teachable(bundle, tmp_path / "a.zip")
