import mlx.core as mx
import numpy as np
import pytest
from support.kernels import (
    DTYPES,
    assert_close,
    assert_like_torch,
    random,
    rotation_of,
    torch_norm,
    torch_rope,
)

from mlxgpt import metal

F32, F16, BF16 = DTYPES
BATCH, TOKENS = 2, 9
PER_TOKEN = np.random.default_rng(0).integers(0, 60, (BATCH, TOKENS), dtype=np.int32)
POSITIONS = {
    "offset": (7, np.tile(7 + np.arange(TOKENS), (BATCH, 1))),
    "0-d offset": (mx.array(3), np.tile(3 + np.arange(TOKENS), (BATCH, 1))),
    "row offsets": (mx.array([2, 40]), np.array([[2], [40]]) + np.arange(TOKENS)),
    "per token": (mx.array(PER_TOKEN), PER_TOKEN),
}
# Head width, rotation, dtype.
HEADS = [(64, rotation_of(64), dtype) for dtype in DTYPES] + [
    (64, rotation_of(64, adjacent=True), BF16),
    (80, rotation_of(32, magnitude=1.2), F16),
    (7, rotation_of(6, adjacent=True), F32),
    (7, rotation_of(6), BF16),
    (8, rotation_of(4, adjacent=True), F32),
    (264, rotation_of(256), F32),
]


def torch_split(qkv, q_gain=None, k_gain=None, *, heads, kv_heads, rotation, places, normed):
    by_head = qkv.unflatten(2, (heads + 2 * kv_heads, -1)).transpose(1, 2)
    q, k, v = by_head.split([heads, kv_heads, kv_heads], dim=1)
    if normed:
        q, k = torch_norm(q, q_gain), torch_norm(k, k_gain)
    if rotation:
        q, k = torch_rope(q, rotation, places), torch_rope(k, rotation, places)
    return q, k, v


def check_split(width, rotation, dtype, *, kind="offset", norm="gains", heads=(4, 2), shape=None):
    positions, places = POSITIONS[kind]
    if shape:
        positions, places = 0, np.tile(np.arange(shape[1]), (shape[0], 1))
    qkv = random(*(shape or (BATCH, TOKENS)), (heads[0] + 2 * heads[1]) * width, dtype=dtype)
    gains = [random(width, seed=n) for n in (1, 2)] if norm == "gains" else []

    def ours(qkv, q_gain=None, k_gain=None):
        options = {"norm_eps": 1e-5 if norm else None, "q_gain": q_gain, "k_gain": k_gain}
        return metal.split_qkv(qkv, *heads, rotation=rotation, positions=positions, **options)

    def theirs(*xs):
        counts = {"heads": heads[0], "kv_heads": heads[1]}
        return torch_split(*xs, **counts, rotation=rotation, places=places, normed=norm)

    assert_like_torch(ours, theirs, qkv, *gains)


def check_rope(x, rotation, positions, places):
    assert_like_torch(
        lambda x: metal.rope(x, rotation, positions), lambda x: torch_rope(x, rotation, places), x
    )


@pytest.mark.parametrize(("width", "rotation", "dtype"), HEADS)
def test_rope(either, width, rotation, dtype):
    check_rope(random(BATCH, 3, TOKENS, width, dtype=dtype), rotation, *POSITIONS["offset"])


@pytest.mark.parametrize("kind", POSITIONS)
def test_each_kind_of_positions(either, kind):
    check_rope(random(BATCH, 3, TOKENS, 64), rotation_of(64), *POSITIONS[kind])
    check_split(64, rotation_of(64), F32, kind=kind)


def test_rope_of_one_pair_and_of_views(either):
    check_rope(random(1, 1, 1, 2), rotation_of(2), 5, [[5]])
    for x in (
        random(BATCH, TOKENS, 3, 64).swapaxes(1, 2),
        random(BATCH, 3, 64, TOKENS).swapaxes(2, 3),
    ):
        check_rope(x, rotation_of(64), *POSITIONS["offset"])


@pytest.mark.parametrize(("width", "rotation", "dtype"), [HEADS[0], *HEADS[4:8]])
def test_one_token_as_in_decoding(either, width, rotation, dtype):
    check_rope(random(BATCH, 3, 1, width, dtype=dtype), rotation, 30, [[30]] * BATCH)
    check_split(width, rotation, dtype, shape=(BATCH, 1))


def test_forward_only_gives_the_same_results(custom):
    qkv, options = random(BATCH, TOKENS, 8 * 16, dtype=BF16), {"rotation": rotation_of(16)}
    with metal.forward_only():
        found = metal.split_qkv(qkv, 4, 2, **options)
    for pair in zip(found, metal.split_qkv(qkv, 4, 2, **options), strict=True):
        assert_close(*pair, 0)


def test_far_positions_lose_nothing_to_the_fast_sine(custom):
    x, rotation = random(1, 1, 4, 2), metal.Rotation((1.0,))  # Whole angles are exact in float32.
    check_rope(x, rotation, 1_000_000, [1_000_000 + np.arange(4)])


@pytest.mark.parametrize(("width", "rotation", "dtype"), HEADS)
def test_split_with_norm_gains_and_rope(either, width, rotation, dtype):
    check_split(width, rotation, dtype)


@pytest.mark.parametrize(
    ("rotation", "norm"), [(rotation_of(16), None), (rotation_of(16), "plain"), (None, "gains")]
)
def test_split_with_steps_left_out(either, rotation, norm):
    check_split(16, rotation, BF16, norm=norm)


def test_split_of_one_tiny_token(either):
    check_split(2, rotation_of(2), F32, heads=(1, 1), shape=(1, 1))


def test_split_with_teams_that_take_several_tokens(either):
    check_split(7, rotation_of(6), F32, shape=(25, 41))


def test_split_takes_gradients_that_are_transposed_or_absent(custom):
    qkv, weights = random(BATCH, TOKENS, 8 * 64), random(BATCH, 2, 64, TOKENS, seed=3)
    gains = {"q_gain": random(64, seed=1), "k_gain": random(64, seed=2)}

    def gradient(choice):
        metal.use_kernels(choice)
        split = lambda x: metal.split_qkv(x, 4, 2, rotation=rotation_of(64), norm_eps=1e-5, **gains)  # noqa: E731
        return mx.grad(lambda x: (split(x)[1].swapaxes(2, 3) * weights).sum())(qkv)

    wanted = gradient("builtin")
    assert_close(gradient("custom"), wanted, 1e-4)
