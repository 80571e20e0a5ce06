"""What the official clients' helpers, and tools from elsewhere, ask of the server."""

import anthropic
import openai
import pytest
from anthropic.types import ModelInfo
from support.replies import make_say, model_under
from support.server import QUESTION, anthropic_client, running

from mlxgpt import limits


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model = model_under("qwen3_5_think", tmp_path_factory.mktemp("qwen"))
    with running(lambda: model) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_goes_on_without_a_thread(qwen, monkeypatch, stream):
    answered = []

    @anthropic.beta_tool
    def tide(port: str) -> str:
        """The next tide."""
        answered.append(port)
        return "At noon"

    call = "<tool_call>\n<function=tide>\n<parameter=port>\nHull\n</parameter>\n</function>"
    prompts = make_say(monkeypatch, f"Hm.\n</think>\n\n{call}\n</tool_call>")
    anthropic_client(qwen).beta.messages.tool_runner(
        model="tiny",
        max_tokens=200,
        messages=QUESTION,
        tools=[tide],
        max_iterations=3,
        stream=stream,
    ).until_done()
    assert answered[:2] == ["Hull", "Hull"]
    assert [prompt.count("At noon") for prompt in prompts] == [0, 1, 2]
    assert all("Hello" in prompt and "The next tide" in prompt for prompt in prompts)


def test_anthropics_client_reads_the_list_of_models(qwen):
    (listed,) = anthropic_client(qwen).models.list()
    model = ModelInfo.model_validate(listed.to_dict())
    assert (model.display_name, model.max_input_tokens) == ("tiny", 4096)


def test_an_unknown_route_is_told_the_known_ones(qwen):
    with pytest.raises(openai.NotFoundError, match="POST /v1/responses, "):
        qwen.client.responses.retrieve("resp_1")


def test_a_call_with_empty_arguments_can_be_sent_back(qwen, monkeypatch):
    prompts = make_say(monkeypatch, "Noon.")
    for arguments in ("", "{}"):
        call = {"id": "c", "function": {"name": "clock", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "12"}]
        qwen.client.chat.completions.create(model="tiny", messages=[*QUESTION, *turns])
    assert prompts[0] == prompts[1]


def test_a_call_with_malformed_arguments_is_named(qwen):
    call = {"id": "c7", "function": {"name": "clock", "arguments": '{"zone": UTC}'}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "12"}]
    with pytest.raises(openai.BadRequestError, match=r"clock.*c7.*not valid JSON.*column 10"):
        qwen.client.chat.completions.create(model="tiny", messages=[*QUESTION, *turns])


def test_gpt_oss_is_shown_choices_whose_defaults_are_not_text(tmp_path, monkeypatch):
    properties = {
        "days": {"type": "integer", "enum": [1, 7], "default": 7},
        "unit": {"type": "string", "enum": ["c", "f"], "default": None},
        "place": {"oneOf": [{"type": "string"}, {"type": "integer"}], "default": 3},
    }
    tool = {"type": "function", "name": "weather", "parameters": {"properties": properties}}
    model, prompts = model_under("gptoss", tmp_path), make_say(monkeypatch, "Wet.")
    with running(lambda: model) as server:
        server.client.responses.create(model="tiny", input="Hi", tools=[tool])
    assert all(f"// default: {value}" in prompts[0] for value in ("7", "null", "3"))


@pytest.mark.parametrize(
    ("limit", "most", "cause"),
    [("MAX_REQUEST_BYTES", 1500, "too large"), ("MAX_REQUEST_ITEMS", 5, "more than 5 items")],
)
def test_a_continued_conversation_has_the_limits_of_a_request(
    qwen, monkeypatch, limit, most, cause
):
    """What another service encrypted takes no room in the context, so that sets no bound."""
    monkeypatch.setattr(limits, limit, most)
    items = [{"type": "reasoning", "encrypted_content": "x" * 600}, *QUESTION]
    asked = {"model": "tiny", "input": items, "max_output_tokens": 1}
    last = qwen.client.responses.create(**asked)
    with pytest.raises(openai.BadRequestError, match=cause):
        for _ in range(3):
            last = qwen.client.responses.create(previous_response_id=last.id, **asked)


OLD_CALL = {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/chat/completions", {"adapters": "runs/other"}, "adapters"),
        ("/chat/completions", {"n_predict": 5}, "n_predict"),
        ("/chat/completions", {"messages": [*QUESTION, OLD_CALL, *QUESTION]}, "function_call"),
        ("/responses", {"reasoning": {"enabled": False}}, "enabled"),
        ("/responses", {"reasoning": {"context": "all_turns"}}, "context"),
        ("/responses", {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
    ],
)
def test_a_field_that_would_change_the_answer_is_not_ignored(qwen, path, fields, name):
    body = {"messages": QUESTION, "input": "Hi", "max_tokens": 1}
    assert qwen.http.post(path, json=body | {"n_predict": -1}).status_code == 200
    reply = qwen.http.post(path, json=body | fields)
    assert reply.status_code == 400 and name in reply.json()["error"]["message"]


def test_a_completion_takes_the_newer_name_of_its_limit(qwen, monkeypatch):
    make_say(monkeypatch, "a" * 40)
    reply = qwen.http.post("/completions", json={"prompt": "a", "max_completion_tokens": 20})
    assert reply.json()["usage"]["completion_tokens"] == 20
