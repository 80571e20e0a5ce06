import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxgpt.tui.widgets.chart import Chart
from mlxgpt.tui.widgets.plot import Canvas, Curve, Scale, clipped, smoothed


def test_a_diagonal_is_drawn_in_the_dots_that_unicode_names():
    canvas = Canvas(2, 1, Scale(0, 3), Scale(0, 3))
    canvas.line([(0, 0), (3, 3)], "red")
    drawn = "".join(character for _, (character, _) in sorted(canvas.rows[0].items()))
    assert drawn == "\N{BRAILLE PATTERN DOTS-67}\N{BRAILLE PATTERN DOTS-24}"


def test_one_spike_among_many_points_reaches_the_top_row():
    canvas = Canvas(20, 5, Scale(0, 10_000), Scale(0, 1))
    canvas.line([(x, x == 7_000) for x in range(10_000)], "red")
    assert list(canvas.rows[0]) == [canvas.column(7_000)]


def test_smoothing_is_a_centred_mean():
    values = np.random.default_rng(0).normal(size=50)
    ours = [y for _, y in smoothed(list(enumerate(values)), 2)]
    assert ours[4:-2] == pytest.approx(np.convolve(values, np.ones(5) / 5, "valid")[2:])


def test_a_line_is_cut_where_it_leaves_the_view():
    assert clipped([(0, 0), (10, 20)], 2, 3) == [(2, 4), (3, 6)]


def test_a_log_scale_spaces_decades_evenly():
    scale = Scale(0.1, 100, log=True)
    assert [scale.fraction(value) for value in (1, 10)] == pytest.approx([1 / 3, 2 / 3])
    assert scale.ticks(5) == [0.1, 1, 10, 100]


@given(
    st.lists(st.floats(width=32), max_size=30), st.booleans(), st.integers(0, 40), st.integers(0, 9)
)
def test_any_values_draw_at_any_size(values, log, width, height):
    chart = Chart()
    chart.log_axis = log
    chart.curves = [Curve("a", list(enumerate(values)), "primary", noisy=True)]
    assert len(list(chart.paint(width, height))) <= max(height, 1)
