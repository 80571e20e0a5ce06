"""The two architectures of the TeachableLLM library (`@genai-fi/nanogpt`)."""

from mlxgpt.architecture import Architecture, Rope
from mlxgpt.errors import InputError

FAMILIES = ("teachable-v1", "teachable-v2")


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
