import numpy as np
import pytest

from mlxgpt.bench.models import write_tokenizer
from mlxgpt.data.example import Conversation, Text
from mlxgpt.data.tuning_data import ExampleEncoder
from mlxgpt.tokenizer import load_tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path, 320)
    return load_tokenizer(tmp_path)


def chat(*turns, source=""):
    roles = ["user", "assistant"] * len(turns)
    return Conversation(
        [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)], None, source
    )


def scored_text(tokenizer, examples):
    return tokenizer.decode(np.concatenate([e.targets[e.targets >= 0] for e in examples]))


def test_every_answer_and_its_end_are_scored_and_nothing_else(tokenizer):
    (example,) = ExampleEncoder(tokenizer, 200).encode([chat("hi", "one", "and?", "two", "bye")])
    assert scored_text(tokenizer, [example]) == "one<|im_end|>two<|im_end|>"
    scored = np.flatnonzero(example.targets[:-1] >= 0)
    assert np.array_equal(example.targets[scored], example.inputs[scored + 1])


def test_examples_past_the_limit_are_counted(tokenizer):
    encoder = ExampleEncoder(tokenizer, 40)
    examples = [
        chat("hi", "yes"),
        chat("hi", "9" * 50, source="a"),
        chat("9" * 50, "no", source="b"),
    ]
    assert [len(example) <= 40 for example in encoder.encode(examples)] == [True, True]
    assert (encoder.overlong.cut, encoder.overlong.unusable) == (["a"], ["b"])


@pytest.mark.parametrize("start_ids", [[], [1]])
@pytest.mark.parametrize("max_length", [3, 16, 500])
def test_a_long_text_is_divided_and_each_token_scored_once(tokenizer, start_ids, max_length):
    tokenizer.start_ids = start_ids
    text = "0123456789" * 10
    pieces = [Text(text[:37]), Text(text[37:], continues=True)]
    windows = ExampleEncoder(tokenizer, max_length).encode(pieces)
    assert scored_text(tokenizer, windows) == text[1 - len(start_ids) :] + "<|im_end|>"
    assert all(
        len(w) < max_length and list(w.inputs[: len(start_ids)]) == start_ids for w in windows
    )


def test_a_single_text_holds_out_its_end(tokenizer):
    train, held_out = ExampleEncoder(tokenizer, 16).split([Text("0" * 90 + "1" * 9)], 0.1, 0)
    assert scored_text(tokenizer, train) == "0" * 89
    assert scored_text(tokenizer, held_out) == "1" * 9 + "<|im_end|>"


def test_copies_of_an_example_are_never_on_both_sides(tokenizer):
    examples = [chat(f"q{n % 10}", "yes") for n in range(50)]
    train, held_out = ExampleEncoder(tokenizer, 64).split(examples, 0.2, 0)
    assert (len(train), len(held_out)) == (40, 10)
    assert not {e.inputs.tobytes() for e in train} & {e.inputs.tobytes() for e in held_out}
