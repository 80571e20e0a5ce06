"""Takes nodes out of a decoding step's graph, since a GPU waits on the host for each."""

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.machine import backend
from mlxgpt.model.linear import Linear


def streamline(network: nn.Module) -> None:
    """Only for a network whose weights will not change."""
    for module in network.modules():
        for name, layer in list(module.items()):
            if type(layer) in (nn.Linear, Linear):
                module[name] = _FixedLinear(layer)
    mx.eval(network.state)


class _FixedLinear(nn.Module):
    """Spares a transpose, and a lone row two reshapes. The views share the layer's memory."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        lead = () if isinstance(layer, Linear) else (None,)  # Our model's tokens come as rows.
        self.matrix = layer.weight.T[(*lead, ...)]
        self.bias = layer.bias[(*lead, None)] if "bias" in layer else None

    def __call__(self, x: mx.array) -> mx.array:
        if x.shape[:-2] != self.matrix.shape[:-2]:
            return self.layer(x)
        if self.bias is None:
            return x @ self.matrix
        if backend() == "cuda":  # Its fused form takes longer to launch than these two.
            return x @ self.matrix + self.bias
        return mx.addmm(self.bias, x, self.matrix)
