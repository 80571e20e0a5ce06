"""Running `mlxgpt` as a process of its own, for what the in-process `cli` fixture cannot show."""

import json
import subprocess
import sys
from dataclasses import dataclass

MLXGPT = [sys.executable, "-m", "mlxgpt"]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)


def run_mlxgpt(*args, stdin="", timeout=600, **options):
    command = [*MLXGPT, *map(str, args)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", timeout=timeout, **options
    )
    return Result(done.returncode, done.stdout, done.stderr)
