"""Which route attention takes on Metal, how `auto` times close calls, and what a plan is told."""

from unittest import mock

import mlx.core as mx
import pytest
from support.kernels import ON_GPU, assert_close, ran_custom, random, random_documents, random_tree

from mlxgpt import metal
from mlxgpt.device import machine
from mlxgpt.metal import timing, verdicts
from mlxgpt.metal.ops import attention, cached_attention, mlx_attention, tiled_attention

LENGTH = 24
MASKS = {
    "causal": {},
    "window": {"window": 5},
    "wide window": {"window": LENGTH},
    "documents": {"documents": random_documents(1, LENGTH)},
    "tree": {"tree": random_tree(1, LENGTH), "window": 5},
    "sinks": {"sinks": random(2)},
    "dropout": {"dropout": 0.1},
}
as_metal = pytest.mark.skipif(machine.backend() == "cuda", reason="These are Metal's routes")


def attend(width=64, length=LENGTH, **options):
    q, kv = random(1, 2, length, width), random(1, 1, length, width, seed=1)
    return metal.attention(q, kv, kv, scale=0.1, **options)


def decode(capacity=64, bits=None):
    q, cache = random(1, 2, 1, 32), random(1, 1, capacity, 32)
    with metal.forward_only():
        if bits:
            stored = metal.quantize_kv(cache, cache, bits)
            return metal.quantized_attention(q, stored, mx.array([40]), bits=bits, scale=0.1)
        return metal.cached_attention(q, cache, cache, mx.array([40]), scale=0.1)


def planned(width=64, **options):
    kinds = {name: name in options for name in ("documents", "tree", "sinks")}
    sizes = {"heads": 2, "kv_heads": 1, "width": width, "scale": 0.1, "length": LENGTH}
    return metal.scores_kept(mx.float32, **sizes, **{**options, **kinds})


@pytest.fixture
def fused():
    """Records the calls of MLX's attention."""
    real = mx.fast.scaled_dot_product_attention
    with mock.patch.object(mx.fast, "scaled_dot_product_attention", wraps=real) as calls:
        yield calls


@pytest.fixture
def race(gpu, monkeypatch):
    """Stands in for the timing. Ours wins unless the test sets `return_value`."""
    monkeypatch.setattr(timing, "_race", mock.Mock(return_value=True))
    return timing._race


@as_metal
@pytest.mark.parametrize("name", MASKS)
def test_training_stores_no_scores_whatever_was_timed(race, fused, name):
    race.return_value = False
    verdicts.Verdicts(wins={"attention small": False, "attention large": False}).save()
    assert planned(**MASKS[name]) == 0
    attend(**MASKS[name])
    if name in ("causal", "wide window"):
        assert (
            fused.call_args.kwargs["mask"] == "causal" and fused.call_args.kwargs["window_size"] < 0
        )
    else:
        assert metal.kernels_used() == {"attention": "metal"} and not fused.called
    assert not race.called


@as_metal
def test_heads_that_mlx_would_not_fuse_take_our_kernel(race):
    assert planned(256) == 0
    attend(256)
    assert ran_custom("attention")


@as_metal
def test_the_plan_counts_scores_wherever_our_kernel_will_not_run(race, spoil, notices):
    assert planned(12) == planned(512, **MASKS["documents"]) == 2
    with metal.using_kernels("builtin"):
        assert [planned(**MASKS[name]) for name in ("causal", "window", "sinks")] == [0, 2, 2]
    spoil("attention_backward_q.metal", "- mean[m]", "+ mean[m]")
    assert planned(**MASKS["documents"]) == 2
    attend(**MASKS["documents"])
    assert not ran_custom("attention") and "attention kernel disagrees" in notices[0]


@pytest.mark.parametrize(("length", "ours"), [(128, False), (136, True)])
def test_on_cuda_cudnn_trains_only_whole_blocks(monkeypatch, length, ours):
    for module in (attention, mlx_attention):
        monkeypatch.setattr(module, "backend", lambda: "cuda")
    monkeypatch.setattr(attention, "run", mock.Mock(return_value=[None]))
    x = random(1, 1, length, 64, dtype=mx.bfloat16)
    metal.attention(x, x, x, scale=0.1)
    assert attention.run.called == ours


