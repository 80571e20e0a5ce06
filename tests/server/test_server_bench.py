import pytest
from support.finetune import TINY

from mlxgpt.bench.models import write_random_model
from mlxgpt.bench.serve import compare


def test_the_benchmark_drives_both_servers(tmp_path):
    pytest.importorskip("mlx_lm", exc_type=ImportError)
    rows = list(compare(write_random_model(tmp_path / "model", TINY), "tiny", 4, 1, ""))
    assert [row.peer for row in rows] == ["mlx-lm", "mlx-lm", "1 client"]
    assert all(len(row.ours) == len(row.theirs) == 1 and row.ratio > 0 for row in rows)
