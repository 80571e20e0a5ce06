"""`mlxgpt lm-eval`"""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

from mlxgpt.cli.flags import Json, ModelName, Switch
from mlxgpt.cli.model_options import ModelOptions
from mlxgpt.cli.output import print_json
from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.extras import install_advice
from mlxgpt.terminal import printable


def lm_eval(
    model: ModelName,
    *tasks: str,
    limit: int | None = None,
    shots: int | None = None,
    chat: Switch = False,
    json: Json = False,
    opening: ModelOptions | None = None,
) -> None:
    """Run public benchmarks through lm-eval, which downloads their data.

    Parameters
    ----------
    tasks
        lm-eval's names, such as arc_easy or gsm8k, or .yaml files of your own tasks.
    limit
        Use only this many questions of each task, from its start.
    shots
        Worked examples before each question. By default the task's own number.
    chat
        Ask through the model's chat template, and not as plain text.
    """
    if not tasks:
        raise InputError("Name the tasks to run, such as arc_easy.")
    if (limit is not None and limit < 1) or (shots or 0) < 0:
        raise InputError("--limit must be at least 1, and --shots at least 0.")
    if find_spec("lm_eval") is None:
        raise InputError(f"This command needs lm-eval. {install_advice('lm-eval')}")
    from lm_eval import simple_evaluate
    from lm_eval.utils import make_table

    from mlxgpt.infer.lm_eval_adapter import LmEvalAdapter, find_tasks
    from mlxgpt.infer.prompts import require_chat_template

    manager = find_tasks(tasks)
    opened = (opening or ModelOptions()).load(model)
    if chat:
        require_chat_template(opened.bundle)
    try:
        with redirect_stdout(sys.stderr):  # It prints as it works.
            found = simple_evaluate(
                LmEvalAdapter(opened),
                tasks=list(tasks),
                task_manager=manager,
                limit=limit,
                num_fewshot=shots,
                apply_chat_template=chat,
                log_samples=False,
            )
    except MlxgptError:
        raise
    except Exception as error:  # Such as a download that failed, or a fault in a task's file.
        raise MlxgptError(f"lm-eval failed: {type(error).__name__}: {error}") from error
    if json:
        print_json({name: found[name] for name in ("results", "versions", "n-shot", "n-samples")})
    else:
        print(printable(make_table(found)), end="")
