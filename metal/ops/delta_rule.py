"""The gated delta rule: a state that each token decays, corrects towards its value, and reads.

Our kernels walk the tokens with the state in registers, and never store it. The backward pass
builds the state and its gradient again from what the tokens wrote, a vector for each head.
"""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxgpt.architecture import GatedDeltaSpec
from mlxgpt.device.machine import backend
from mlxgpt.metal.launch import GROUP, Output, launch
from mlxgpt.metal.operation import Arrays, Case, Inputs, Operation, noise
from mlxgpt.metal.ops.delta_chunks import chunked_delta_rule
from mlxgpt.metal.ops.delta_inputs import TIMED_SPEC, sizes_of
from mlxgpt.metal.ops.lineage import MOST_OPEN_FORKS, Lineage

# How threads hold the state: see kernels/delta_state.h. A threadgroup holds BLOCK of its rows.
STATE_LAYOUT = {"ROWS": 4, "LANES": 16, "BLOCK": GROUP // 16 * 4}
_TILE = 8  # Tokens in threadgroup memory at a time: 14 KB at most.
_VECTOR = 4
_LOG_NOTHING = -16.0  # Of a share that float32 cannot add to 1.
# Key and value heads for which MLX has kernels, at a width of 128. For others it loops over tokens.
_MLX_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}


@dataclass(frozen=True)
class DeltaRule(Operation):
    """Takes what `DeltaInputs` gives but z, then either the state or the arrays of a `Lineage`.

    Returns (B, T, heads, value width), and the next state if it was given one. A state is float32
    (B, heads, value width, key width).
    """

    spec: GatedDeltaSpec
    has_state: bool
    forked: bool = False

    follows_doctor = False

    @property
    def name(self) -> str:
        return "delta_rule"

    @property
    def result_count(self) -> int:
        return 1 + self.has_state

    @property
    def has_gradient(self) -> bool:
        return not self.has_state

    def trial(self, *inputs: Any) -> Case | None:
        return Case(self, 1, 512) if self._suits_mlx else None

    def reference(self, *inputs: Any) -> Arrays:
        lineage = None if self.has_state else Lineage(*inputs[6:])
        q, k, v, log_decays, strengths, memory = inputs[:6]
        results = chunked_delta_rule(q, k, v, log_decays, strengths, memory, lineage)
        return results[: self.result_count]

    def builtin(self, *inputs: Any) -> Arrays:
        q, k, v, log_decays, strengths, memory, *lineage = inputs
        if self._suits_mlx:
            decays = mx.exp(log_decays)
            if not self.has_state:
                decays = decays * (Lineage(*lineage).depths > 0)[..., None]
            results = mx.fast.gated_delta_update(q, k, v, decays, strengths, memory)
            return tuple(results[: self.result_count])
        if self.has_state and q.shape[1] == 1:
            return _one_token(q, k, v, log_decays, strengths, memory)
        return self.reference(*inputs)

    def forward(self, *inputs: Any) -> Arrays:
        q, k, v, _, _, memory = inputs[:6]
        outputs = {"out": (v.shape, v.dtype)}
        if self.has_state:
            outputs["next_memory"] = memory.shape, mx.float32
        else:
            outputs["errors"] = v.shape, v.dtype
        arrays = {"q": q, "k": k, "v": v, "memory": memory}
        return (*self._scan("delta_rule", inputs, arrays, outputs),)

    def backward(self, inputs: Sequence[Any], cotangents: Arrays, outputs: Arrays) -> Inputs:
        q, k, v, log_decays, strengths = inputs[:5]
        like_v, in_float, like_gates = (v.shape, v.dtype), (v.shape, mx.float32), strengths.shape
        arrays = {"q": q, "k": k, "dout": cotangents[0]}

        def scan(name: str, wanted: dict[str, Output]) -> dict[str, mx.array]:
            results = self._scan(f"delta_rule_backward_{name}", inputs, arrays, wanted)
            return dict(zip(wanted, results, strict=True))

        arrays |= scan("values", {"dupdates": like_v}) | {"errors": outputs[1]}
        reads = scan("reads", {"dq_read": in_float, "dk_read": in_float})
        writes = scan("writes", {"dk_write": in_float})
        dq, dk, dv, dlog_scales, dstrengths = launch(
            "delta_rule_backward_sums",
            self.dtype,
            {"N": _VECTOR, **sizes_of(self.spec)},
            arrays | reads | writes | {"strengths": strengths},
            {"dq": (q.shape, q.dtype), "dk": (k.shape, k.dtype), "dv": like_v}
            | dict.fromkeys(("dlog_scales", "dstrengths"), (like_gates, mx.float32)),
            k.size // _VECTOR,
        )
        dlog_decays = Lineage(*inputs[6:]).subtree_sums(dlog_scales)
        # Where nothing survives a decay, its gradient is only the rounding of the other tokens'.
        return dq, dk, dv, mx.where(log_decays > _LOG_NOTHING, dlog_decays, 0), dstrengths

    def sample(self, batch: int, length: int) -> Inputs:
        spec, gates = self.spec, (batch, length, self.spec.value_heads)
        keys = (batch, length, spec.key_heads, spec.key_dim)
        floats = (
            *(noise(n, keys, self.dtype) / 16 for n in (0, 1)),  # No longer than about 1.
            noise(2, (*gates, spec.value_dim), self.dtype),
            -mx.exp(2 * noise(3, gates, mx.float32) - 4),
            mx.sigmoid(noise(4, gates, mx.float32)),
        )
        if self.has_state:
            shape = (batch, spec.value_heads, spec.value_dim, spec.key_dim)
            return *floats, noise(5, shape, mx.float32)
        return *floats, None, *Lineage.sample(batch, length, self.forked)

    @property
    def _suits_mlx(self) -> bool:
        """Whether MLX has a kernel for this, in bounded memory."""
        spec = self.spec
        has_kernel = (spec.key_heads, spec.value_heads) in _MLX_HEADS and backend() != "cpu"
        has_kernel = has_kernel and spec.key_dim == spec.value_dim == 128 and not self.forked
        return has_kernel and (self.has_state or _mlx_trains_in_chunks())

    def _scan(
        self,
        name: str,
        inputs: Sequence[Any],
        arrays: Mapping[str, mx.array | None],
        outputs: Mapping[str, Output],
    ) -> list[mx.array]:
        _, _, v, log_decays, strengths, _, *rest = inputs
        unread = mx.array([0])  # A scan takes these arrays even where it has no use for them.
        depths = unread if self.has_state else Lineage(*rest).depths
        gates = {"log_decays": log_decays, "strengths": strengths, "depths": depths}
        gates["forks"] = Lineage(*rest).forks if self.forked else unread
        constants = {**sizes_of(self.spec), **STATE_LAYOUT, "TILE": _TILE}
        constants |= {"PACKED": not self.has_state, "FORKS": MOST_OPEN_FORKS * self.forked}
        threads = v.size // v.shape[1] // STATE_LAYOUT["BLOCK"] * GROUP
        return launch(name, self.dtype, constants, {**arrays, **gates}, outputs, threads)


