"""How much memory a run will take, and how to cut its steps so that they fit."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from mlxgpt import metal
from mlxgpt.architecture import AttentionSpec, Workload
from mlxgpt.data.tokens.batch import Batches, Packing
from mlxgpt.device import machine
from mlxgpt.errors import InputError
from mlxgpt.integers import ceil_div
from mlxgpt.model.linear import matrix_shape, may_expand
from mlxgpt.model.lora_layers import kept_for_magnitudes
from mlxgpt.model.loss import chunk_rows
from mlxgpt.model.network import Network, flattened
from mlxgpt.schema_errors import as_flag
from mlxgpt.settings.run import RunSettings
from mlxgpt.terminal import format_bytes
from mlxgpt.training.job import Job
from mlxgpt.training.objective import Objective
from mlxgpt.training.optimizer import Optimizer
from mlxgpt.training.stacks import plan_stacks, trained_weights

_USABLE_SHARE = 0.85  # The estimate is only so good, and the buffer cache needs room too.
_QUEUED_SHARE = 0.2  # Work queued ahead of a GPU holds its buffers too.
# What MLX hands over at once can pass any limit, and it hands CUDA far more.
_OVERSHOOT_BYTES = {"cpu": 0, "metal": 500 * 10**6, "cuda": 1500 * 10**6}
_MOST_MICRO_BATCH_TOKENS = 2**14  # Fills any GPU; more would only take memory.
# A few seconds on the slowest Apple GPU; macOS ends work that holds the GPU for much longer.
_MOST_MICRO_BATCH_FLOP = 8e12


@dataclass(frozen=True)
class MemoryPlan:
    parameters: int
    trainable_parameters: int
    estimated_bytes: int
    working_bytes: int  # The part that is not weights, optimizer state or overshoot.
    limit_bytes: int
    micro_batch_tokens: int
    recomputed_blocks: int  # The first ones. There is room for the activations of the rest.
    notes: tuple[str, ...]  # What was changed to make it fit.


@dataclass(frozen=True)
class Estimate:
    """What a run would be, before it is started."""

    description: str
    steps: int | None
    memory: MemoryPlan
    seconds: float | None  # Roughly, and without any download.


def training_dtype(settings: RunSettings) -> mx.Dtype:
    if settings.precision == "auto":
        return machine.compute_dtype()
    return mx.float32 if settings.precision == "float32" else mx.bfloat16


def plan_memory(
    network: Network,
    settings: RunSettings,
    shape: tuple[int, int],
    ranks: int = 1,
    packing: Packing = None,
    held_bytes: int = 0,
    most_tokens: int | None = None,
) -> MemoryPlan:
    """For batches of `shape`. Reads only shapes, so the network's weights may be unevaluated."""
    _require_options_to_act(network, settings)
    rows, length = ceil_div(shape[0], ranks), shape[1]
    costs, limit = _Costs(network, settings, length, packing), machine.memory_limit()
    costs.frozen += held_bytes
    layers, notes = len(costs.backward_layers), []
    spared = 0 if settings.checkpointing else layers

    def working(count: int) -> int:
        return costs.working(count * length, spared, accumulates=count < rows or ranks > 1)

    def needed(count: int) -> int:
        return costs.total(working(count))

    while settings.checkpointing is None and spared and needed(1) > _USABLE_SHARE * limit:
        spared -= 1
    if settings.checkpointing is None and spared < layers:
        notes.append(
            f"Activations of {layers - spared} of the {layers} blocks are recomputed (gradient "
            "checkpointing) to fit in memory."
        )
    if needed(1) > limit:
        raise InputError(
            f"This run needs about {format_bytes(needed(1))} of memory, and this machine has "
            f"{format_bytes(limit)} for it. Choose a smaller model or a shorter context; when "
            "fine-tuning, use LoRA with --bits 4 or fewer --blocks, or cut long examples with "
            "--max-length."
        )
    most_rows = max((most_tokens or _MOST_MICRO_BATCH_TOKENS) // length, 1)
    asked = micro_batch_rows = min(ceil_div(rows, settings.accumulate), most_rows)
    if network.loops_over_tokens:
        notes.append(
            f"mlx-lm trains {network.architecture.family} models one token at a time, which is "
            "slow and takes much memory. Short examples help."
        )
    if machine.backend() == "metal":
        most = int(_MOST_MICRO_BATCH_FLOP / (6 * network.architecture.active_parameters * length))
        micro_batch_rows = max(min(micro_batch_rows, most), 1)
        # The GPU shares its memory with every other app, and a small Mac gains nothing from more.
        while micro_batch_rows > max(4096 // length, 1) and needed(micro_batch_rows) > 0.4 * limit:
            micro_batch_rows = ceil_div(micro_batch_rows, 2)
    while micro_batch_rows > 1 and needed(micro_batch_rows) > _USABLE_SHARE * limit:
        micro_batch_rows = ceil_div(micro_batch_rows, 2)
    if micro_batch_rows < asked:
        parts = ceil_div(rows, micro_batch_rows)
        micro_batch_rows = ceil_div(rows, parts)
        notes.append(f"Each step is split into {parts} micro-batches to keep each small and short.")
    return MemoryPlan(
        parameters=max(network.architecture.parameters, costs.trained),
        trainable_parameters=costs.trained,
        estimated_bytes=needed(micro_batch_rows),
        working_bytes=working(micro_batch_rows),
        limit_bytes=limit,
        micro_batch_tokens=micro_batch_rows * length,
        recomputed_blocks=network.architecture.layers - spared if spared < layers else 0,
        notes=tuple(notes),
    )


def plan_for(job: Job, ranks: int = 1) -> MemoryPlan:
    return plan_for_batches(job.bundle.network, job.settings, job.batches, job.objective, ranks)


def plan_for_batches(
    network: Network, settings: RunSettings, batches: Batches, objective: Objective, ranks: int = 1
) -> MemoryPlan:
    held, most = objective.held_bytes, objective.most_micro_batch_tokens
    return plan_memory(network, settings, batches.largest_shape, ranks, batches.packing, held, most)


def longest_row(network: Network, settings: RunSettings, least: int, wanted: int) -> int:
    """From `least` to `wanted` tokens, without recomputing activations just for a longer row."""

    def fits(length: int, checkpointing: bool) -> bool:
        costs = _Costs(network, settings, length, "tree")
        spared = 0 if checkpointing else len(costs.backward_layers)
        needed = costs.total(costs.working(length, spared, accumulates=True))
        return needed <= _USABLE_SHARE * machine.memory_limit()

    checkpointing = settings.checkpointing
    if checkpointing is None:
        checkpointing = not fits(least, False)
    while wanted > least and not fits(wanted, checkpointing):
        wanted = max(least, wanted * 3 // 4)
    return wanted


def _require_options_to_act(network: Network, settings: RunSettings) -> None:
    if network.has_dropout or settings.legacy_reading:  # A stored run goes on as it began.
        return
    for name in ("dropout", "attention_dropout", "layer_drop"):
        if getattr(settings, name):
            raise InputError(
                f"{as_flag((name,))} does not work on {network.architecture.family} models, which "
                "run through mlx-lm. With LoRA, --lora-dropout does."
            )


class _Costs:
    """Bytes held at a step's peak."""

    def __init__(
        self, network: Network, settings: RunSettings, length: int, packing: Packing
    ) -> None:
        self.packing = packing
        self.kernels = settings.kernels if network.has_layer_caches else "builtin"
        self.arch, self.settings, self.length = network.architecture, settings, length
        self.entry = training_dtype(settings).size
        weights = trained_weights(network)
        stacks = plan_stacks(network, settings)
        optimizer = Optimizer(settings, stacks, {})
        everything = flattened(network.parameters()).items()
        self.frozen = sum(x.nbytes for name, x in everything if name not in weights)
        layers = (one for part in (*network.blocks, network.head_module) for one in part.modules())
        largest = max(map(math.prod, map(matrix_shape, filter(may_expand, layers))), default=0)
        self.expanded = 2 * self.entry * largest  # One in use, and the next being made.
        self.trained = sum(stack.size for stack in stacks)
        self.state = sum(4 * stack.size * len(optimizer.slots(stack)) for stack in stacks)
        self.largest_stack = max((stack.size for stack in stacks), default=0)
        self.trained_head = sum(x.size for x in trained_weights(network.head_module).values())
        # Blocks below the first trained weight keep nothing for a backward pass.
        blocks = [re.search(r"\.(\d+)\.", name) for name in weights]
        first = min((int(block[1]) for block in blocks if block), default=0)
        from_start = any("embed" in name for name in weights)
        self.backward_layers = self.arch.each_layer()[0 if from_start else first :]
        self.for_magnitudes = max(map(kept_for_magnitudes, network.blocks))
        self.traced_per_block = network.traced_bytes_per_token(length) / self.arch.layers

    def total(self, working: int) -> int:
        overshoot = min(working, _OVERSHOOT_BYTES[machine.backend()])
        return self.frozen + self.state + working + overshoot

    def working(self, tokens: int, spared: int, accumulates: bool) -> int:
        """All but the last `spared` blocks are recomputed."""
        copies = (self.entry < 4) * self.entry * self.trained + accumulates * 4 * self.trained
        backward = self._activations(tokens, spared) + self._head(tokens) + self.expanded
        update = 2 * self.entry * self.trained + 12 * self.largest_stack
        queued = _QUEUED_SHARE * (machine.backend() != "cpu")
        return int((1 + queued) * (copies + max(backward, update)))

    def _activations(self, tokens: int, spared: int) -> float:
        blocks, backward = self._entries_per_token
        recomputed = len(blocks) - spared
        made_again = max(blocks[:recomputed], default=0)  # Buffers are freed a little late.
        kept = 2 * self.arch.width * recomputed + sum(blocks[recomputed:]) + made_again
        return self.entry * tokens * (kept + backward)

    @cached_property
    def _entries_per_token(self) -> tuple[list[float], float]:
        """What each block keeps, and the most that one takes in its backward pass."""
        arch = self.arch
        work = Workload(self.length, arch.width, machine.backend() != "cpu", self._scores_kept)
        norms = 4 + bool(self.settings.dropout) + 2 * arch.sandwich_norm + arch.scaled_blocks
        stream = (
            norms + 2 * bool(arch.layer_input_width)
        ) * arch.width + 4 * arch.layer_input_width
        least, blocks, backward = self.traced_per_block / self.entry, [], []
        for layer in self.backward_layers:
            specs, rest = (layer.mixer, layer.mlp), stream + self.for_magnitudes
            blocks.append(max(rest + sum(spec.kept_per_token(work) for spec in specs), least))
            backward.append(max(rest + sum(s.backward_per_token(work) for s in specs), least))
        return blocks, max(backward)

    def _scores_kept(self, spec: AttentionSpec) -> int:
        with metal.using_kernels(self.kernels):
            return metal.scores_kept(
                training_dtype(self.settings),
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                width=spec.head_dim,
                scale=spec.scale or spec.head_dim**-0.5,
                length=self.length,
                documents=self.packing == "documents",
                tree=self.packing == "tree",
                window=spec.window,
                sinks=spec.sinks,
                dropout=self.settings.attention_dropout,
            )

    def _head(self, tokens: int) -> float:
        rows = min(tokens, chunk_rows(self.arch.vocab_size))
        return 2 * self.entry * rows * self.arch.vocab_size + (4 + self.entry) * self.trained_head
