import mlx.core as mx

from mlxgpt.bench.dispatches import count_bytes, count_dispatches


def test_views_launch_nothing():
    x, w = mx.ones((2, 8)), mx.ones((4, 8))
    mx.eval(x, w)
    assert count_dispatches({"out": [mx.exp(x @ w.T)[:1].reshape(-1)]}) == 2


def test_bytes_of_a_product_and_a_fused_chain():
    x, w = mx.ones((2, 8)), mx.ones((4, 8))
    mx.eval(x, w)
    product, chain = 4 * (16 + 32 + 8), 4 * (8 + 8)
    assert count_bytes(lambda x: mx.sin(mx.exp(x @ w.T)), x) == product + chain


def test_a_lookup_or_an_update_moves_only_its_rows():
    table, index = mx.ones((1000, 8)), mx.array([3], mx.uint32)
    mx.eval(table)
    assert count_bytes(lambda index: table[index], index) == 2 * 32
    assert count_bytes(lambda row: mx.put_along_axis(table, index[None], row, 0), table[:1]) == 64
