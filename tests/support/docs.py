"""The manual's pages, taken apart into code blocks, inline code and links."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    """Each one's language and text, and the prose that leads up to it."""
    parts = _BLOCK.split(read(page))
    return list(zip(parts[1::3], parts[2::3], parts[0::3], strict=False))


def prose(page):
    return _BLOCK.sub("", read(page))


def inline_code(text):
    return re.findall(r"`([^`]+)`", text)


def command_lines(block):
    """Each line as its words and its standard input, which `echo TEXT |` may give."""
    for line in block.replace("\\\n", " ").splitlines():
        words, stdin = shlex.split(line, comments=True), ""
        if words[:1] == ["echo"] and words[2:3] == ["|"]:
            words, stdin = words[3:], words[1] + "\n"
        if words:
            yield ["mlxgpt" if word == "scripts/run" else word for word in words], stdin


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def table_rows(page, heading):
    """The cells of each row between a heading and the next, less the table's own header."""
    section = re.split(r"^#+ ", prose(page).split(f"# {heading}\n")[1], flags=re.MULTILINE)[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line[:2] == "| "][1:]
