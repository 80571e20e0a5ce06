"""DPO and GRPO beside mlx-lm-lora: the same weights, prompts, LoRA matrices and answer lengths.

Each side of each row runs in a process of its own. To run one alone, with a folder for the model
that is written if it is missing, and perhaps other fields of `Work`:

    python -m mlxgpt.bench.objectives grpo mlx-lm-lora FOLDER '{"rounds": 2}'
"""

import importlib.util
import io
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

from mlxgpt.bench import objective_trainers as trainers
from mlxgpt.bench.finetune_trainers import Timing
from mlxgpt.bench.harness import Measurement, rates
from mlxgpt.bench.models import random_models, write_random_model
from mlxgpt.bench.objective_trainers import Work
from mlxgpt.device import machine

OURS, PEER = "mlxgpt", "mlx-lm-lora"
TRAINERS = {
    "dpo": {OURS: trainers.our_dpo, PEER: trainers.their_dpo},
    "grpo": {OURS: trainers.our_grpo, PEER: trainers.their_grpo},
}
CPU_WORK = {
    "dpo": Work("SmolLM2-135M", 64, 32, batch_size=2, group_size=2, steps=1, rounds=3, gigabytes=4),
    "grpo": Work("SmolLM2-135M", 32, 8, batch_size=2, group_size=8, steps=1, rounds=3, gigabytes=3),
}
GPU_WORK = {
    "dpo": Work("Qwen2.5-0.5B", 256, 128, 4, group_size=2, steps=4, rounds=4, gigabytes=20),
    "grpo": Work("Qwen2.5-0.5B", 256, 96, 4, group_size=8, steps=1, rounds=4, gigabytes=9),
}


def work_for(objective: str) -> Work:
    return (CPU_WORK if machine.backend() == "cpu" else GPU_WORK)[objective]


def measure(quick: bool) -> Iterator[Measurement]:
    with random_models() as model_of:
        for objective in TRAINERS:
            work = replace(work_for(objective), rounds=2) if quick else work_for(objective)
            yield from compare(objective, work, model_of(work.shape, work.bits))


def compare(objective: str, work: Work, model: Path) -> Iterator[Measurement]:
    has_peer = (
        importlib.util.find_spec("mlx_lm_lora") and work.gigabytes <= machine.memory_limit() / 1e9
    )
    sides = [OURS, PEER] if has_peer else [OURS]
    ours, *theirs = (
        _figures(objective, work, _time_apart(objective, s, work, model)) for s in sides
    )
    name = (
        f"{objective.upper()}, {work.shape}, {work.batch_size} prompts of {work.prompt_tokens} "
        f"tokens, each with {work.group_size} answers of {work.answer_tokens}"
    )
    for label, (unit, values) in ours.items():
        row = Measurement(name + f": {label}" * (unit == "bytes"), unit, values)
        yield replace(row, peer=PEER, theirs=theirs[0][label][1]) if theirs else row


def _figures(objective: str, work: Work, timing: Timing) -> dict[str, tuple[str, list[float]]]:
    """Each with its unit. The peer's weights are those of its two models."""
    unit, per_step = ("pairs/s", work.batch_size) if objective == "dpo" else ("steps/s", 1)
    return {
        "speed": (unit, rates(per_step * work.steps, timing.epoch_seconds[1:])),
        "peak memory": ("bytes", [timing.peak_bytes]),
        "memory above the weights": ("bytes", [timing.peak_bytes - timing.weight_bytes]),
    }


def _time_apart(objective: str, side: str, work: Work, model: Path) -> Timing:
    command = [sys.executable, "-P", "-m", __name__, objective, side, str(model)]
    done = subprocess.run([*command, json.dumps(asdict(work))], stdout=subprocess.PIPE, check=True)
    return Timing(**json.loads(done.stdout)["timing"])


def report_side(objective: str, side: str, folder: str, changes: str = "{}") -> None:
    """Prints one line of JSON."""
    work, model = replace(work_for(objective), **json.loads(changes)), Path(folder)
    if not model.exists():
        write_random_model(model, work.shape, work.bits)
    with redirect_stdout(io.StringIO()):  # The peer prints as it works.
        timing = TRAINERS[objective][side](work, model)
    figures = _figures(objective, work, timing)
    print(json.dumps({"side": side, **figures, "timing": asdict(timing), "work": asdict(work)}))


if __name__ == "__main__":
    report_side(*sys.argv[1:])
