"""A whole small model takes the same steps on our kernels as on MLX's ops."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support.kernels import ON_GPU, ran_custom, random_documents

from mlxgpt import metal
from mlxgpt.architecture import Architecture, Rope
from mlxgpt.device import machine
from mlxgpt.model.gpt import GPT
from mlxgpt.model.network import TrainingMode

ARCHITECTURE = Architecture(
    **{"family": "qwen3", "vocab_size": 16, "context": 24, "layers": 2, "width": 40},
    **{"heads": 4, "kv_heads": 2, "head_dim": 16, "mlp_width": 48},
    qk_norm="rms",
    rope=Rope(dims=16),
)
IDS = (mx.arange(50).reshape(2, 25) * 7) % 16


def losses_of_training(choice, dtype, mode, documents):
    metal.use_kernels(choice)
    mx.random.seed(0)
    network, optimizer = GPT(ARCHITECTURE), optim.SGD(0.3)
    network.set_dtype(dtype)
    network.train()
    network.training_mode = mode

    def loss():
        logits = network.head(network(IDS[:, :-1], documents=documents)).astype(mx.float32)
        return nn.losses.cross_entropy(logits, IDS[:, 1:], reduction="mean")

    def step():
        value, gradients = nn.value_and_grad(network, loss)()
        optimizer.update(network, gradients)
        return value

    optimizer.init(network.trainable_parameters())
    state = [network.state, optimizer.state, mx.random.state]
    step = machine.compiled(step, inputs=state, outputs=state)
    return [step().item() for _ in range(5)]


@pytest.mark.parametrize(
    ("dtype", "mode", "packed"),
    [
        (mx.float32, TrainingMode(), True),
        (mx.float32, TrainingMode(dropout=0.1, attention_dropout=0.1, recomputed_blocks=2), False),
        (mx.bfloat16, TrainingMode(), True),
    ],
)
def test_training(gpu, dtype, mode, packed):
    documents = random_documents(2, 24) if packed else None
    wanted = losses_of_training("builtin", dtype, mode, documents)
    found = losses_of_training("custom", dtype, mode, documents)
    assert all(map(ran_custom, ("rms_norm", "add_rms_norm", "split_qkv", "gate", "attention")))
    exact = dtype == mx.float32
    assert found == pytest.approx(wanted, abs=0.05 if not exact else 5e-3 if ON_GPU else 1e-4)
    assert found[-1] < 0.7 * found[0]
