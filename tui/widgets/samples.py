"""What the model wrote at each stage of its training."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import VerticalScroll

from mlxgpt.runs.events import Sample
from mlxgpt.tui.widgets.text import MUTED, Text, plain


class Samples(VerticalScroll):
    """Follows the newest sample until the user steps back."""

    def __init__(self) -> None:
        super().__init__(classes="pane")
        self._text = Text()
        self._samples: Sequence[Sample] = ()
        self.held_step: int | None = None

    def compose(self) -> ComposeResult:
        yield self._text

    def show(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        if not samples:
            self.border_title, self.border_subtitle = "Sample", None
            self._text.show(plain("The model's own words will appear here as it learns.", MUTED))
            return
        index = self._index()
        sample = samples[index]
        self.border_title = f"Sample at step {sample.step:,}"
        self.border_subtitle = plain(f"[ earlier · {index + 1} of {len(samples)} · later ]")
        prompt = sample.prompt + "\n" * sample.is_answer
        self._text.show(plain(prompt, "bold $primary") + plain(sample.text))

    def step(self, by: int) -> None:
        index = max(0, self._index() + by)
        self.held_step = self._samples[index].step if index < len(self._samples) - 1 else None
        self.show(self._samples)

    def _index(self) -> int:
        held = self.held_step
        earlier = [sample for sample in self._samples if held is None or sample.step <= held]
        return max(0, len(earlier) - 1)
