import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlxgpt.architecture import Architecture, Rope
from mlxgpt.model import loss
from mlxgpt.model.gpt import GPT

SIZE = {"vocab_size": 37, "context": 16, "layers": 1, "width": 16, "mlp_width": 32}
HEADS = {"heads": 2, "kv_heads": 1, "head_dim": 8, "rope": Rope(dims=8)}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("rows", [5, 100])
def test_the_chunked_loss_and_its_gradients_match_mlx(tied, smoothing, rows, monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda _: rows)
    mx.random.seed(0)
    network = GPT(Architecture(family="llama", tied=tied, activation="relu2", **SIZE, **HEADS))
    ids, targets = mx.random.randint(0, 37, (2, 12)), mx.random.randint(-9, 37, (24,))

    def ours():
        return loss.training_loss(
            network, network(ids).flatten(0, 1), targets, mx.array(0.1), smoothing
        )

    def plain():
        logits = network.head(network(ids).flatten(0, 1))
        each = nn.losses.cross_entropy(logits, mx.maximum(targets, 0), label_smoothing=smoothing)
        return (each * (targets >= 0)).sum() * 0.1

    found, expected = (dict(tree_flatten(nn.value_and_grad(network, f)())) for f in (ours, plain))
    for name, value in expected.items():
        assert mx.allclose(found[name], value, atol=2e-3, rtol=1e-3), name
    if not smoothing:
        hidden = network(ids).flatten(0, 1)
        total, correct = loss.score(network, hidden, targets)
        assert mx.allclose(total * 0.1, expected["0"], rtol=1e-3)
        assert correct == (network.head(hidden).argmax(-1) == targets).sum()
