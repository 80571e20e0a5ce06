"""A new model's first weights."""

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlxgpt.architecture import Architecture
from mlxgpt.model.gpt import GPT
from mlxgpt.model.randomness import drawing_from
from mlxgpt.model.trees import flattened


def new_network(architecture: Architecture, seed: int) -> GPT:
    """Whatever writes to the residual stream or the logits starts at zero.

    Each block then begins as the identity and every token as equally likely, so the first steps
    can be large. The MLP's input matrix starts at twice MLX's default, near unit output variance.
    """
    with drawing_from(mx.random.key(seed)):
        network = GPT(architecture)
        weights = flattened(network.parameters())
        zeroed = ("attention.out.weight", "mlp.down.weight", "output.weight")
        changed = {name: mx.zeros_like(x) for name, x in weights.items() if name.endswith(zeroed)}
        changed |= {name: 2 * x for name, x in weights.items() if name.endswith("mlp.up.weight")}
        spread = 0.02 if architecture.tied else 1.0
        changed["embedding.weight"] = spread * mx.random.normal(weights["embedding.weight"].shape)
    network.update(tree_unflatten(changed))
    return network
