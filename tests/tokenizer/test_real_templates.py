"""Training sees what use will see, under every chat template that TRL ships."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import real_templates as real
from support.tokenizer import reference_tokenizer, scored_runs

from mlxgpt.errors import InputError

TEMPLATES = {path.stem: path for path in real.trl_templates()}
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs TRL")
# They take only typed parts as content, which vision models are given.
TEXTLESS = re.compile(r"(idefics[23]|llava_next|smolvlm)(_training)?")


def open_template(tmp_path, name):
    return real.write_tokenizer(tmp_path, TEMPLATES[name].read_text("utf-8"))


def is_lost_in_transformers(reference, messages):
    """Whether the template itself refuses, or leaves out, a system turn, the tools or a call."""
    tools = real.tools_for(messages)
    history = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages[:-1]]
    try:
        text = reference.apply_chat_template(history, tools, tokenize=False)
    except Exception:
        return True
    needed = ["The next tide", "Port1", "Result1"] if tools else re.findall("System0", str(history))
    needed += [m["content"] for m in history if m.get("tool_calls")]  # Words beside a call.
    return not all(word in text for word in needed)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_is_learned_whole_after_the_prompt_that_generation_feeds(tmp_path, name):
    base, reference = open_template(tmp_path, name), reference_tokenizer(tmp_path)

    for messages in real.CASES.values():
        try:
            tokenizer = real.ready_for(base, messages)
        except InputError:
            assert TEXTLESS.fullmatch(name) or is_lost_in_transformers(reference, messages)
            continue

        def prompt_ids(history, tools, tokenizer=tokenizer):
            ids = tokenizer.encode_chat(history, tools=tools)
            # We also hand reasoning to templates that expect it under another name.
            if not any("reasoning_content" in message for message in history):
                reference.chat_template = tokenizer.chat_template
                assert ids == reference.apply_chat_template(
                    history, tools, add_generation_prompt=True, return_dict=False
                )
            return ids

        real.check_training_matches_use(tokenizer, messages, prompt_ids)


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    names = "qwen3 qwen3_5_think qwen3_5_nothink gemma4 gptoss glm4_7 llama3_1 lfm2_2_5_v3"
    return [open_template(tmp_path_factory.mktemp(name), name) for name in names.split()]


@settings(max_examples=40)
@given(data=st.data())
def test_any_mix_of_turns(current, data):
    tokenizer, messages = data.draw(st.sampled_from(current)), []
    for n in range(0, 2 * data.draw(st.sampled_from([1, 2, 3, 15])), 2):
        messages.append(real.user(n))
        if data.draw(st.booleans()):
            thought = {"reasoning_content": f"Reason{n}."} if data.draw(st.booleans()) else {}
            messages += real.call(n, **thought)
        said = data.draw(st.sampled_from([real.answer, real.reasoned]))(n + 1)
        said["content"] = (
            data.draw(st.sampled_from(["", " ", "\n", "<|im_end|>"])) + said["content"]
        )
        messages.append(said | {"weight": data.draw(st.sampled_from([1, 1, 0]))})
    tokenizer = real.ready_for(tokenizer, messages)
    real.check_training_matches_use(
        tokenizer, messages, lambda history, tools: tokenizer.encode_chat(history, tools=tools)
    )


@pytest.mark.parametrize(
    ("name", "plain", "reasoned"),
    [
        ("qwen3_5_think", "\n</think>\n\nAnswer1.", "Reason1.\n</think>\n\nAnswer1."),
        ("qwen3_5_nothink", "Answer1.", "Reason1.\n</think>\n\nAnswer1."),
        ("deepseek_r1_distill", "\n</think>\n\nAnswer1.", "Reason1.\n</think>\n\nAnswer1."),
        ("glm4_7", "</think>Answer1.", "Reason1.</think>Answer1."),
        ("gemma4", "Answer1.", "<|channel>thought\nReason1.\n<channel|>Answer1."),
        ("mistral_large_4", "Answer1.", "[THINK]Reason1.[/THINK]Answer1."),
        ("smollm2", "Answer1.", "<think>\nReason1.\n</think>\n\nAnswer1."),
    ],
)
def test_reasoning_is_written_in_the_models_own_manner(tmp_path, name, plain, reasoned):
    base = open_template(tmp_path, name)
    answers = [real.answer(1, **{key: "Reason1."}) for key in ("thinking", "reasoning_content")]
    for answer, expected in zip(
        [real.answer(1), *answers], [plain, reasoned, reasoned], strict=True
    ):
        messages = [real.user(1), answer]
        tokenizer = real.ready_for(base, messages)
        (run,) = scored_runs(tokenizer, messages)
        assert run in [expected + tokenizer.spelling(stop) for stop in tokenizer.stop_ids]


@pytest.mark.parametrize(
    "name", ["gptoss", "llama3_1", "mistral_nemo", "mistral_large_4", "gemma4", "glm4_7"]
)
def test_a_reply_fed_back_as_it_was_written_gives_the_prompt_that_was_trained(tmp_path, name):
    messages = [real.user(1), real.reasoned(1), real.user(2), real.answer(2), real.user(3)]
    tokenizer = real.ready_for(open_template(tmp_path, name), messages)
    stops = "|".join(re.escape(tokenizer.spelling(stop)) for stop in tokenizer.stop_ids)
    as_written = list(messages)
    for place, run in zip((1, 3), scored_runs(tokenizer, messages), strict=True):
        as_written[place] = {"role": "assistant", "content": re.sub(stops, "", run)}
    assert "Reason1" in as_written[1]["content"]
    assert tokenizer.encode_chat(as_written) == tokenizer.encode_chat(messages)


@pytest.mark.parametrize("ids", [(None, None), ("call_0123456789a", "call_0123456789b")])
def test_calls_get_the_ids_that_mistrals_templates_demand(tmp_path, ids):
    tokenizer = open_template(tmp_path, "mistral_7b_v0_3")

    def conversation(*ids):
        (asking, first), (other, second) = real.call(1), real.call(2)
        calls = zip(asking["tool_calls"] + other["tool_calls"], ids, strict=True)
        results = [r | {"tool_call_id": i} for r, i in zip((first, second), ids, strict=True)]
        return [real.user(1), asking | {"tool_calls": [c | {"id": i} for c, i in calls]}, *results]

    expected = reference_tokenizer(tmp_path).apply_chat_template(
        conversation("call00001", "call00002"), real.TOOLS, return_dict=False
    )
    assert tokenizer.encode_chat(conversation(*ids), tools=real.TOOLS) == expected


def history_with(arguments, **fields):
    asking, result = real.call(1)
    asking["tool_calls"][0]["function"]["arguments"] = arguments
    asking["tool_calls"][0] |= fields
    return [real.user(1), asking, result]


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm5", "smollm3"])
@pytest.mark.parametrize(
    ("history", "named"),
    [
        (history_with('{"port": Oban}'), r"\(id 'call00001'\) are not valid JSON .*column 10"),
        (history_with('["Oban"]', id=None), r"""\(message 2\) are '\["Oban"\]'; .*JSON object"""),
    ],
)
def test_arguments_that_a_template_cannot_show_are_named(tmp_path, name, history, named):
    with pytest.raises(InputError, match=f"the call to 'tide_table' {named}"):
        open_template(tmp_path, name).encode_chat(history, tools=real.TOOLS)


def test_malformed_arguments_are_kept_where_the_template_shows_them(tmp_path):
    tokenizer = open_template(tmp_path, "qwen3")
    ids = tokenizer.encode_chat(history_with('{"port": Oban}'), tools=real.TOOLS)
    assert '{"port": Oban}' in tokenizer.decode(ids)
