"""The advice on installing an extra."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from mlxgpt import extras


def test_the_extras_are_those_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    offered = project["optional-dependencies"]
    assert {name: [needed] for name, needed in extras.EXTRAS.items()} == {
        name: needed for name, needed in offered.items() if name not in ("test", "dev")
    }


@pytest.mark.parametrize(
    ("has_pip", "installer"),
    [
        (True, ["/my tools/python", "-m", "pip", "install"]),
        (False, ["uv", "pip", "install", "--python", "/my tools/python"]),
    ],
)
def test_the_command_installs_into_the_python_that_is_running(monkeypatch, has_pip, installer):
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr(extras, "find_spec", lambda _: has_pip)
    command = extras.install_advice("parquet").split("`")[1]
    assert shlex.split(command) == [*installer, "pyarrow>=18"]
