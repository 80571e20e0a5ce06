"""The `mlxgpt` command. A subcommand's module is imported only when it is used."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cyclopts import App, Group, Parameter

from mlxgpt import __version__
from mlxgpt.cli.failures import explain
from mlxgpt.cli.output import stderr, stdout
from mlxgpt.cli.support import require_supported_machine
from mlxgpt.notices import logger
from mlxgpt.terminal import printable

# At Python's default, collections take a tenth of a command's start, and delay the app's keys.
_OBJECTS_PER_COLLECTION = 20_000

# Name: (module:function under mlxgpt.cli, summary).
COMMANDS = {
    "tui": ("tui:tui", "Open the terminal app. This is also what `mlxgpt` alone does."),
    "train": ("train:train", "Train a new model on your text."),
    "finetune": ("finetune:finetune", "Teach an existing model your examples."),
    "resume": ("resume:resume", "Continue a run from its last checkpoint."),
    "runs": ("runs:runs", "List runs, with their status and best loss."),
    "adapters": ("adapters:adapters", "List LoRA adapters by base model."),
    "data": ("data:data", "Show how data files are read."),
    "generate": ("generate:generate", "Continue a prompt, or answer it."),
    "chat": ("chat:chat", "Talk to a model."),
    "eval": ("eval:evaluate", "Measure a model's loss on data."),
    "inspect": ("inspect:inspect", "Look inside a model as it reads a prompt."),
    "export": ("export:export", "Write a model in another tool's format."),
    "serve": ("serve:serve", "Serve a model over OpenAI's API."),
    "doctor": ("doctor:doctor", "Check this machine and its kernels."),
    "bench": ("bench:bench", "Measure speed on this machine, beside peers."),
}


def build_app() -> App:
    app = App(
        name="mlxgpt",
        help="Train, fine-tune, inspect and talk to language models on a Mac.",
        version=__version__,
        help_format="plaintext",
        version_format="plaintext",
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        group_commands=Group("Options", sort_key=1),
        console=stdout,
        error_console=stderr,
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    commands = Group("Commands", sort_key=0)
    for place, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"mlxgpt.cli.{target}", name=name, help=summary, sort_key=place, group=commands)
    app.register_install_completion_command(help="Set up tab completion for your shell.")
    return app


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell("note", record.getMessage())


def _tell(label: str, message: str) -> None:
    with suppress(OSError):  # The terminal may have closed.
        stderr.print(f"{label}: {printable(message)}", soft_wrap=True)


def run(args: Sequence[str]) -> int:
    """Runs a command line and returns its exit status. Only a bug raises."""
    printer = _NoticePrinter()
    logger.addHandler(printer)
    try:
        if not {"--help", "-h", "--version"} & set(args):
            require_supported_machine()
        build_app()(list(args) or ["tui"])
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `mlxgpt data big.jsonl --json | head`.
        return 141
    except Exception as error:
        failure = explain(error)
        if failure is None:
            raise
        _tell("stopped" if failure.exit_status > 128 else "error", str(failure))
        return failure.exit_status
    finally:
        logger.removeHandler(printer)
    return 0


def main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # Closed by the caller, as in `mlxgpt train >&-`.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Or Python would try again as it exits, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # Or Python would walk every library's objects once more as it exits.
    sys.exit(status)
