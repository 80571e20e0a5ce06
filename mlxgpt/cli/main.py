"""The `mlxgpt` command. A subcommand's module is imported only when it is used."""

import errno
import gc
import importlib.util
import logging
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cyclopts import App, CycloptsError, Group

from mlxgpt import __version__
from mlxgpt.cli.help_text import Reflowing
from mlxgpt.cli.output import stderr, stdout
from mlxgpt.device.faults import explain_device_error
from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.notices import logger
from mlxgpt.settings.flags import FLAG_RULES
from mlxgpt.terminal import printable

# At Python's default threshold, garbage collection takes a tenth of a command's start-up.
_OBJECTS_PER_COLLECTION = 20_000

# Name: (module:function under mlxgpt.cli, summary).
COMMANDS = {
    "tui": ("tui:tui", "Open the terminal app. This is also what `mlxgpt` alone does."),
    "models": ("models:models", "List models to start from, and which fit this machine."),
    "train": ("train:train", "Train a new model on your text."),
    "finetune": ("finetune:finetune", "Teach an existing model your examples."),
    "resume": ("resume:resume", "Continue a run from its last checkpoint."),
    "runs": ("runs:runs", "List runs, with their status and best loss."),
    "adapters": ("adapters:adapters", "List adapters by base model."),
    "data": ("data:data", "Show how data files are read."),
    "generate": ("generate:generate", "Continue a prompt, or answer it."),
    "chat": ("chat:chat", "Talk to a model."),
    "predict": ("predict:predict", "Answer every row of a file."),
    "eval": ("eval:evaluate", "Score a model's answers, and measure its loss."),
    "lm-eval": ("lm_eval:lm_eval", "Run public benchmarks through lm-eval."),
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
        help_formatter=Reflowing(),
        version_format="plaintext",
        default_parameter=FLAG_RULES,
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
    gc.freeze()  # Skips a last, slow garbage collection at exit.
    sys.exit(status)


_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EEXIST)


def explain(error: Exception) -> MlxgptError | None:
    """None for a bug, whose traceback should be seen."""
    if isinstance(error, MlxgptError):
        return error
    if isinstance(error, OSError):
        return _explain_os_error(error)
    if invalid := _invalid_option(error.__cause__ if isinstance(error, CycloptsError) else error):
        return invalid
    if isinstance(error, CycloptsError):
        return InputError(str(error))
    if "mlx.core" in sys.modules:
        return explain_device_error(error)
    return MlxgptError("Out of memory.") if isinstance(error, MemoryError) else None


def _explain_os_error(error: OSError) -> MlxgptError:
    cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or str(error)
    message = f"{error.filename}: {cause}" if error.filename else cause
    return InputError(message) if error.errno in _BAD_PATH else MlxgptError(message)


def _invalid_option(error: BaseException | None) -> InputError | None:
    from pydantic import ValidationError

    from mlxgpt.schema_errors import explain_invalid

    return InputError(explain_invalid(error)) if isinstance(error, ValidationError) else None


OLDEST_MACOS = 14


def require_supported_machine() -> None:
    reason = _mac_obstacle() if sys.platform == "darwin" else None
    if reason is None and importlib.util.find_spec("mlx") is None:
        reason = (
            "MLX is not installed: mlxgpt needs an Apple Silicon Mac or Linux, "
            "and `pip install mlx` there (`pip install 'mlx[cpu]'` on Linux)."
        )
    if reason:
        raise MlxgptError(reason)


def _mac_obstacle() -> str | None:
    if platform.machine() != "arm64":
        # Rosetta changes the machine's name, but not the kernel's own version string.
        if "ARM64" in platform.version().upper():
            return (
                "This Python is an Intel build running under Rosetta, where MLX cannot run: "
                "install mlxgpt with an arm64 Python."
            )
        return "This is an Intel Mac, and MLX needs Apple Silicon (M1 or later)."
    release = platform.mac_ver()[0]
    major = release.partition(".")[0]
    # A Python built for an old SDK is told 10.16, whatever the real version.
    if major.isdigit() and 10 < int(major) < OLDEST_MACOS:
        return f"MLX needs macOS {OLDEST_MACOS} or later, and this Mac runs {release}."
    return None
