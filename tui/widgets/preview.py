"""The launch form's two panels: how the data was read, and what the run will take."""

from typing import TYPE_CHECKING

from textual.content import Content

from mlxgpt.data.example import Conversation, Example
from mlxgpt.terminal import format_bytes, format_count
from mlxgpt.tui.widgets.text import MUTED, facts, plain

if TYPE_CHECKING:
    from mlxgpt.data.summary import DataSummary
    from mlxgpt.training.memory import Estimate

_SHOWN_CHARACTERS = 1200
_SHOWN_MESSAGES = 6
_ROLE_STYLES = {"user": "bold $primary", "assistant": "bold $accent"}


def describe_data(summary: "DataSummary") -> Content:
    counts = {
        "conversation": summary.conversations,
        "document": summary.documents,
        "character": summary.characters.total,
        "duplicate": summary.duplicates,
    }
    found = (f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    heading = [plain(" · ".join(found), "bold")]
    heading += [plain(f"▲ {sentence}", "$warning") for sentence in summary.skipped]
    return Content("\n\n").join([Content("\n").join(heading), *map(_example, summary.samples)])


def _example(example: Example) -> Content:
    if not isinstance(example, Conversation):
        return plain(_shortened(example.text), MUTED)
    return Content("\n").join(
        plain(f"{message['role']} ", _ROLE_STYLES.get(message["role"], f"bold {MUTED}"))
        + plain(_shortened(message["content"]))
        for message in example.messages[:_SHOWN_MESSAGES]
    )


def _shortened(text: str) -> str:
    return text[:_SHOWN_CHARACTERS].strip() + "…" * (len(text) > _SHOWN_CHARACTERS)


def describe_estimate(estimate: "Estimate", notices: list[str]) -> Content:
    memory = estimate.memory
    parameters = format_count(memory.parameters)
    if memory.trainable_parameters < memory.parameters:
        parameters += f", {format_count(memory.trainable_parameters)} trained"
    rows = {
        "Parameters": parameters,
        "Memory": f"{format_bytes(memory.estimated_bytes)} of {format_bytes(memory.limit_bytes)}",
        "Steps": f"{estimate.steps:,}" if estimate.steps else "as many as fit the time",
    }
    notes = [plain(f"▲ {note}", "$warning") for note in (*notices, *memory.notes)]
    return Content("\n").join([facts(rows.items()), plain(estimate.description, MUTED), *notes])
