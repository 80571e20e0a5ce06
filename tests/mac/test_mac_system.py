"""What macOS does differently: its watchdog, its limits, and its files on other drives."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.finetune import TINY
from support.infer import reciting_model
from support.server import running
from support.store import tuned_run

import mlxgpt
from mlxgpt import limits
from mlxgpt.bench.models import write_random_model
from mlxgpt.metal.launch import sources
from mlxgpt.runs.folder import Run, RunRecord
from mlxgpt.runs.status import delete_run
from mlxgpt.store.open import open_model
from mlxgpt.training.cluster import Cluster


@pytest.mark.parametrize(("given", "wanted"), [(None, "1"), ("0", "0")])
def test_the_watchdog_is_relaxed_before_mlx_loads(given, wanted):
    name = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"
    code = (
        "import os, sys; sys.platform = 'darwin'; import mlxgpt\n"
        f"print(os.environ['{name}'], 'mlx.core' in sys.modules)"
    )
    environment = {key: value for key, value in (os.environ | {name: given}).items() if value}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == f"{wanted} False\n"


@pytest.fixture
def graphs(workdir, monkeypatch):
    """The operations in each graph that is evaluated."""
    evaluate, graphs = mx.eval, []

    def watched(*arrays):
        with Path("graph.dot").open("w") as file:
            mx.export_to_dot(file, *(x for _, x in tree_flatten(arrays) if isinstance(x, mx.array)))
        graphs.append(set(re.findall(r'label ="(\w+)"', Path("graph.dot").read_text())))
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", watched)
    return graphs


@pytest.mark.parametrize("bits", [None, 4])
def test_no_conversion_waits_for_the_drive(workdir, graphs, bits):
    open_model(write_random_model(workdir / "base", TINY), dtype="float16", bits=bits)
    assert any("Concatenate" in graph for graph in graphs)
    assert [graph for graph in graphs if "Load" in graph] == [{"Load"}]


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_no_export_waits_for_the_drive(workdir, graphs, format):
    tuned_run("run", write_random_model(workdir / "base", TINY))
    mlxgpt.export("run", format=format)
    assert all(graph == {"Load"} for graph in graphs if "Load" in graph)


def test_the_server_has_room_for_all_its_requests():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        with running(lambda: reciting_model("abc")):
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * limits.MAX_SERVER_REQUESTS
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("launcher", [None, "MLX_RANK", "OMPI_COMM_WORLD_SIZE"])
def test_only_a_launched_process_looks_for_mpi(monkeypatch, launcher):
    alone, asked = mx.distributed.init(backend="ring"), []
    monkeypatch.setattr(mx.distributed, "init", lambda backend: asked.append(backend) or alone)
    if launcher:
        monkeypatch.setenv(launcher, "0")
    assert Cluster().size == 1 and asked == ["any" if launcher else "ring"]


def test_a_run_lives_and_dies_among_sidecars(workdir, monkeypatch):
    (folder := workdir / "run").mkdir()
    (folder / "._.owner").touch()
    run, unlink = Run.create(folder, RunRecord(kind="train")), os.unlink
    (folder / "._run.json").touch()

    def unlink_as_on_exfat(name, *, dir_fd=None):
        unlink(name, dir_fd=dir_fd)
        if str(name).startswith("._"):  # Its file went first, and took it along.
            raise FileNotFoundError(name)

    monkeypatch.setattr(os, "unlink", unlink_as_on_exfat)
    delete_run(run)
    assert not folder.exists()


def test_our_names_are_not_in_the_text_that_mlx_puts_first():
    headers = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    files = ("utils.h", "bf16.h", "bf16_math.h", "complex.h", "defines.h", "logging.h")
    preamble = re.sub(r"//.*", "", "".join((headers / name).read_text() for name in files))
    ours = "".join(text for name, text in sources().items() if not name.endswith(".cuh"))
    defined = set(re.findall(r"^(?:#define|struct|METAL_FUNC [^(]+) (\w+)", ours, re.MULTILINE))
    assert {"EACH", "Floats", "team_sum"} <= defined
    assert not defined & set(re.findall(r"\w+", preamble))
    assert not set(re.findall(r"#define (\w+)", preamble)) & set(re.findall(r"\w+", ours))
