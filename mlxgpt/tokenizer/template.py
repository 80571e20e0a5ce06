"""Rendering a chat template with the names and settings that transformers gives it."""

import json
import time
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from mlxgpt import limits
from mlxgpt.errors import InputError
from mlxgpt.tokenizer.sandbox import MeteredEnvironment


class ChatTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > limits.MAX_TEMPLATE_CHARACTERS:
            raise InputError(
                f"the chat template is over {limits.MAX_TEMPLATE_CHARACTERS:,} characters long"
            )
        self._environment = MeteredEnvironment(
            filters={"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        self._environment.globals.update(raise_exception=_refuse, strftime_now=strftime_now)
        try:
            self._template = self._environment.load_metered(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the chat template is not valid Jinja: {error}") from None

    def render(self, **variables: Any) -> str:
        try:
            return self._environment.render_metered(self._template, variables)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template failed: {error}") from None


class _GenerationTag(Extension):
    """transformers' mark for the assistant's words. Those are found without it here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses this conversation: {message}")


def strftime_now(pattern: str) -> str:
    return time.strftime(pattern)
