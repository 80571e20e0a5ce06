import socket
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.teachable import SAMPLES, expected, last_logits, pack, unpack

from mlxgpt.errors import InputError
from mlxgpt.model.lora import Adapters
from mlxgpt.store.teachable import open_teachable

WEIGHTS = "model.safetensors"


def assert_opens_like(sample, path, delta=None, tolerance=1e-3):
    bundle, reference = open_teachable(path, delta), expected(sample)
    assert bundle.tokenizer.encode(reference["prompt"]) == reference["ids"]
    logits = last_logits(bundle, reference["ids"])
    np.testing.assert_allclose(logits, reference["last_logits"], atol=tolerance)
    return bundle


@pytest.fixture
def v1():
    return unpack(SAMPLES / "v1_char_rope.zip")


@pytest.fixture
def lora():
    return unpack(SAMPLES / "v2_lora.zip")


@pytest.mark.parametrize("sample", ["v1_char_rope", "v2_bpe", "v2_lora"])
def test_logits_and_greedy_tokens_are_the_librarys(sample):
    bundle, ids = assert_opens_like(sample, SAMPLES / f"{sample}.zip"), expected(sample)["ids"]
    for _ in range(8):
        ids.append(int(last_logits(bundle, ids).argmax()))
    assert ids[-8:] == expected(sample)["greedy_ids"]
    assert bundle.is_chat == (sample == "v2_lora")


def test_a_short_vocabulary_opens():
    bundle = open_teachable(SAMPLES / "v1_bpe_short_vocab.zip")
    assert last_logits(bundle, bundle.tokenizer.encode("the cat")).shape == (26,)


def test_half_precision_weights(v1, tmp_path):
    v1[WEIGHTS] = {name: tensor.astype(np.float16) for name, tensor in v1[WEIGHTS].items()}
    assert_opens_like("v1_char_rope", pack(tmp_path / "a.zip", v1), tolerance=0.02)


def test_the_old_name_for_v1(v1, tmp_path):
    v1["config.json"] |= {"model_type": "GenAI_NanoGPT_1", "dropout": 0.1, "biasInLinear": False}
    del v1["meta.json"], v1["tokeniser.json"]["type"], v1["tokeniser.json"]["merges"]
    assert_opens_like("v1_char_rope", pack(tmp_path / "a.zip", v1))


def test_the_manifest_layout(v1, tmp_path):
    config = {"vocabSize": 80, "blockSize": 32, "nLayer": 2, "nHead": 2, "nEmbed": 32}
    layouts = {name: [{"shape": t.shape, "min": 0, "scale": 9}] for name, t in v1[WEIGHTS].items()}
    members = {f"{name}.bin": tensor.tobytes() for name, tensor in v1[WEIGHTS].items()} | {
        "manifest.json": {"config": config | {"useRope": True}, "weightSpec": layouts},
        "tokeniser.json": v1["tokeniser.json"],
    }
    assert_opens_like("v1_char_rope", pack(tmp_path / "a.zip", members))
    members["block_1_cProj.bin"] = b"\0" * 8
    with pytest.raises(InputError, match=r"block_1_cProj\.bin is too short"):
        open_teachable(pack(tmp_path / "a.zip", members))


def test_unpacked_by_safari_and_compressed_again_by_finder(v1, tmp_path):
    with zipfile.ZipFile(SAMPLES / "v1_char_rope.zip") as archive:
        archive.extractall(tmp_path / "model")
    assert_opens_like("v1_char_rope", tmp_path / "model")
    members = {f"my model/{name}": value for name, value in v1.items()}
    members["__MACOSX/my model/._tokeniser.json"] = b"\0\5"
    assert_opens_like("v1_char_rope", pack(tmp_path / "a.zip", members, zipfile.ZIP_DEFLATED))


def test_only_the_named_adapter_is_attached(lora, tmp_path):
    del lora["config.json"]["loraName"]
    bundle, reference = open_teachable(pack(tmp_path / "a.zip", lora)), expected("v2_lora")
    adapters = Adapters(bundle.network)
    assert (adapters.names, adapters.active) == (["chat"], None)
    assert abs(last_logits(bundle, reference["ids"]) - reference["last_logits"]).max() > 0.1


def test_an_adapter_whose_settings_were_dropped_is_reported(lora, tmp_path, notices):
    del lora["config.json"]["loraName"], lora["config.json"]["loraConfig"]
    assert Adapters(open_teachable(pack(tmp_path / "a.zip", lora)).network).names == []
    assert "Ignoring 18 tensors" in notices[0]


