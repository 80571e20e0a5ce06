import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.data import as_jsonl, chat
from support.hub import hub_in_use
from support.tui import MARKUP, MARKUP_SHOWN, TINY, TINY_FLAGS, in_event_loop, opened

from mlxgpt.cli.main import build_app
from mlxgpt.jobs.objectives import OBJECTIVES as RECIPES
from mlxgpt.jobs.scratch import plan_training
from mlxgpt.runs.folder import Run
from mlxgpt.terminal import format_count
from mlxgpt.tui.launch_form import OBJECTIVES, Launch, read_paths, with_flags


@in_event_loop
async def test_picks_a_file_previews_it_estimates_and_trains():
    async with opened(page="launch", size=(200, 50)) as user:
        await user.press("ctrl+o")
        await user.sees("Choose a file", "fox.txt")
        await user.press(*"fox", "enter")
        await user.sees("2,700 characters", "the quick brown fox")
        await user.fill(steps=3, flags=shlex.join(TINY_FLAGS))
        parameters = plan_training("fox.txt", **TINY).memory.parameters
        await user.sees(format_count(parameters), "mlxgpt train fox.txt --steps 3 --batch-size 8")
        await user.press("ctrl+y")
        copied = user.app.clipboard
        await user.press("ctrl+s")
        await user.sees("✓ done", "step 3 / 3")
        (trainer,) = user.app.trainers.values()
        assert trainer.process.args[3:] == shlex.split(copied)
    assert Run("runs/fox").record.settings["width"] == TINY["width"]


@in_event_loop
async def test_each_fault_is_shown_under_its_field_and_starts_nothing(fox):
    faults = [
        ("steps", "0", "Steps", "must be greater"),
        ("learning_rate", "fast", "Learn rate", "must be a valid number"),
        ("data", "nowhere.txt", "Data", "no file or folder nowhere.txt"),
        ("data", "~nobody-here/x", "Data", "no file or folder"),
        ("out", "runs/fox", "Save as", "is taken"),
        ("flags", "--layres 2", "More flags", "Did you mean"),
        ("flags", "--layers 0", "More flags", "--layers '0'"),
        ("flags", "--prompt 'open", "More flags", "no closing quotation"),
    ]
    async with opened(page="launch") as user:
        for name, value, label, message in faults:
            await user.fill(**{name: value})
            await user.press("ctrl+s")
            await user.sees(message)
            assert re.search(f"{label} .*\n.*✗ .*{re.escape(message)}", user.text)
            assert user.app.focused.id == name
            await user.fill(**{name: ""})
        assert not user.app.trainers


@in_event_loop
async def test_unreadable_data_and_a_refused_plan_start_nothing_until_they_are_mended():
    Path("bad.jsonl").write_text('{"text": "a"}\n{"text": oops}\n')
    async with opened(page="launch", size=(200, 50)) as user:
        await user.fill(data="bad.jsonl")
        await user.sees("cannot be read", "bad.jsonl", "line 2")
        await user.press("ctrl+s")
        await user.sees("Not started")
        assert not user.app.trainers
        Path("bad.jsonl").write_text('{"text": "a heron"}\n' * 99)  # The form notices by itself.
        await user.sees("99 documents", "Memory")
        await user.fill(flags="--width 30 --heads 4 --kv-heads 3")
        await user.sees("✗ ")
        await user.press("ctrl+s")
        await user.until(lambda: len(user.app._notifications) == 2)
        assert not user.app.trainers
        user.app.start_trainer(["train", "nowhere.txt", "--out=runs/x"], Path("runs/x"))
        await user.sees("✗ failed", "nowhere.txt", "Press 2")


@in_event_loop
async def test_ambiguous_data_offers_flags_to_click():
    Path("quiz.csv").write_text("Question,A,B,[b]C,Correct Answer\nWhich?,Heron,Swift,Wren,A\n")
    async with opened(page="launch", size=(200, 50)) as user:
        await user.fill(data="quiz.csv")
        await user.sees("several things", "'[b]C'", "--ignore-columns")
        await user.click("--prompt-column")
        await user.sees("1 conversation", "user Question: Which?", "[b]C: Wren", "assistant A")
        await user.no_longer_sees("several things")


