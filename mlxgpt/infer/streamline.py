"""Takes nodes out of a decoding step's graph, since a GPU waits on the host for each."""

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.machine import backend


def streamline(network: nn.Module) -> None:
    """Only for a network whose weights will not change."""
    for module in network.modules():
        for name, layer in list(module.items()):
            if type(layer) is nn.Linear:
                module[name] = _FixedLinear(layer)
    mx.eval(network.state)


class _FixedLinear(nn.Module):
    """Spares a lone row a transpose and two reshapes. The views share the layer's memory."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.matrix = layer.weight.T[None]
        self.bias = layer.bias[None, None] if "bias" in layer else None

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim != 3 or x.shape[0] != 1:
            return self.layer(x)
        if self.bias is None:
            return x @ self.matrix
        if backend() == "cuda":  # Its fused form takes longer to launch than these two.
            return x @ self.matrix + self.bias
        return mx.addmm(self.bias, x, self.matrix)
