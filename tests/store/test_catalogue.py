"""The list of models, whether each fits, and how long a run will take."""

import shutil
from pathlib import Path

import pytest
from support.finetune import FACTS, TINY, write_pairs
from support.hub import hub_in_use

import mlxgpt
from mlxgpt.bench.models import write_random_model
from mlxgpt.bench.shapes import architecture_of
from mlxgpt.device import machine
from mlxgpt.jobs import pace
from mlxgpt.jobs.finetune import plan_finetune
from mlxgpt.model.gpt import GPT
from mlxgpt.model.quantize import quantize
from mlxgpt.model.trainable import prepare_tuning
from mlxgpt.settings.finetune import SMALLEST_BASE, FinetuneSettings
from mlxgpt.store.catalogue import memory_needed
from mlxgpt.store.open import describe_model
from mlxgpt.training.memory import plan_memory


@pytest.fixture
def hub(workdir, monkeypatch):
    with hub_in_use(workdir, monkeypatch) as hub:
        yield hub


def test_lists_what_is_downloaded_and_asks_the_hub_nothing_about_it(hub, cli):
    hub.publish(write_random_model(Path("model"), TINY))
    describe_model("maker/model")
    hub.requests.clear()
    assert describe_model("maker/model") == describe_model("model")
    assert not any(one.downloaded for one in mlxgpt.models()) and hub.requests == []
    mlxgpt.load("maker/model")
    hub.requests.clear()
    shutil.rmtree("cache")  # Now it is as if another tool had fetched the model.
    describe_model("maker/model")
    own = [one for one in cli("models", "--json").json if one["downloaded"]]
    size = Path("model/model.safetensors").stat().st_size
    assert [(one["name"], one["bytes"]) for one in own] == [("maker/model", size)]
    assert "maker/model" in cli("models").stdout and hub.requests == []


@pytest.mark.parametrize(
    ("backend", "gigabytes", "suggested", "fit_of_12b"),
    [
        ("cpu", 50, SMALLEST_BASE, "chat, tuning"),
        ("metal", 5.3, "mlx-community/Qwen3.5-0.8B-4bit", "too large"),
        ("metal", 9, "mlx-community/Qwen3.5-2B-4bit", "chat only"),
        ("metal", 11.4, "mlx-community/Qwen3.5-4B-MLX-4bit", "chat, tuning"),
        ("metal", 96, "mlx-community/Qwen3.5-9B-4bit", "chat, tuning"),
    ],
)
def test_suggests_one_that_leaves_room(hub, monkeypatch, backend, gigabytes, suggested, fit_of_12b):
    monkeypatch.setattr(machine, "backend", lambda: backend)
    monkeypatch.setattr(machine, "memory_limit", lambda: gigabytes * 10**9)
    listed = {one.name: one for one in mlxgpt.models()}
    assert [name for name, one in listed.items() if one.suggested] == [suggested]
    assert listed["mlx-community/gemma-4-12B-it-4bit"].fit == fit_of_12b


@pytest.mark.parametrize("shape", ["Qwen3.5-0.8B", "LFM2.5-1.2B", "Gemma 4 E2B", "Qwen3.5-9B"])
def test_a_model_that_is_said_to_fit_a_mac_is_not_refused_by_its_plan(shape, monkeypatch):
    network = GPT(architecture := architecture_of(shape))
    quantize(network, 4)
    settings = FinetuneSettings(rank=16, alpha=16, lora_dropout=0, precision="bfloat16")
    prepare_tuning(network, settings)
    _, needed = memory_needed(architecture.parameters * 4.5 / 8, 4)
    monkeypatch.setattr(machine, "backend", lambda: "metal")
    monkeypatch.setattr(machine, "memory_limit", lambda: needed)
    plan = plan_memory(network, settings.with_defaults(optimizer="adamw"), (4, 1024))
    assert needed / 3 < plan.estimated_bytes <= needed


def test_the_time_follows_the_work_and_the_machine(workdir, monkeypatch):
    base, data = write_random_model(Path("base"), TINY), write_pairs(Path("facts.csv"), FACTS)

    def seconds(flop_rate=1e6, **options):
        monkeypatch.setattr(pace, "peak_flop_rate", lambda: flop_rate)
        return plan_finetune(base, data, **options).seconds

    usual = seconds(steps=10)
    assert seconds(steps=30) == pytest.approx(3 * usual)
    assert seconds(2e6, steps=10) == pytest.approx(usual / 2, rel=0.01)
    assert seconds(steps=10, method="full") > usual
    assert 60 <= seconds(minutes=1, steps=10**6) == seconds(minutes=1) < 90