@in_event_loop
async def test_every_choice_of_flags_fits_a_small_terminal():
    name = "a-long-name-" * 6 + ".csv"
    Path(name).write_text("question,answer,label\nWhy?,Tides.,0\n")
    async with opened(page="launch", size=(80, 24)) as user:
        await user.fill(data=name)
        await user.sees("--ignore-columns label", "--weight-column", "--completion-column label")
        await user.click("--ignore-columns")
        await user.sees("1 conversation", "Estimate")


@in_event_loop
async def test_the_preview_shows_what_is_not_learned():
    Path("set").mkdir()
    turns = [*chat("Why?", "No idea."), *chat("Why?", "Tides.")]
    turns[1]["train"], turns[3]["thinking"] = False, "The moon."
    Path("set/train.jsonl").write_text(as_jsonl([turns]))
    Path("set/test.jsonl").write_text("not even JSON")
    async with opened(page="launch", size=(200, 50)) as user:
        await user.fill(data="set")
        await user.sees("1 conversation", "set/test.jsonl", "(not learned) No idea.", "The moon.")


@in_event_loop
async def test_a_fine_tuning_form_previews_conversations_as_text(fox):
    rows = "".join(f"{MARKUP} {number},woof\n" for number in range(9))
    Path("pairs.csv").write_text(f"prompt,completion\n{rows}")
    async with opened(page="launch", size=(200, 50)) as user:
        await user.fill(kind="finetune")
        await user.sees("choose a file of examples")
        await user.press("ctrl+l")
        await user.sees("Choose a model", "runs/fox", "Suggested for this machine")
        await user.press("home", "enter")
        await user.until(lambda: "mlxgpt" in user.lines[0] and user.app.screen.query("#data"))
        await user.fill(data="pairs.csv")
        await user.sees("9 conversations", f"user {MARKUP_SHOWN}", "assistant woof", " trained")
        await user.sees("mlxgpt finetune runs/fox pairs.csv --out runs/pairs")


@pytest.mark.parametrize(
    "typed",
    [
        {"prompt": "--help", "steps": "5", "learning_rate": "1e-3"},
        {"flags": "--checkpointing --seed=4 --no-orthogonal-gradients --prompt 'a b'"},
        {"kind": "finetune", "model": "a/b", "bits": "4", "flags": "--targets q,v"},
        {"kind": "finetune", "model": "a/b", "steps": "2", "flags": "--targets q --targets v"},
    ],
)
def test_the_command_line_means_what_the_form_does(typed):
    Path("-odd name.txt").touch()
    launch = Launch.read({"kind": "train", "data": "-odd name.txt"} | typed)
    _, bound, _ = build_app().parse_args(launch.order.arguments(Path("out")))
    assert bound.kwargs["settings"] == launch.settings.model_copy(update={"out": Path("out")})
    assert bound.args[-1] == Path("-odd name.txt")
    assert getattr(launch.settings, "targets", ("q", "v")) == ("q", "v")


@pytest.mark.parametrize("text", ["my notes.txt", "my\\ notes.txt", "'my notes.txt'"])
def test_a_path_may_be_typed_or_dropped_from_finder(text):
    Path("my notes.txt").touch()
    assert read_paths(text) == (Path("my notes.txt"),)


@in_event_loop
async def test_the_file_picker_walks_folders_and_can_choose_one():
    Path("books/[b]").mkdir(parents=True)
    Path("books/gone").symlink_to("nowhere")
    async with opened(page="launch") as user:
        await user.press("ctrl+o")
        await user.sees("books/")
        await user.press(*"boo", "enter")
        await user.sees("[b]/", "broken link")
        await user.press("up", "enter")
        await user.sees("mlxgpt train books")


@in_event_loop
async def test_a_data_set_on_the_hub_is_previewed_unless_it_is_large(workdir, monkeypatch):
    with hub_in_use(workdir, monkeypatch) as hub:
        hub.publish_files({"train.csv": "q,a\nWhy?,Tides.\n", "more.csv": "q,a\n" + "x,y\n" * 99})
        monkeypatch.setattr("mlxgpt.tui.launch_form._MOST_BYTES_FETCHED", 100)
        async with opened(page="launch", size=(200, 50)) as user:
            await user.fill(data="hf://maker/data")
            await user.sees("hf://datasets/OWNER/NAME")
            await user.fill(data="hf://datasets/maker/data")
            await user.sees("assistant Tides.", "train hf://datasets/maker/data --out runs/data")
            await user.fill(data="hf://datasets/maker/data/more.csv")
            await user.sees("is read once you start")
        assert not any("more.csv" in request for request in hub.requests)