def _one_token(*inputs: mx.array) -> Arrays:
    """Reads the state once, for the key and the query together."""
    q, k, v, log_decays, strengths, memory = inputs
    both = mx.concatenate([k, q], axis=1).swapaxes(1, 2).astype(mx.float32)  # (B, key heads, 2, K)
    both = mx.repeat(both, v.shape[2] // k.shape[2], axis=1)
    memory = memory * mx.exp(log_decays).swapaxes(1, 2)[..., None]
    by_key, by_query = mx.split(both @ memory.swapaxes(2, 3), 2, axis=2)
    key, query = mx.split(both, 2, axis=2)
    update = (v.swapaxes(1, 2) - by_key) * strengths.swapaxes(1, 2)[..., None]
    out = by_query + update * (key * query).sum(axis=3, keepdims=True)
    return out.swapaxes(1, 2).astype(v.dtype), memory + update.swapaxes(2, 3) * key


def _mlx_trains_in_chunks() -> bool:
    """On M5's neural accelerators, by MLX's own test. Elsewhere it keeps a state for each token."""
    chip = re.fullmatch(r"applegpu_g(\d+)[^p]", str(mx.device_info().get("architecture")))
    system = tuple(map(int, re.findall(r"\d+", platform.mac_ver()[0])))
    return chip is not None and int(chip[1]) >= 17 and system >= (26, 2)


def timing_cases(batch: int) -> list[Case]:
    training, reading = (DeltaRule(mx.bfloat16, TIMED_SPEC, state) for state in (False, True))
    # With more rows, the composed ops that it is timed beside would need tens of gigabytes.
    return [Case(training, min(batch, 16)), Case(reading, 4, 512)]
