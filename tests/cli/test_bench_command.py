import json

import pytest

from mlxgpt.bench.suite import AREAS
from mlxgpt.device.machine import backend
from mlxgpt.device.timing import alternate

STAND_INS = {
    "train": "yield Measurement('step', 'ms', [1, 2, 4], 'peer', [6]); raise KeyError('peer')",
    "serve": "yield Measurement('memory', 'bytes', [2e9]); os.kill(os.getpid(), 9)",
    "generate": "print('chatter'); yield Measurement('decode', 'tokens/s', [300], 'peer', [100])",
}


@pytest.fixture
def areas(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    for area, body in STAND_INS.items():
        header = "import os\nfrom mlxgpt.bench.harness import Measurement\ndef measure(quick): "
        (tmp_path / f"stand_in_{area}.py").write_text(header + body)
        monkeypatch.setitem(AREAS, area, f"stand_in_{area}")


def test_an_area_that_fails_or_dies_loses_no_figures(cli, areas):
    result = cli("bench", *STAND_INS, "--json")
    report = json.loads(result.stdout)
    failures = {"train": "KeyError: 'peer'", "serve": "its process ended with status -9"}
    assert result.status == 1 and report["failures"] == failures
    assert [row["ratio"] for row in report["results"]] == [3.0, None, 3.0]
    assert report["results"][0]["ours"] == {"median": 2.0, "min": 1.0, "max": 4.0, "repeats": 3}
    assert "mlx" in report["machine"]["versions"]


def test_the_table_gives_ratios_and_spread(cli, areas):
    table = cli("bench", "train", "generate").stdout
    assert "2 ms ±75%" in table and "300 tokens/s" in table and table.count("3.00x") == 2


def test_a_peers_printing_is_not_shown(cli, areas):
    result = cli("bench", "generate")
    assert "decode" in result.stdout and "chatter" not in result.stdout + result.stderr


@pytest.mark.skipif(backend() != "cpu", reason="A GPU runs it.")
def test_an_area_that_needs_a_gpu_says_so(cli):
    result = cli("bench", "decode")
    assert result.status == 0 and not result.stdout and "needs a GPU" in result.stderr


def test_an_unknown_area_is_refused(cli):
    result = cli("bench", "harness")
    assert result.status == 2 and "choose from kernels" in result.stderr


def test_contenders_warm_up_then_take_turns():
    calls = []
    seconds = alternate({name: lambda name=name: calls.append(name) for name in "ab"}, 3)
    assert "".join(calls) == "ab" + "abbaab"
    assert [len(times) for times in seconds.values()] == [3, 3]