def test_a_cpu_keeps_its_scores():
    with mx.stream(mx.cpu):
        assert (planned(), planned(dropout=0.1)) == (1, 2)


@as_metal
def test_with_no_gradient_mlx_takes_windows_and_sinks_itself(race, fused):
    with metal.forward_only(), metal.forward_only(False):  # The outer promise holds.
        attend(window=5, sinks=random(2))
    options = fused.call_args.kwargs
    assert (options["mask"], options["window_size"], options["sinks"].shape) == ("causal", 5, (2,))
    assert not race.called and not verdicts.Verdicts.load().checks


@as_metal
def test_metal_never_trains_on_its_decoding_kernel(gpu, fused):
    """It has no gradient, and MLX picks it for 8 queries or fewer."""
    kv = random(1, 2, 30, 64)
    metal.attention(kv[:, :, :8], kv, kv, scale=0.1)
    assert not fused.called


@as_metal
@pytest.mark.parametrize("ours_wins", [True, False])
def test_a_close_call_is_timed_once_for_each_kind_of_shape(race, ours_wins):
    race.return_value = ours_wins
    for _ in range(2):
        metal.use_kernels("auto")  # As at a later start, which has only the stored results.
        with metal.forward_only():
            for length in (24, 40):
                attend(16, length, documents=random_documents(1, length))
        for capacity in (64, 128, 600, 1000):
            decode(capacity)
        assert ran_custom("attention") == ran_custom("cached_attention") == ours_wins
    timed = [(call.args[0].operation.name, call.args[0].length) for call in race.call_args_list]
    assert timed == [("attention", 256), ("cached_attention", 512), ("cached_attention", 2048)]


def test_nothing_is_timed_where_the_route_is_settled(race):
    race.return_value = False
    decode(bits=8)
    assert ran_custom("cached_attention")
    for choice in ("custom", "builtin"):
        with metal.using_kernels(choice):
            decode()
            assert ran_custom("cached_attention") == (choice == "custom")
    assert not race.called


@pytest.fixture
def real_race(gpu, monkeypatch):
    monkeypatch.setattr(cached_attention, "backend", lambda: "metal")
    monkeypatch.setattr(tiled_attention, "backend", lambda: "metal")
    if not ON_GPU:
        monkeypatch.setattr(timing, "_CALLS", {"large": 1, "small": 2})
        monkeypatch.setattr(timing, "_TRIAL_TURNS", 1)


def test_the_faster_route_wins(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def race(**seconds):
        def taking(method):
            return lambda: clock.append(clock.pop() + seconds[method])

        contenders = {method: taking(method) for method in seconds}
        monkeypatch.setattr(timing, "_contenders", lambda *_, **__: (contenders, 1))
        clock[0] = 0.0
        return timing._race(None), clock[0]

    assert race(builtin=0.002, custom=0.001)[0] and not race(builtin=0.001, custom=0.002)[0]
    assert race(builtin=0.4, custom=0.3)[1] < 2  # A slow chip gets fewer turns.


@pytest.mark.parametrize("transform", [mx.compile, mx.grad, lambda f: mx.compile(mx.grad(f))])
def test_a_trial_can_run_while_a_function_is_traced(real_race, transform):
    def step(x):
        with metal.forward_only():
            packed = attend(16, documents=MASKS["documents"]["documents"])
        return x * mx.stop_gradient(decode().sum() + packed.sum())

    mx.random.seed(1)
    draw = mx.random.uniform()
    mx.random.seed(1)
    found = transform(step)(mx.array(1.0))
    assert len(verdicts.Verdicts.load().wins) == 2
    assert mx.random.uniform() == draw
    with metal.using_kernels("builtin"):
        assert_close(found, step(mx.array(1.0)), 1e-2)
