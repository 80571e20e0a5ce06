"""Any other architecture, through mlx-lm's class for it.

Those classes go from ids to logits in one call. Ours keep the head apart, so that it runs only
where it is needed. MLX computes nothing that goes unused, so the two halves can be had by
listening in at the head's input.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.architecture import Architecture
from mlxgpt.device.graphs import Graph, bytes_kept_for_backward, graph_of
from mlxgpt.errors import InputError
from mlxgpt.files import read_json
from mlxgpt.metal import Positions, Tree
from mlxgpt.model.linear import EMBEDDING, Embedding, matrix_shape
from mlxgpt.model.lora_layers import unadapted
from mlxgpt.model.network import Network, Trace, flattened, intercepted
from mlxgpt.model.projections import matrix_layers
from mlxgpt.model.recompute import recomputed

_PROBE = 32  # Tokens in a pass that is traced to see how the model works.
_UNSTATED_CONTEXT = 2**15  # A recurrent model has no limit of its own.


def load_through_mlx_lm(folder: Path) -> "MlxLmNetwork":
    kind = read_json(folder / "config.json").get("model_type")
    try:
        from mlx_lm.utils import load_model
    except ImportError:
        raise InputError(
            f"Models of type {kind!r} open through mlx-lm. Install it with "
            "`pip install 'mlxgpt[mlx-lm]'`."
        ) from None
    try:
        with _with_usual_names(folder) as usual:
            model, config = load_model(usual, lazy=True)
    except (ValueError, TypeError, KeyError, FileNotFoundError) as error:
        raise InputError(
            f"mlx-lm cannot open this model of type {kind!r}: {error!s:.300}"
        ) from None
    return MlxLmNetwork(model, config)


@contextmanager
def _with_usual_names(folder: Path) -> Iterator[Path]:
    """mlx-lm reads `model*.safetensors` and no index, so other shards are linked by such names."""
    index = folder / "model.safetensors.index.json"
    has_index = index.is_file() and not (folder / "model.safetensors").is_file()
    shards = sorted(set(read_json(index).get("weight_map", {}).values())) if has_index else []
    if all(name.startswith("model") or not (folder / name).is_file() for name in shards):
        yield folder
        return
    with TemporaryDirectory() as links:  # MLX keeps a file open until its tensors are read.
        for number, name in enumerate(shards):
            Path(links, f"model-{number}.safetensors").symlink_to((folder / name).resolve())
        for path in folder.glob("*.json"):
            Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


class MlxLmNetwork(Network):
    packs = False  # A recurrent state, or a mask that we do not make, would cross examples.
    has_dropout = has_layer_caches = can_export = False

    def __init__(self, model: nn.Module, config: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        for layer in model.modules():
            if type(layer) is nn.Embedding:
                layer.__class__ = Embedding  # Ours adds its gradient up in float32.
        self.eval()
        vocab_size = model(_one_token()).shape[-1]
        self._head_path = self._find_head(vocab_size)
        hidden, logits = self._listen(_one_token(), None)
        self._head_is_last = logits is None
        self.architecture = _dimensions(self, config, vocab_size, hidden.shape[-1])

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.model.layers)

    @property
    def head_module(self) -> nn.Module:
        node: Any = self
        for key in self._head_path.split("."):
            node = node[int(key) if isinstance(node, list) else key]
        layer: nn.Module = node
        return layer

    def new_cache(self) -> list[Any]:
        """The state of one sequence, which each call moves on."""
        from mlx_lm.models.cache import make_prompt_cache

        return list(make_prompt_cache(self.model))

    def __call__(
        self,
        ids: mx.array,
        *,
        documents: mx.array | None = None,
        tree: Tree | None = None,
        positions: Positions | None = None,
        cache: Any = None,
        trace: Trace | None = None,
    ) -> mx.array:
        if any(given is not None for given in (documents, tree, positions, trace)):
            raise InputError(
                f"A {self.architecture.family} model runs through mlx-lm, which does not show "
                "the states of its layers or take packed examples."
            )
        with ExitStack() as stack:
            if self.training:
                # A looped model calls its blocks' parts itself, and keeps their activations.
                count = self.training_mode.recomputed_blocks
                for block in (block for block in self.blocks[:count] if callable(block)):
                    stack.enter_context(intercepted(block, "__call__", _recompute(block)))
            return self._listen(ids, cache)[0]

    def head(self, hidden: mx.array) -> mx.array:
        layer = self.head_module
        logits: mx.array = getattr(layer, _head_method(layer))(hidden)
        if self._head_is_last:
            return logits
        # The model goes on to scale or cap its logits, so ours are slipped in for it to finish.
        with intercepted(layer, _head_method(layer), lambda *_: logits):
            finished: mx.array = self.model(_one_token())
        return finished

    @cached_property
    def loops_over_tokens(self) -> bool:
        short, long = (len(self._training_graph(n).primitives) for n in (_PROBE // 2, _PROBE))
        return long - short >= _PROBE // 2

    def traced_bytes_per_token(self, length: int) -> float:
        if not self.loops_over_tokens:
            return bytes_kept_for_backward(self._training_graph(length)) / length
        # A long loop is slow even to trace. Its backward pass also holds gradients for each token.
        return 1.25 * bytes_kept_for_backward(self._training_graph(_PROBE)) / _PROBE

    def _training_graph(self, length: int) -> Graph:
        was_training = self.training
        self.train()
        for layer in matrix_layers(self).values():
            layer.eval()  # In training ours have custom gradients, which cannot be traced.
        try:
            return graph_of(lambda ids: self._listen(ids, None)[0], mx.zeros((1, length), mx.int32))
        except ValueError:  # It has an operation that MLX cannot describe.
            return Graph([], [], [])
        finally:
            self.train(was_training)

    def may_cast(self, name: str) -> bool:
        predicate = getattr(self.model, "cast_predicate", lambda _: True)
        return not name.endswith(".global_scale") and predicate(name.removeprefix("model."))

    def _listen(self, ids: mx.array, cache: Any) -> tuple[mx.array, mx.array | None]:
        """The head's input, and the model's result unless that is just the head's output."""
        heard: list[mx.array] = []

        def record(project: Callable[[mx.array], mx.array], hidden: mx.array) -> mx.array:
            heard.extend((hidden, project(hidden)))
            return heard[-1]

        layer = self.head_module
        with intercepted(layer, _head_method(layer), record):
            logits = self.model(ids, cache=cache)
        if not heard:
            raise InputError("This model's head is built in a way that mlxgpt cannot train or run.")
        return heard[-2], None if logits is heard[-1] else logits

    def _find_head(self, vocab_size: int) -> str:
        inside = {id(module) for block in self.blocks for module in block.modules()}
        wide = {
            path: layer
            for path, layer in matrix_layers(self).items()
            if id(layer) not in inside and matrix_shape(layer)[0] == vocab_size
        }
        if not wide:
            raise InputError("This model has no head that gives a score to each token.")
        return min(wide, key=lambda path: isinstance(wide[path], EMBEDDING))


