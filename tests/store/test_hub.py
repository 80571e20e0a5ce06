"""The real hub client against a local stand-in for the hub."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.hub import running_hub
from support.store import (
    assert_close,
    edit_json,
    edit_tensors,
    our_logits,
    save_model,
    scratch_run,
    torch_logits,
    tuned_run,
)

from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.store.open import describe_model, open_model, open_tokenizer

NAME = "maker/model"


@pytest.fixture
def hub(workdir, monkeypatch):
    from huggingface_hub import constants

    with running_hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(workdir / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        for key, value in {"MLXGPT_CACHE": workdir / "cache", "HF_ENDPOINT": hub.url}.items():
            monkeypatch.setenv(key, str(value))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
        hub.expected = torch_logits(save_model("llama", workdir / "published"))
        (workdir / "published/pytorch_model.bin").write_bytes(b"a pickle")
        hub.publish(workdir / "published")
        yield hub


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def downloads(hub, suffix):
    return [line for line in hub.requests if line.startswith("GET") and line.endswith(suffix)]


def test_a_model_is_downloaded_once_and_without_its_pickles(hub, notices):
    assert_close(our_logits(open_model(NAME, dtype="float32")), hub.expected)
    assert downloads(hub, ".safetensors") and not downloads(hub, ".bin")
    assert "Downloading maker/model" in notices[0]

    hub.requests.clear()
    script = (
        f"import sys, mlxgpt.store.open as store; store.open_model({NAME!r});"
        "assert 'huggingface_hub' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hub.requests


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_shows_progress(is_terminal, hub, capsys, monkeypatch):
    capsys.readouterr()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    open_model(NAME)
    assert ("100%" in capsys.readouterr().err) == is_terminal


def test_a_download_spawns_no_process_for_its_progress_bars_lock(hub, monkeypatch):
    """On macOS that fails when the terminal app has replaced standard error."""
    from huggingface_hub.utils import tqdm

    monkeypatch.setattr(tqdm, "_lock", None, raising=False)
    open_model(NAME)
    assert isinstance(tqdm.get_lock(), type(threading.RLock()))


def test_a_description_or_a_refusal_costs_no_weights(hub, workdir):
    assert describe_model(NAME).layers == 2 and open_tokenizer(NAME).has_chat_template
    edit_json(workdir / "published/config.json", hidden_act="mish")
    hub.publish(workdir / "published")
    with pytest.raises(InputError, match="mish"):
        open_model(NAME)
    assert not downloads(hub, ".safetensors")


def test_offline_a_model_that_another_tool_fetched_opens(hub, monkeypatch):
    from huggingface_hub import snapshot_download

    snapshot_download(NAME, ignore_patterns="*.bin")
    go_offline(monkeypatch)
    assert_close(our_logits(open_model(NAME, dtype="float32")), hub.expected)


def test_offline_a_model_that_was_never_fetched_is_explained(hub, monkeypatch):
    go_offline(monkeypatch)
    with pytest.raises(InputError, match=r"no file or folder named.*HF_HUB_OFFLINE"):
        open_model(NAME)


def test_a_hub_that_cannot_be_reached_is_explained(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match="cannot be reached"):
        open_model(NAME)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (NAME, "is gated. Accept its terms.*hf auth login"),
        ("maker/modle", "no file or folder named maker/modle, and the Hugging Face hub offers no"),
        (f"{NAME}@v9", "no revision v9"),
    ],
)
def test_a_gated_or_missing_model_is_explained(name, cause, hub):
    hub.gated = True
    with pytest.raises(InputError, match=cause):
        open_model(name)


@pytest.mark.parametrize("broken", ["model.safetensors", "tokenizer_config.json"])
def test_a_download_that_breaks_off_is_never_used_and_can_be_repeated(broken, hub, monkeypatch):
    hub.broken = broken
    with pytest.raises(MlxgptError, match="broke off") as caught:
        open_model(NAME)
    assert caught.value.exit_status == 1
    with monkeypatch.context() as patch, pytest.raises(InputError):
        go_offline(patch)
        open_model(NAME)
    hub.broken = None
    bundle = open_model(NAME, dtype="float32")
    assert bundle.is_chat
    assert_close(our_logits(bundle), hub.expected)


def test_a_tuned_run_keeps_its_revision_when_the_hub_moves_on(hub, workdir):
    expected = tuned_run("run", NAME)
    edit_tensors(workdir / "published", lambda t: {name: x * 2 for name, x in t.items()})
    hub.publish(workdir / "published")
    shutil.rmtree("hub")
    assert abs(our_logits(open_model(NAME)) - hub.expected).max() > 1
    assert_close(our_logits(open_model("run", dtype="float32")), expected)
    with pytest.raises(InputError, match="other weights"):
        open_model(NAME, adapter="run")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("runs/plyas", "Did you mean runs/plays"),
        ("plays", "Did you mean runs/plays"),
        ("mine/plyas", "Did you mean mine/plays"),
        ("./maker/model", "no file or folder"),
        ("a/b/c", "no file or folder"),
        ("model.zip", "no file or folder"),
        ("x" * 5000, "no file or folder"),
        ("a\0b", "no file or folder"),
        ("", "No model was named"),
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(name, hint, hub):
    shutil.copytree(scratch_run("runs/plays").path, "mine/plays")
    with pytest.raises(InputError, match=hint):
        open_model(name)
    assert not hub.requests


def test_a_folder_wins_over_a_hub_model_of_the_same_name(hub):
    scratch_run(Path(NAME))
    assert open_model(NAME).origin.step == 10 and not hub.requests
