"""The matrices that an adapter can change, under the names that users and files know them by."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import mlx.nn as nn

from mlxgpt.architecture import Architecture
from mlxgpt.errors import InputError
from mlxgpt.model.gpt import GPT
from mlxgpt.model.lora_layers import LowRank, unadapted
from mlxgpt.model.matrices import EMBEDDING, LINEAR, matrix_shape
from mlxgpt.model.network import Network

# These publish q, k and v (and gate and up) as one matrix, so their adapters do too.
_FUSED_FAMILIES = ("gpt2", "phi3", "teachable-v1", "teachable-v2")


@dataclass(frozen=True, slots=True)
class Projection:
    """Some rows of the matrix in the layer at `path`."""

    name: str
    path: str
    rows: slice
    inputs: int
    block: int | None

    @property
    def outputs(self) -> int:
        return int(self.rows.stop - self.rows.start)


def projections(network: Network) -> dict[str, Projection]:
    block_of = {id(m): n for n, block in enumerate(network.blocks) for m in block.modules()}
    found = {}
    for path, layer in matrix_layers(network).items():
        rows, inputs = matrix_shape(unadapted(layer))
        parts = _parts(path, rows, network.architecture) if isinstance(network, GPT) else None
        start = 0
        for name, count in (parts or {path: rows}).items():
            span = slice(start, start + count)
            found[name] = Projection(name, path, span, inputs, block_of.get(id(layer)))
            start += count
    return found


def matrix_layers(network: Network) -> dict[str, nn.Module]:
    """Every linear layer and embedding by its path, adapted or not."""
    return dict(_walk(network, ""))


def select_projections(
    network: Network, globs: Sequence[str], last_blocks: int | None = None
) -> list[Projection]:
    """A glob matches a whole name or its end. With none, every matrix in the blocks is taken."""
    first = max(0, len(network.blocks) - last_blocks) if last_blocks else 0
    offered = [p for p in projections(network).values() if p.block is None or p.block >= first]
    for glob in globs:
        if not any(matches(p.name, glob) for p in offered):
            endings = ", ".join(dict.fromkeys(p.name.rpartition(".")[2] for p in offered))
            raise InputError(f"The target {glob!r} matches no matrix. This model has: {endings}.")
    if not globs:
        return [p for p in offered if p.block is not None]
    return [p for p in offered if any(matches(p.name, glob) for glob in globs)]


def matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _walk(node: object, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(node, (LowRank, *LINEAR, *EMBEDDING)):
        yield path, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk(child, f"{path}.{key}" if path else str(key))


def _parts(path: str, rows: int, architecture: Architecture) -> dict[str, int] | None:
    parent, _, name = path.rpartition(".")
    fused = architecture.family in _FUSED_FAMILIES
    if name == "qkv" and not fused:
        return {f"{parent}.{p}": n for p, n in zip("qkv", architecture.qkv_widths, strict=True)}
    if name == "up" and architecture.gated:
        if fused:
            return {f"{parent}.gate_up": rows}
        return {f"{parent}.gate": rows // 2, f"{parent}.up": rows // 2}
    return None
