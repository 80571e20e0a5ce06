"""What the Launch screen says of a run before it starts: how its data reads, and its estimate."""

import math
from typing import TYPE_CHECKING

from textual.content import Content
from textual.style import Style

from mlxgpt.data.example import AmbiguousData, Conversation, Example, Message
from mlxgpt.terminal import counted, format_bytes, format_count
from mlxgpt.tui.widgets.text import MUTED, facts, plain

if TYPE_CHECKING:
    from mlxgpt.data.summary import DataSummary
    from mlxgpt.training.memory import Estimate

_SHOWN_CHARACTERS = 1200
_SHOWN_MESSAGES = 6
# Each with its seconds, and the most that it is used for.
_UNITS = (("minute", 60, 3600), ("hour", 3600, 48 * 3600), ("day", 86_400, math.inf))
_ROLE_STYLES = {"user": "bold $primary", "assistant": "bold $accent"}


def describe_data(summary: "DataSummary", notices: list[str]) -> Content:
    counts = {
        "conversation": summary.conversations,
        "preference pair": summary.feedback.pairs,
        "bad answer": summary.feedback.thumbs_down,
        "document": summary.documents,
        "character": summary.characters.total,
        "duplicate": summary.duplicates,
    }
    found = (f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    heading = [plain(" · ".join(found), "bold")]
    heading += [plain(f"▲ {sentence}", "$warning") for sentence in (*notices, *summary.skipped)]
    return Content("\n\n").join([Content("\n").join(heading), *map(_example, summary.samples)])


def describe_refusal(error: Exception) -> Content:
    """A click on the flags for one of the choices runs the screen's `add_flags` action."""
    if not isinstance(error, AmbiguousData):
        return plain(f"✗ {error}", "$error")
    parts = []  # The flags come first, so that a long message cannot push them out of sight.
    for number, (purpose, flags) in enumerate(error.choices.items()):
        link = Style.from_meta({"@click": f"screen.add_flags({number})"})
        parts.append(plain(f"To {purpose}:\n") + plain(flags, "$accent").stylize(link))
    parts.append(plain(f"✗ {error.hinted_problem}", "$error"))
    if error.choices:
        parts.append(plain("Click the flags, or press ctrl+k to choose.", MUTED))
    elif error.columns:
        parts.append(plain("Press ctrl+k to pick the columns.", MUTED))
    return Content("\n").join(parts)


def _example(example: Example) -> Content:
    if not isinstance(example, Conversation):
        return plain(_shortened(example.text), MUTED)
    return Content("\n").join(map(_message, example.messages[:_SHOWN_MESSAGES]))


def _message(message: Message) -> Content:
    shown = plain(f"{message['role']} ", _ROLE_STYLES.get(message["role"], f"bold {MUTED}"))
    if message.get("weight") == 0:
        shown += plain("(not learned) ", MUTED)
    if reasoning := message.get("reasoning_content"):
        shown += plain(f"{_shortened(reasoning)}\n", f"italic {MUTED}")
    calls = (f" calls {call['function']['name']}" for call in message.get("tool_calls", ()))
    return shown + plain(_shortened(message["content"] + "".join(calls)))


def _shortened(text: str) -> str:
    return text[:_SHOWN_CHARACTERS].strip() + "…" * (len(text) > _SHOWN_CHARACTERS)


def describe_estimate(estimate: "Estimate", download_bytes: int, notices: list[str]) -> Content:
    memory = estimate.memory
    parameters = format_count(memory.parameters)
    if memory.trainable_parameters < memory.parameters:
        parameters += f", {format_count(memory.trainable_parameters)} trained"
    rows = {
        "Time": _roughly(estimate.seconds),
        **({"Download": format_bytes(download_bytes)} if download_bytes else {}),
        "Memory": f"{format_bytes(memory.estimated_bytes)} of {format_bytes(memory.limit_bytes)}",
        "Steps": f"{estimate.steps:,}" if estimate.steps else "as many as fit",
        "Parameters": parameters,
    }
    notes = [plain(f"▲ {note}", "$warning") for note in (*notices, *memory.notes)]
    return Content("\n").join([facts(rows.items()), *notes, plain(estimate.description, MUTED)])


def _roughly(seconds: float | None) -> str:
    if seconds is None:
        return "known once it runs"
    if seconds < 50:
        return "under a minute"
    count, unit = next((seconds / size, unit) for unit, size, most in _UNITS if seconds < most)
    return f"about {counted(round(count) if count < 12 else int(float(f'{count:.1g}')), unit)}"
