"""The loss curve that a run prints at its end, in braille dots."""

import itertools

from rich.text import Text

from mlxgpt.runs.history import Point

_ROWS = 8
_BLANK = 0x2800
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # By row, then column, in a cell.


def loss_curve(training: list[Point], validation: list[Point], width: int) -> Text:
    """Needs two training points. Validation points are drawn as `o`."""
    columns = max(10, min(width, 100) - 10)
    steps, losses = zip(*training, *validation, strict=True)
    first, last, low, high = min(steps), max(steps), min(losses), max(losses)

    def dot(point: Point) -> tuple[int, int]:
        x = (point[0] - first) / (last - first) * (2 * columns - 1)
        return round(x), round((high - point[1]) / (high - low or 1) * (4 * _ROWS - 1))

    cells = [[_BLANK] * columns for _ in range(_ROWS)]
    for (x0, y0), (x1, y1) in itertools.pairwise(map(dot, training)):
        length = max(x1 - x0, abs(y1 - y0), 1)
        for along in range(length + 1):
            x, y = round(x0 + (x1 - x0) * along / length), round(y0 + (y1 - y0) * along / length)
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    for x, y in map(dot, validation):
        cells[y // 4][x // 2] = ord("o")

    labels = {0: f"{high:.3g}", _ROWS - 1: f"{low:.3g}"}
    chart = Text(no_wrap=True)
    for number, row in enumerate(cells):
        chart.append(f"{labels.get(number, ''):>7} │", "dim")
        line = Text("".join(map(chr, row)).replace(chr(_BLANK), " ").rstrip(), "cyan")
        line.highlight_words(["o"], "bold yellow")
        chart.append(line).append("\n")
    legend = "training loss" + (", o validation" if validation else "")
    return chart.append(f"{'':9}{legend}, steps {first:,} to {last:,}", "dim")
