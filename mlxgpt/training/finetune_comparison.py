"""One answer from a tuned model beside its base's."""

import gc
from dataclasses import dataclass

from mlxgpt.infer.model import Model, load
from mlxgpt.runs.folder import Run
from mlxgpt.training.finetune import open_base
from mlxgpt.training.finetune_job import SAMPLE_TOKENS


@dataclass(frozen=True)
class Comparison:
    prompt: str
    held_out: bool
    expected: str | None  # What the data says; None for a prompt that the user gave.
    before: str
    after: str


def compare_answers(run: Run) -> Comparison:
    """Greedy answers. The models are opened one after the other, so that one's memory is enough."""
    record = run.record
    own_prompt, trial = record.settings.get("prompt"), record.data["trial"]
    prompt = trial["prompt"] if own_prompt is None else own_prompt
    raw = own_prompt is None and isinstance(prompt, str)

    def answer(model: Model) -> str:
        reply = model.complete(prompt, raw=raw, max_tokens=SAMPLE_TOKENS, temperature=0)
        return reply.text + "…" * (reply.finish_reason == "length")

    gc.collect()
    before = answer(Model(open_base(run)))
    gc.collect()
    return Comparison(
        prompt=prompt if isinstance(prompt, str) else prompt[-1]["content"],
        held_out=own_prompt is None and trial["held_out"],
        expected=trial["answer"] if own_prompt is None else None,
        before=before,
        after=answer(load(run.path)),
    )
