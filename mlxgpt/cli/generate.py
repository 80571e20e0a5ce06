"""`mlxgpt generate`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.text import Text

from mlxgpt.cli.model_options import ModelOptions, SamplingOptions, Switch, read_prompt
from mlxgpt.cli.output import print_json, stdout
from mlxgpt.terminal import printable

if TYPE_CHECKING:
    from mlxgpt.infer.chat import Chat


def generate(
    model: str,
    prompt: str | None = None,
    *,
    system: str | None = None,
    raw: Switch = False,
    draft: str | None = None,
    json: Switch = False,
    sampling: SamplingOptions = None,
    opening: ModelOptions | None = None,
) -> None:
    """Continue a prompt, or answer it.

    Parameters
    ----------
    model
        A run, a model folder, a hub name or a TeachableLLM zip.
    prompt
        Read from standard input if that is piped.
    system
        A system message, for a chat model.
    raw
        Continue the prompt as it is, with no chat template.
    draft
        A smaller model with the same tokenizer, whose guesses speed this one up.
    json
        Print one JSON object.
    """
    text = read_prompt(prompt)
    opened = (opening or ModelOptions()).load(model, draft)
    raw = raw or not (system or opened.is_chat)
    if raw and stdout.is_terminal and not json:
        stdout.print(Text(printable(text), "dim"), end="", soft_wrap=True)
    answer(opened.chat(system, raw=raw, **dict(sampling or {})), text, json)


def answer(conversation: "Chat", text: str, json: bool) -> None:
    if json:
        conversation.send(text)
        print_json(conversation.last and conversation.last.report())
    else:
        _show(conversation.stream(text))


def _show(pieces: Iterable[str]) -> None:
    """Print text as it comes, and end its last line however it stops."""
    last = ""
    try:
        for last in pieces:
            sys.stdout.write(printable(last))
            sys.stdout.flush()
    finally:
        if not last.endswith("\n"):
            sys.stdout.write("\n")
