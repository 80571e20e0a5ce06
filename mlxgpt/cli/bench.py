"""`mlxgpt bench`"""

from typing import Any

from rich.table import Table

from mlxgpt.cli.flags import (
    Json,
    Switch,
)
from mlxgpt.cli.output import print_json, print_table, stderr, stdout
from mlxgpt.errors import MlxgptError
from mlxgpt.terminal import format_bytes, format_count, one_line

_CAPTION = (
    "Medians, ± half the range where there are repeats. A ratio above 1 favours mlxgpt. Most "
    "models have a published shape and random weights. Bytes a token are the weights and cache "
    "that must be read. The peak is this machine's measured arithmetic or bandwidth, whichever "
    "the work is nearer to."
)


def bench(
    *areas: str,
    quick: Switch = False,
    json: Json = False,
) -> None:
    """Measure speed on this machine, beside peers.

    Parameters
    ----------
    areas
        Any of kernels, train, finetune, objectives, generate, decode, predict, serve and tui. All
        by default. kernels and decode need a GPU.
    quick
        Use small sizes and few repeats.
    """
    from mlxgpt.bench.suite import run_benchmarks

    report = run_benchmarks(areas, quick, on_row=_announce)
    if json:
        print_json(report)
    elif report["results"]:
        stdout.print(", ".join(_machine_facts(report["machine"])), soft_wrap=True)
        print_table(_table(report["results"]))
    if report["failures"]:
        causes = (f"the {area} benchmark failed: {why}" for area, why in report["failures"].items())
        raise MlxgptError("; ".join(causes))


def _announce(row: dict[str, Any]) -> None:
    """Rows appear as they come, so that a long benchmark cut short still leaves figures."""
    stderr.print(" | ".join(filter(None, _cells(row))), soft_wrap=True, style="dim")


def _machine_facts(machine: dict[str, Any]) -> list[str]:
    return [
        machine["device"],
        f"{format_bytes(machine['memory_limit_bytes'])} usable",
        machine["system"],
        *(f"{name} {version}" for name, version in machine["versions"].items()),
    ]


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, caption=_CAPTION, caption_justify="left")
    for heading in ("Area", "Work", "mlxgpt", "Peer", "Ratio"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*_cells(row))
    return table


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        row["area"],
        one_line(row["name"]) + (f" ({one_line(row['note'])})" if row["note"] else ""),
        _figure(row["ours"], row["unit"]) + _cost(row),
        f"{row['peer']}: {_figure(row['theirs'], row['unit'])}" if row["peer"] else "",
        f"{row['ratio']:.2f}x" if row["ratio"] else "",
    )


def _cost(row: dict[str, Any]) -> str:
    if not row["share_of_peak"]:
        return ""
    work = f"{format_count(row['flop_per_token'])} FLOP and {format_bytes(row['bytes_per_token'])}"
    return f" ({work} a token; {row['share_of_peak']:.0%} of peak)"


def _figure(spread: dict[str, float] | None, unit: str) -> str:
    if spread is None:
        return ""
    median = spread["median"]
    text = format_bytes(median) if unit == "bytes" else f"{format_count(median)} {unit}"
    if spread["repeats"] > 1 and median:
        text += f" ±{(spread['max'] - spread['min']) / 2 / abs(median):.0%}"
    return text
