"""The model: a decoder-only transformer, shaped by an `Architecture` into any supported family.

B is the batch, T the tokens, C the width, H the heads and D a head's width. Inside, the tokens are
rows, (B T, C), which spares every product two views.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from mlxgpt import metal
from mlxgpt.architecture import Architecture, Parts
from mlxgpt.metal import Lineage, Positions, Tree
from mlxgpt.model.activations import activate
from mlxgpt.model.attention import Attention
from mlxgpt.model.cache import Cache, LayerCache, Step
from mlxgpt.model.linear import Embedding, Linear, rows_of, split_evenly
from mlxgpt.model.mlp import MLP, MixtureOfExperts
from mlxgpt.model.network import Network, Pass, Trace, TrainingMode, drop
from mlxgpt.model.norm import Norm
from mlxgpt.model.recompute import recomputed
from mlxgpt.model.recurrent import GatedDeltaNet, ShortConv

# The residual stream, and an update that is yet to be added to it, by the next norm's kernel.
Stream = tuple[mx.array, mx.array | None]


class Mixer(Protocol):
    """The part of a block that moves information between tokens. It is built from its spec."""

    def __call__(self, x: mx.array, shared: Pass) -> mx.array: ...

    def new_cache(self, dtype: mx.Dtype) -> LayerCache: ...


# By the `kind` of their specs.
MIXERS: dict[str, Callable[[Any, Architecture, int], Mixer]] = {
    "attention": Attention,
    "gated_delta": GatedDeltaNet,
    "short_conv": ShortConv,
}
MLPS: dict[str, Callable[[Any, Architecture], nn.Module]] = {
    "dense": MLP,
    "experts": MixtureOfExperts,
}


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer, spec = layer, arch.layer(layer)
        self.is_last = layer == arch.layers - 1
        norm = partial(Norm, arch.norm, arch.width, arch.norm_eps)
        self.attention_norm = norm()
        self.attention = MIXERS[spec.mixer.kind](spec.mixer, arch, layer)
        self.mlp_norm = norm()
        self.mlp = MLPS[spec.mlp.kind](spec.mlp, arch)
        if arch.sandwich_norm:
            self.attention_out_norm = norm()
            self.mlp_out_norm = norm()
        if arch.layer_input_width:
            self.layer_input = LayerInput(arch)
        if arch.scaled_blocks:
            self.output_scale = mx.ones((1,))

    def __call__(self, shared: Pass, stream: Stream, layer_input: mx.array | None) -> Stream:
        x, normed = self.attention_norm.after_adding(*stream, shared.dropout(2 * self.layer))
        update = self._finish(self.attention(normed, shared), "attention_out_norm", shared)
        if self.is_last and shared.wanted is not None:  # No later layer reads the other positions.
            x, update = rows_of(x, shared.wanted), rows_of(update, shared.wanted)
            layer_input = None if layer_input is None else rows_of(layer_input, shared.wanted)
        x, normed = self.mlp_norm.after_adding(x, update, shared.dropout(2 * self.layer + 1))
        update = self._finish(self.mlp(normed, x), "mlp_out_norm", shared)
        if layer_input is None and "output_scale" not in self:
            return x, update
        x = x + metal.dropout(update, *shared.dropout(2 * self.layer + 2))
        if layer_input is not None:
            x = x + self.layer_input(x, layer_input)
        return x * self.get("output_scale", 1), None

    def checkpointed(self, shared: Pass, stream: Stream, layer_input: mx.array | None) -> Stream:
        """Keeps no activations. Shared keys go in and out as arguments, to carry gradients."""

        def forward(keys: dict[int, Any], *inputs: Any) -> tuple[Stream, Any]:
            own = replace(shared, keys=dict(keys))
            return self(own, *inputs), own.keys.get(self.layer)

        (x, update), new_keys = recomputed(forward, self)(dict(shared.keys), stream, layer_input)
        if new_keys:
            shared.keys[self.layer] = new_keys
        return x, update

    def _finish(self, update: mx.array, norm: str, shared: Pass) -> mx.array:
        if norm in self:
            update = self[norm](update)
        if not shared.mode.layer_drop:
            return update
        by_example = mx.unflatten(update, 0, shared.shape)
        return drop(by_example, shared.mode.layer_drop, (len(by_example), 1, 1)).flatten(0, 1)


class LayerEmbeddings(nn.Module):
    """Gemma 4's small embedding for each block, from a table and from the main embedding."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.blocks, self.width = arch.layers, arch.layer_input_width
        self.table = Embedding(arch.vocab_size, self.blocks * self.width)
        self.project = Linear(arch.width, self.blocks * self.width, bias=False)
        self.norm = Norm("rms", self.width, arch.norm_eps)

    def __call__(self, ids: mx.array, embedded: mx.array) -> list[mx.array]:
        projected = self.project(embedded) * embedded.shape[1] ** -0.5
        normed = self.norm(mx.unflatten(projected, 1, (self.blocks, self.width))).flatten(1)
        both = (normed + self.table(ids) * self.width**0.5) * 0.5**0.5
        return split_evenly(both, self.blocks, axis=1)


