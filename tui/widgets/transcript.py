"""A conversation on screen. A model's words are shown as it wrote them, with nothing rendered."""

from textual.containers import HorizontalGroup, VerticalGroup

from mlxgpt.tui.chats import Turn
from mlxgpt.tui.widgets.text import MUTED, Text, cell, plain

_BLOCK_CHARACTERS = 600


class Speech(VerticalGroup):
    """Appending lays out only the last block of text, so a long answer costs no more per token."""

    def __init__(self, speaker: str, text: str, classes: str, opening: str = "") -> None:
        self._heading, self._block = Text(classes="speaker"), Text()
        super().__init__(self._heading, self._block, classes=classes)
        self._speaker, self._opening, self._tail = speaker, opening, text
        self.note("")
        self._draw()

    def note(self, text: str) -> None:
        self._heading.show(cell(self._speaker, "bold") + cell(text and f"  {text}", MUTED))

    def append(self, text: str) -> None:
        self._tail += text
        done, rest = _split(self._tail)
        if done:
            self._tail = done
            self._draw()
            self._opening, self._tail, self._block = "", rest, Text()
            self.mount(self._block)
        self._draw()

    def _draw(self) -> None:
        self._block.show(plain(self._opening, "bold $primary") + plain(self._tail))


def _split(text: str) -> tuple[str, str]:
    """Cuts a long text at its last line break; one endless line is cut anyway, much later."""
    done, _, rest = text.rpartition("\n")
    if len(done) > _BLOCK_CHARACTERS:
        return done, rest
    return (text, "") if len(text) > 5 * _BLOCK_CHARACTERS else ("", text)


class Exchange(VerticalGroup):
    """A prompt, and under it the answer, with the base model's beside it if there is one."""

    def __init__(self, turn: Turn, name: str) -> None:
        opening = turn.prompt if turn.raw else ""
        self.answers = [Speech(name, turn.answer, "answer", opening)]
        if turn.base_answer is not None:
            self.answers.append(Speech("Base model", turn.base_answer, "base", opening))
        question = [] if turn.raw else [Speech("You", turn.prompt, "question")]
        super().__init__(*question, HorizontalGroup(*reversed(self.answers)))
