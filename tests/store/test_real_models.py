"""Published weights against transformers, and back out through llama.cpp. These download."""

import pytest
from support.exports import llama_greedy, llama_ids
from support.store import TOLERANCE, assert_close, greedy_ids, our_logits, torch_logits

import mlxgpt
from mlxgpt.store.open import open_model

AWKWARD = " It's 1234567 km,\n\n\t  naïve  CamelCase 图书 🪁\r\n end "


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_ids_logits_and_greedy_tokens_agree_with_transformers_and_llama_cpp(name, workdir):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    bundle = open_model(name, dtype="float32")
    folder, tokenizer = bundle.origin.files[0].parent, bundle.tokenizer
    text = "Q: Which planet is the largest?\nA: The largest planet in the solar"
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    if bundle.is_chat:
        messages = [{"role": "user", "content": text}]
        template = AutoTokenizer.from_pretrained(folder).apply_chat_template
        ids = template(messages, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode_chat(messages) == ids
    else:
        assert tokenizer.encode(text) == ids

    written = greedy_ids(bundle, ids, 6)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = torch_logits(reference, ids + written)
    tolerance = TOLERANCE if TOLERANCE < 0.01 else 0.5  # GPT-2's logits are near -100.
    assert_close(our_logits(bundle, ids + written), expected, tolerance)
    assert expected[len(ids) - 1 : -1].argmax(-1).tolist() == written
    del reference, bundle

    path = mlxgpt.export(name, format="gguf").path
    try:
        assert llama_ids(path, AWKWARD) == tokenizer.encode(AWKWARD)
        prompt = tokenizer.decode(ids)
        assert llama_greedy(path, prompt, len(written)) == tokenizer.decode(written)
    finally:
        path.unlink()
