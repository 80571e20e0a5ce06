import json
import sys
from types import SimpleNamespace

import pytest

from mlxgpt.bench.harness import Measurement, alternate


@pytest.fixture
def areas(monkeypatch):
    def broken(quick):
        yield Measurement("step", "ms", [1.0, 2.0, 4.0], "peer", [6.0])
        raise RuntimeError("no peer")

    def sound(quick):
        print("a peer's chatter")
        yield Measurement("decode", "tokens/s", [300.0], "peer", [100.0])

    monkeypatch.setitem(sys.modules, "mlxgpt.bench.train", SimpleNamespace(measure=broken))
    monkeypatch.setitem(sys.modules, "mlxgpt.bench.generate", SimpleNamespace(measure=sound))


def test_a_failing_area_loses_no_figures(cli, areas):
    result = cli("bench", "train", "generate", "--json")
    report = json.loads(result.stdout)
    assert result.status == 1 and report["failures"] == {"train": "RuntimeError: no peer"}
    assert [row["ratio"] for row in report["results"]] == [3.0, 3.0]
    assert report["results"][0]["ours"] == {"median": 2.0, "min": 1.0, "max": 4.0, "repeats": 3}
    assert "mlx" in report["machine"]["versions"]


def test_the_table_gives_ratios_and_spread(cli, areas):
    table = cli("bench", "train", "generate").stdout
    assert "2 ms ±75%" in table and "300 tokens/s" in table and table.count("3.00x") == 2


def test_an_unknown_area_is_refused(cli):
    result = cli("bench", "harness")
    assert result.status == 2 and "choose from kernels" in result.stderr


def test_contenders_warm_up_then_take_turns():
    calls = []
    seconds = alternate({name: lambda name=name: calls.append(name) for name in "ab"}, 3)
    assert "".join(calls) == "ab" + "abbaab"
    assert [len(times) for times in seconds.values()] == [3, 3]
