"""What the one model definition needs to know to be any supported model."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Rope(_Frozen):
    """Rotary positions: pair j turns by `position * base ** (-2j / dims) / stretch[j]`."""

    dims: int = Field(ge=2, multiple_of=2)  # Leading dimensions of a head that rotate.
    base: float = Field(10_000.0, gt=0)
    adjacent: bool = False  # Pairs are (2j, 2j + 1), not (j, j + dims / 2).
    stretch: tuple[float, ...] | None = None
    magnitude: float = 1.0  # Multiplies the rotated dimensions.

    def frequencies(self) -> tuple[float, ...]:
        stretch = self.stretch or (1.0,) * (self.dims // 2)
        return tuple(self.base ** (-2 * j / self.dims) / by for j, by in enumerate(stretch))

    @model_validator(mode="after")
    def _one_stretch_per_pair(self) -> Self:
        if self.stretch and (len(self.stretch) != self.dims // 2 or min(self.stretch) <= 0):
            raise ValueError(f"RoPE scaling needs {self.dims // 2} positive factors")
        return self


class Architecture(_Frozen):
    """Upper bounds lie far above real models, so that a hostile config allocates nothing."""

    family: str  # The name that exports use: a transformers `model_type`, or teachable-v1/-v2.
    vocab_size: int = Field(ge=1, le=2**22)
    context: int = Field(ge=1, le=2**24)
    layers: int = Field(ge=1, le=1024)
    width: int = Field(ge=1, le=2**16)
    heads: int = Field(ge=1, le=1024)
    kv_heads: int = Field(ge=1, le=1024)
    head_dim: int = Field(ge=1, le=2048)
    mlp_width: int = Field(ge=1, le=2**19)

    activation: Activation = "silu"
    gated: bool = True
    norm: Literal["rms", "rms_no_gain", "layer"] = "rms"
    norm_eps: float = Field(1e-6, ge=0)
    qk_norm: Literal["rms", "rms_no_gain"] | None = None
    sandwich_norm: bool = False  # Attention's and the MLP's outputs are normed too.
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False  # The embedding is also the head.
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None is 1 / sqrt(head_dim).

    rope: Rope | None = None  # None is a learned table of positions.
    window: int | None = Field(None, ge=1)  # Keys seen by a query, its own included.
    window_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None  # Replaces `rope` in the windowed layers.

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        keys = self.kv_heads * self.head_dim
        return self.heads * self.head_dim, keys, keys

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.window_layers else None

    def rope_of(self, layer: int) -> Rope | None:
        return self.window_rope if self.window_rope and layer in self.window_layers else self.rope

    @property
    def block_parameters(self) -> int:
        """Entries in the blocks' matrices, which set the arithmetic done per token."""
        attention = sum(self.qkv_widths) + self.qkv_widths[0]
        return self.layers * self.width * (attention + (2 + self.gated) * self.mlp_width)

    @property
    def parameters(self) -> int:
        """Entries in all matrices; gains and biases add well under a percent."""
        rows = self.vocab_size * (1 if self.tied else 2) + (0 if self.rope else self.context)
        return self.block_parameters + rows * self.width

    @model_validator(mode="after")
    def _dimensions_agree(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key/value heads")
        if any(rope and rope.dims > self.head_dim for rope in (self.rope, self.window_rope)):
            raise ValueError(f"RoPE is wider than a head of {self.head_dim}")
        return self