class LayerInput(nn.Module):
    """Gates a block's own embedding by the residual stream, and widens it into an update."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation = arch.activation
        self.narrow = Linear(arch.width, arch.layer_input_width, bias=False)
        self.widen = Linear(arch.layer_input_width, arch.width, bias=False)
        self.norm = Norm("rms", arch.width, arch.norm_eps)

    def __call__(self, x: mx.array, embedding: mx.array) -> mx.array:
        gate = activate(self.narrow(x), self.activation, gated=False)
        return self.norm(self.widen(gate * embedding))


class GPT(Network):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = arch = architecture
        self.embedding = Embedding(arch.vocab_size, arch.width)
        if not arch.rope:
            self.position_embedding = nn.Embedding(arch.context, arch.width)
        if arch.layer_input_width:
            self.layer_embeddings = LayerEmbeddings(arch)
        self.blocks = [Block(arch, layer) for layer in range(arch.layers)]
        self.norm = Norm(arch.norm, arch.width, arch.norm_eps)
        if not arch.tied:
            self.output = Linear(arch.width, arch.vocab_size, bias=False)
        self.eval()

    def __call__(
        self,
        ids: mx.array,
        *,
        documents: mx.array | None = None,
        tree: Tree | None = None,
        positions: Positions | None = None,
        cache: Step | None = None,
        trace: Trace | None = None,
        wanted: mx.array | None = None,
    ) -> mx.array:
        lineage = Lineage.of(ids.shape, documents, tree) if cache is None else None
        if positions is None and lineage and (documents is not None or tree):
            positions = lineage.depths  # Each example in a row counts from zero, as it would alone.
        elif positions is None:
            positions = 0 if cache is None else cache.lengths
        mode = self.training_mode if self.training else TrainingMode()
        seeds = metal.new_seeds(2 * len(self.blocks) + 1) if mode.dropout else ()
        bits = self.kv_bits if cache is None else None  # A cache does its own rounding.
        shared = Pass(
            ids.shape, positions, documents, tree, lineage, cache, trace, mode, seeds, wanted, bits
        )
        with metal.forward_only(cache is not None):
            return self._run(ids, self._embed(ids, positions), shared)

    def _run(self, ids: mx.array, embedded: mx.array, shared: Pass) -> mx.array:
        rows, trace = embedded.flatten(0, 1), shared.trace
        layer_inputs: Sequence[mx.array | None] = [None] * len(self.blocks)
        if "layer_embeddings" in self:
            layer_inputs = self.layer_embeddings(ids.flatten(), rows)
        stream: Stream = metal.dropout(rows, *shared.dropout(0)), None
        if trace:
            trace.hidden.append(embedded)
        for block, layer_input in zip(self.blocks, layer_inputs, strict=True):
            forward = block.checkpointed if block.layer < shared.mode.recomputed_blocks else block
            x, update = stream = forward(shared, stream, layer_input)
            if trace:
                trace.hidden.append((x if update is None else x + update).reshape(embedded.shape))
        _, hidden = self.norm.after_adding(*stream, shared.dropout(-1))
        return hidden.reshape(embedded.shape) if shared.wanted is None else hidden

    def states_at(self, places: mx.array | None, ids: mx.array, **layout: Any) -> mx.array:
        if places is None or (self.training and self.training_mode.layer_drop):  # It needs rows.
            return super().states_at(places, ids, **layout)
        return self(ids, wanted=places, **layout)

    def head(self, hidden: mx.array) -> mx.array:
        arch = self.architecture
        logits: mx.array = self.embedding.as_linear(hidden) if arch.tied else self.output(hidden)
        return arch.logit_cap * mx.tanh(logits / arch.logit_cap) if arch.logit_cap else logits

    @property
    def head_module(self) -> nn.Module:
        return self.embedding if self.architecture.tied else self.output

    def may_cast(self, name: str) -> bool:
        # A decay rate is raised to a power, and the choice of experts turns on small differences.
        return not name.endswith((".A_log", ".choice_bias", ".global_scale"))

    def new_cache(self) -> Cache:
        dtype = self.embedding(mx.array([0])).dtype  # Never evaluated.
        return Cache([block.attention.new_cache(dtype) for block in self.blocks])

    def matrix_parts(self) -> dict[str, Parts]:
        return self.architecture.matrix_parts()

    def _embed(self, ids: mx.array, positions: Positions) -> mx.array:
        x: mx.array = self.embedding(ids)  # (B, T, C)
        if self.architecture.embedding_scale != 1:
            x = x * self.architecture.embedding_scale
        if self.architecture.rope:
            return x
        places = mx.array(positions)
        if places.ndim < 2:
            places = places.reshape(-1, 1) + mx.arange(ids.shape[1])
        # Padding may lie past the table's end, and MLX does not check indices.
        places = mx.clip(places, 0, self.architecture.context - 1)
        return mx.add(x, self.position_embedding(places))
