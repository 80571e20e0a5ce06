"""A copy of a run as it was at one checkpoint, so that going back loses nothing."""

import itertools
import os
import shutil

from mlxgpt.files import atomic_path
from mlxgpt.notices import notice
from mlxgpt.runs.folder import Run
from mlxgpt.store.checkpoints import Choice, choose_checkpoint, list_checkpoints


def branch(run: Run, choice: Choice) -> Run:
    """It lies beside `run`, so that its ways to the data and the base still hold."""
    chosen, saved = choose_checkpoint(run, choice), list_checkpoints(run)
    if chosen.step == saved[-1].step:
        return run
    stem = f"{run.name}-from-{chosen.step}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    places = (run.path.resolve().with_name(name) for name in names)
    place = next(place for place in places if not os.path.lexists(place))
    with atomic_path(place) as partial:
        copy = Run.create(partial, run.record)
        shutil.copytree(run.tokenizer_dir, copy.tokenizer_dir)
        if run.events_path.exists():
            shutil.copyfile(run.events_path, copy.events_path)
        copy.checkpoint_dir.mkdir()
        for checkpoint in saved:
            if checkpoint.step in (chosen.step, chosen.best_step):
                shutil.copyfile(checkpoint.path, copy.checkpoint_dir / checkpoint.path.name)
    shown = os.path.relpath(place)
    notice(f"{run.path} has later steps, so step {chosen.step:,} goes on in a copy, {shown}.")
    return Run(shown)