def test_a_delta_fetches_nothing_and_opens_on_the_base_that_it_is_given(
    lora, tmp_path, monkeypatch
):
    monkeypatch.delattr(socket, "socket")
    changed = {name for name in lora[WEIGHTS] if "lora" in name or name == "block_0_cAttn"}
    delta = lora | {WEIGHTS: {name: lora[WEIGHTS][name] for name in changed}}
    delta["meta.json"] = lora["meta.json"] | {"reference": "https://example.invalid/base.zip"}
    base = lora | {WEIGHTS: {n: t for n, t in lora[WEIGHTS].items() if "lora" not in n}}
    base[WEIGHTS]["block_0_cAttn"] = np.zeros((32, 96), np.float32)
    base["config.json"] = {k: v for k, v in lora["config.json"].items() if "lora" not in k}
    base_path, delta_path = pack(tmp_path / "base.zip", base), pack(tmp_path / "delta.zip", delta)
    with pytest.raises(InputError, match=r"example\.invalid.*--adapter"):
        open_teachable(delta_path)
    assert_opens_like("v2_lora", base_path, delta_path)


def test_a_delta_that_changed_every_tensor_needs_no_base(v1, tmp_path):
    v1["meta.json"]["reference"] = "someone/base"
    assert_opens_like("v1_char_rope", pack(tmp_path / "a.zip", v1))


def test_learned_positions_are_refused_with_the_reason():
    with pytest.raises(InputError, match="never saves that table"):
        open_teachable(SAMPLES / "v1_learned_pos.zip")


@pytest.mark.parametrize(
    ("member", "key", "value", "words"),
    [
        (WEIGHTS, "block_1_mlpOut", None, "block_1_mlpOut is missing"),
        (WEIGHTS, "block_0_cAttn_chat_loraB", None, "loraB is missing"),
        (WEIGHTS, "block_0_cProj", np.zeros((32, 31), np.float32), r"\(32, 32\) floats"),
        (WEIGHTS, "block_0_cProj", np.zeros((32, 32), np.int32), r"\(32, 32\) floats"),
        (WEIGHTS, "block_0_ln1", np.zeros(32, np.float32), "earliest releases"),
        ("config.json", "model_type", "GenAI_NanoGPT_v3", "model type"),
        ("config.json", "num_hidden_layers", 10**9, "layers"),
        ("config.json", "num_attention_heads", 0, "heads"),
        ("config.json", "vocab_size", 20, "80 tokens"),
        ("config.json", "block_size", None, "block_size is missing"),
        ("meta.json", "version", 3, "newer"),
        ("tokeniser.json", "vocab", ["a"], "no <eos>"),
        ("tokeniser.json", "merges", [["a"]], "merges"),
    ],
)
def test_incomplete_and_wrong_files_are_refused(lora, tmp_path, member, key, value, words):
    lora[member][key] = value
    if value is None:
        del lora[member][key]
    with pytest.raises(InputError, match=rf"a\.zip cannot be opened.*{words}"):
        open_teachable(pack(tmp_path / "a.zip", lora))


@pytest.mark.parametrize(
    ("name", "byte", "count", "words"),
    [
        (WEIGHTS, b"\0", 70_000_000, "expands to more than"),
        (WEIGHTS, b"{", 10, "model.safetensors has a header larger"),
        ("meta.json", b" ", 17_000_000, "over the limit"),
        ("../escape", b"", 1, "leaves the archive"),
    ],
)
def test_limits_hold(v1, tmp_path, name, byte, count, words):
    with pytest.raises(InputError, match=words):
        open_teachable(pack(tmp_path / "a.zip", v1 | {name: byte * count}, zipfile.ZIP_DEFLATED))


def opens_or_is_refused(path):
    try:
        bundle = open_teachable(path)
    except InputError as error:
        return path.name in str(error)
    return last_logits(bundle, [0, *bundle.tokenizer.encode("the")]).ndim == 1


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_zip_opens_or_is_refused(tmp_path_factory, data):
    content = bytearray((SAMPLES / "v1_bpe_short_vocab.zip").read_bytes())
    near_an_end = st.integers(-300, 60)  # Elsewhere a checksum finds the damage.
    for place, value in data.draw(st.dictionaries(near_an_end, st.integers(0, 255))).items():
        content[place] = value
    path = tmp_path_factory.getbasetemp() / "damaged.zip"
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    assert opens_or_is_refused(path)


def test_any_field_of_another_type_opens_or_is_refused(lora, tmp_path):
    for member in ("config.json", "tokeniser.json", "meta.json"):
        for key in lora[member]:
            for value in (None, "x", [], {"chat": {}}, 0, 1.5, 10**400, float("nan")):
                changed = lora | {member: lora[member] | {key: value}}
                assert opens_or_is_refused(pack(tmp_path / "a.zip", changed)), (key, value)
