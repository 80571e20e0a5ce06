"""Brings turns, as OpenAI, ShareGPT and others spell them, to one form."""

import json
import unicodedata
from typing import Any

from mlxgpt.data.example import Message, RowError
from mlxgpt.data.json_values import WrittenNumber, parse_cell

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    "function_call": "function_call",  # ShareGPT's turn for a call, made by the assistant.
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and (
        "role" in value or ("from" in value and "value" in value) or "speaker" in value
    )


def as_text(value: object, what: str) -> str:
    """A value that should be text. Numbers keep their spelling; an object becomes JSON."""
    if isinstance(value, str):
        if not value.isascii():
            _require_whole_characters(value, what)
        return value
    if isinstance(value, WrittenNumber):
        return value.spelling
    if isinstance(value, int | float | dict):
        return as_text(_as_json(value, what), what)
    if value is None:
        raise RowError(f"{what} is null or missing")
    if isinstance(value, list | bytes):
        raise RowError(f"{what} holds {'a list' if isinstance(value, list) else 'bytes'}, not text")
    return str(value)  # Parquet's dates and decimals.


def turn(role: str, content: object, what: str) -> Message:
    # Composed accents, as keyboards type them, so that prompts will match what was learned.
    return {"role": role, "content": unicodedata.normalize("NFC", as_text(content, what))}


def read_turns(value: object, what: str) -> list[Message]:
    turns = parse_cell(value, what)
    if not isinstance(turns, list):
        raise RowError(f"{what} should be a list of messages")
    return [_read_turn(item, f"message {number}") for number, item in enumerate(turns, 1)]


def read_tools(value: object) -> list[dict[str, Any]] | None:
    tools = parse_cell(value, "tools") if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("tools should be a list of objects")
    wrapped = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]
    return list(_plain(wrapped, "tools"))


def _read_turn(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise RowError(f"{what} should be an object with a role and content")
    if len(item) == 2 and "content" in item and item.get("role") in ("user", "assistant"):
        content = item["content"]
        if type(content) is str:  # Nearly every turn, so it skips the search below.
            return turn(item["role"], content, f"the content of {what}")

    fields = {str(key).lower(): value for key, value in item.items() if value is not None}
    role = _read_role(next((fields[key] for key in _ROLE_KEYS if key in fields), None), what)
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "function_call":
        role, content, calls = "assistant", "", content
    if calls and content is None:
        content = ""
    if isinstance(content, list):
        content = "".join(_read_part(part, what) for part in content)
    if role == "assistant" and fields.get("weight") == 0:
        raise RowError(f"{what} has weight 0, but every assistant turn is learned; remove it")

    message = turn(role, content, f"the content of {what}")
    if calls:
        calls = parse_cell(calls, f"the tool call in {what}")
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_read_call(call, f"a tool call in {what}") for call in listed]
    for key in ("name", "tool_call_id", "reasoning_content"):
        if key in fields:
            message[key] = as_text(fields[key], f"the {key} of {what}")
    return message


def _read_role(role: object, what: str) -> str:
    if role is None:
        raise RowError(f"{what} has no role")
    known = _ROLES.get(str(role).strip().lower())
    if known is None:
        raise RowError(f"{what} has the role {role!r:.40}; use system, user, assistant or tool")
    return known


def _read_part(part: object, what: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, f"a part of {what}")
    if part.get("text") is None:
        raise RowError(f"{what} has a part of type {part.get('type')!r:.40}; only text is learned")
    return as_text(part["text"], f"a part of {what}")


def _read_call(call: object, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not function.get("name"):
        raise RowError(f"{what} names no function")
    # OpenAI sends arguments as a string of JSON; chat templates expect the object.
    arguments = parse_cell(function.get("arguments") or {}, f"the arguments of {what}")
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return dict(_plain({"id": call["id"], **result} if call.get("id") else result, what))


def _plain(value: object, what: str) -> Any:
    """A copy made only of JSON's own types, and checked like any other text."""
    return json.loads(as_text(_as_json(value, what), what))


def _as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise RowError(f"{what} holds a value that cannot be written as JSON") from None


def _require_whole_characters(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise RowError(f"{what} holds half of a character ({half}), as cut emoji leave") from None
