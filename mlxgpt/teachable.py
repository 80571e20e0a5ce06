"""The two architectures of the TeachableLLM library (`@genai-fi/nanogpt`)."""

from mlxgpt.architecture import Architecture, Rope
from mlxgpt.errors import InputError

# Our name for each, and the library's.
FAMILIES = {"teachable-v1": "GenAI_NanoGPT_v1", "teachable-v2": "GenAI_NanoGPT_v2"}
FILE_VERSION = 2
EMBEDDING = "token_embedding"
_BLOCK_MATRICES = {
    "cAttn": "attention.qkv",
    "cProj": "attention.out",
    "mlpHidden": "mlp.up",
    "mlpOut": "mlp.down",
}
_BLOCK_GAINS = {"rms1": "attention_norm", "rms2": "mlp_norm"}


def teachable_architecture(
    family: str,
    *,
    vocab_size: int,
    context: int,
    layers: int,
    width: int,
    heads: int,
    mlp_width: int | None = None,
) -> Architecture:
    """V1 has GELU and norm gains. V2 has squared ReLU, normed queries and keys, and no gains."""
    if heads < 1 or width < 1 or width % (2 * heads):
        raise InputError(f"a width of {width} does not split into {heads} heads of even size")
    first = family == "teachable-v1"
    return Architecture(
        family=family,
        vocab_size=vocab_size,
        context=context,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=4 * width if mlp_width is None else mlp_width,
        activation="gelu_tanh" if first else "relu2",
        gated=False,
        norm="rms" if first else "rms_no_gain",
        norm_eps=1e-8,
        # The library norms after RoPE. With no gain the order is free: rotation keeps lengths.
        qk_norm=None if first else "rms_no_gain",
        tied=True,
        rope=Rope(dims=width // heads, adjacent=True),
    )


def tensor_names(architecture: Architecture) -> dict[str, str]:
    """Our module for each of the library's tensors. It stores a block's matrices as [in, out]."""
    has_gains = architecture.norm == "rms"
    parts = _BLOCK_MATRICES | (_BLOCK_GAINS if has_gains else {})
    names = {EMBEDDING: "embedding"} | ({"final_rms_norm": "norm"} if has_gains else {})
    for layer in range(architecture.layers):
        names |= {f"block_{layer}_{name}": f"blocks.{layer}.{path}" for name, path in parts.items()}
    return names