@pytest.mark.parametrize("header", ["Nr,Kunde,Wir\n", ""])
@in_event_loop
async def test_columns_are_picked_when_the_file_does_not_say(header):
    Path("log.csv").write_text(f"{header}1,Wann?,Um sieben.\n2,Wo?,Hier.\n")
    question, answer = ("Kunde", "Wir") if header else ("2", "3")
    async with opened(page="launch", size=(80, 24)) as user:
        await user.fill(data="log.csv", flags="--seed 1 --text-column nope")
        await user.sees("^k Columns")
        await user.fill(flags="--seed 1")
        await user.until(lambda: user.app.screen._doubt)
        await user.press("ctrl+s")
        await user.sees("How is the data to be read?")
        lead = str(user.app.screen.query_one(".lead").content)
        assert lead.startswith("log.csv, line 1: ") and "--" not in lead
        await user.fill(prompt=question, answer=answer)
        await user.sees(f"{question}: Wann?")
        await user.press("ctrl+s")
        await user.sees("2 conversations", "user Wann?", "assistant Um sieben.")


def test_a_chosen_flag_replaces_the_same_one():
    typed = "--prompt-column 'a b' --seed=1 --ignore-columns x"
    added = "--prompt-column=c --ignore-columns y"
    assert with_flags(typed, added) == f"--seed=1 --ignore-columns x {added}"


@in_event_loop
async def test_every_objective_is_offered_with_what_it_needs(fox, copy_of):
    assert set(RECIPES) < set(OBJECTIVES)
    Path("asks.csv").write_text("question\nthe fox?\nthe dog?\n")
    async with opened(page="launch", size=(200, 50)) as user:
        await user.fill(kind="finetune", model="runs/fox", data="asks.csv", objective="distill")
        await user.sees("Teacher", "name the model to learn from")
        await user.fill(teacher=copy_of("full"), flags="--answer-tokens 4")
        await user.sees("user the fox?", "known once it runs")
        await user.fill(objective="grpo")
        await user.sees("Reward", "name a metric")
        await user.fill(reward="valid_json")
        await user.sees("--objective grpo --reward valid_json", "known once it runs")
        await user.fill(objective="for_questions", teacher="", data="fox.txt", flags="")
        await user.sees("fox.txt --for-questions=True --out")


@in_event_loop
async def test_long_names_and_choices_are_whole_on_a_small_terminal():
    name = "mlx-community/Llama-3.2-3B-Instruct-4bit"
    async with opened(page="launch", size=(80, 24)) as user:
        await user.fill(preset="gpt2")
        await user.sees("gpt2: gigabytes of text, in days on a GPU")
        await user.fill(kind="finetune")
        await user.press("ctrl+l")
        await user.sees(name)
        await user.click(name)
        await user.sees(f"Base model   {name}")


@in_event_loop
async def test_again_fills_the_form_and_a_run_of_any_name_is_listed_after_a_restart(fox):
    Run(fox).update_record(asked=Run(fox).record.asked | {"prompt": "the\nfox"})
    async with opened(size=(200, 50)) as user:
        await user.sees("a Again")
        await user.press("a")
        await user.sees("Like fox, with your changes", "--width 32", "--out runs/fox-2")
        await user.fill(steps=2, out="cafe2")
        await user.sees("--out runs/cafe2")
        await user.fill(out="far/away/down/cafe3")
        await user.press("ctrl+s")
        await user.sees("✓ done", "step 2 / 2")
    assert Run("far/away/down/cafe3").record.settings["prompt"] == "the\nfox"
    shutil.copytree(fox, "by-hand")
    async with opened(size=(200, 50)) as user:
        await user.sees("cafe3", "by-hand")
        await user.press("down", "space", "up", "v")
        await user.sees("steps 80 → 2")


@in_event_loop
async def test_typing_adds_to_the_flags_that_are_there():
    async with opened(page="launch") as user:
        await user.fill(flags="--seed 3")
        user.find("#prompt").focus()
        await user.press("down", *"--beta1=0.5")
        assert user.find("#flags").value == "--seed 3 --beta1=0.5"