def _one_token() -> mx.array:
    return mx.zeros((1, 1), mx.int32)


def _head_method(layer: nn.Module) -> str:
    return "as_linear" if isinstance(unadapted(layer), EMBEDDING) else "__call__"


def _recompute(block: nn.Module) -> Callable[..., Any]:
    def handler(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Any argument may carry a gradient, as the keys that Gemma 4's blocks share do. An object
        # could hide arrays from the checkpoint, so a block that takes one keeps its activations.
        leaves = flattened([args, options]).values()
        is_plain = all(isinstance(leaf, mx.array | int | float | str | None) for leaf in leaves)
        return (recomputed(forward, block) if is_plain else forward)(*args, **options)

    return handler


def _dimensions(
    network: MlxLmNetwork, config: dict[str, Any], vocab_size: int, width: int
) -> Architecture:
    """The shape of a transformer with as many weights, which is what memory plans go by."""
    config = config | config.get("text_config", {})
    heads = config.get("num_attention_heads")
    heads = heads if isinstance(heads, int) and heads > 0 else max(width // 64, 1)
    layers = len(network.blocks)
    weights = sum(
        array.size * (32 // module.bits if name == "weight" and "scales" in module else 1)
        for block in network.blocks
        for module in block.modules()
        for name, array in module.items()
        if isinstance(array, mx.array)
    )
    return Architecture(
        family=config["model_type"],
        vocab_size=vocab_size,
        context=min(int(config.get("max_position_embeddings") or _UNSTATED_CONTEXT), 2**24),
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=max(width // heads, 1),
        mlp_width=min(max((weights // (layers * width) - 4 * width) // 3, width), 2**19),
        tied=isinstance(network.head_module, EMBEDDING),
    )
