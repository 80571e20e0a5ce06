"""`mlxgpt finetune`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich import box
from rich.table import Table

from mlxgpt.cli.flags import Switch
from mlxgpt.cli.output import stdout
from mlxgpt.finetune_settings import FinetuneSettings
from mlxgpt.terminal import one_line, printable

if TYPE_CHECKING:
    from mlxgpt.training.job import Result

_SHOWN_CHARACTERS = 400


def finetune(
    model: str,
    /,
    *data: Path,
    config: Path | None = None,
    json: Switch = False,
    settings: Annotated[FinetuneSettings | None, Parameter(name="*")] = None,
) -> None:
    """Teach an existing model your examples. Whatever you leave out is chosen from the data.

    Parameters
    ----------
    model
        A hub name, a model folder, a run or a TeachableLLM zip.
    data
        Files or folders of conversations or plain text.
    config
        A TOML file of these same options. Flags win over it.
    json
        Print the result as JSON.
    """
    from mlxgpt.cli.progress import ProgressDisplay
    from mlxgpt.cli.training_report import report
    from mlxgpt.training import finetune as tuning

    options = settings.model_dump(exclude_unset=True) if settings else {}
    with ProgressDisplay() as on_event:
        result = tuning.finetune(model, data, on_event=on_event, config=config, **options)
    if not json:
        show_change(result)
    report(result, json)


def show_change(result: "Result") -> None:
    """The base and the tuned model side by side, once a fine-tuning run has finished."""
    from mlxgpt.runs.folder import Run
    from mlxgpt.training.finetune_comparison import compare_answers

    if not result.leads or result.reason == "stopped":
        return
    answers = compare_answers(Run.open(result.run))
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, expand=True)
    for heading in ("Before", "After"):
        table.add_column(heading, ratio=1, overflow="fold")
    if result.val_loss_before is not None and result.val_loss is not None:
        table.add_row("Held-out loss", f"{result.val_loss_before:.3f}", f"{result.val_loss:.3f}")
    if answers.own_losses:
        table.add_row("Loss on your data", *(f"{loss:.3f}" for loss in answers.own_losses))
    table.add_row("Answer", printable(answers.before), printable(answers.after))
    label = "Held-out prompt" if answers.held_out else "Prompt"
    stdout.print(f"\n{label}: {_brief(answers.prompt)}")
    if answers.expected is not None:
        stdout.print(f"In your data: {_brief(answers.expected)}")
    stdout.print(table)
    if answers.own_losses:
        stdout.print("Every example was trained on, so there is no held-out loss.")


def _brief(text: str) -> str:
    return one_line(text[:_SHOWN_CHARACTERS]) + "…" * (len(text) > _SHOWN_CHARACTERS)
