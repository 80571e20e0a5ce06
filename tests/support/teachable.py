"""The TeachableLLM library's own zips, and ways to change them."""

import json
import zipfile
from pathlib import Path

import mlx.core as mx
import numpy as np
import safetensors.numpy

SAMPLES = Path(__file__).parents[1] / "teachable" / "samples"


def expected(sample):
    """What the library gave: prompt, ids, last_logits and greedy_ids."""
    return json.loads((SAMPLES / f"{sample}.json").read_text(encoding="utf-8"))


def unpack(path):
    """JSON members as values, and the weights as NumPy arrays."""
    with zipfile.ZipFile(path) as archive:
        return {
            name: (json.loads if name.endswith(".json") else safetensors.numpy.load)(
                archive.read(name)
            )
            for name in archive.namelist()
        }


def pack(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, value in members.items():
            if not isinstance(value, bytes):
                value = (json.dumps if name.endswith(".json") else safetensors.numpy.save)(value)
            archive.writestr(name, value)
    return path


def last_logits(bundle, ids):
    network = bundle.network
    recent = mx.array([ids[-network.architecture.context :]])
    return np.array(network.head(network(recent))[0, -1].astype(mx.float32))
