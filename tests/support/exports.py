"""llama.cpp, driven through its own programs."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest


def llama(program, model, *args):
    path = shutil.which(f"llama-{program}")
    if path is None:
        assert not os.environ.get("CI"), "llama.cpp must be on PATH in CI"
        pytest.skip("llama.cpp is not on PATH")
    done = subprocess.run([path, "-m", model, *map(str, args)], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def llama_ids(model, text):
    """Special tokens' spellings are read as those tokens, and the start token is added."""
    return json.loads(llama("tokenize", model, "--ids", "--no-escape", "-p", text))


_ON_THE_CPU = ("--no-escape", "--no-warmup", "-t", 1, "-ngl", 0, "-dev", "none", "-c", 128)


def llama_greedy(model, text, count):
    options = ("-n", count, "--temp", 0, "-no-cnv", "--no-display-prompt", "--special")
    return llama("completion", model, "-p", text, *options, *_ON_THE_CPU).removesuffix("\n\n")


def llama_logits(model, text):
    """Those after the last token."""
    folder = model.parent / "logits"
    options = ("--save-logits", "--logits-output-dir", folder)
    llama("debug", model, "-p", text, *options, *_ON_THE_CPU)
    return np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32)
