"""Pretrained models from the hub, through HTTP, against transformers."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = (
    "A lighthouse keeper kept a careful log. Each evening she wrote down the wind, the tide and the ships that "
    "passed, and each morning she polished the lens. In 1904, after 31 years, she counted 11,322 entries. "
) * 3


def scored(client, model, **settings):
    answer = client.completions.create(model=model, prompt=TEXT, echo=True, logprobs=0, temperature=0, **settings)
    return answer.choices[0].text, torch.tensor(answer.choices[0].logprobs.token_logprobs[1:])


@pytest.mark.parametrize("source", [SMOL, GPT2])
def test_float32_log_probabilities_and_text_match_transformers(mesh, client, source):
    mesh.add("exact", source, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(source)
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = reference.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=12, do_sample=False)[0].tolist()
    text, logprobs = scored(client, "exact", max_tokens=12)
    assert text == tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    assert (logprobs - tiny.token_logprobs(reference, tokens)).abs().max() < 1e-3
    if source == GPT2:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="exact", messages=[{"role": "user", "content": "Hi"}])


def test_bfloat16_errs_at_most_twice_as_much_as_transformers(mesh, client):
    mesh.add(SMOL, SMOL)
    assert mesh.model(SMOL)["dtype"] == "bfloat16"
    tokens = AutoTokenizer.from_pretrained(SMOL)(TEXT)["input_ids"]
    exact, theirs = (
        tiny.token_logprobs(AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype), tokens)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = scored(client, SMOL, max_tokens=0)[1]
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def test_a_chat_model_answers(mesh, client):
    mesh.add(SMOL, SMOL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = client.chat.completions.create(model=SMOL, messages=messages, temperature=0, max_tokens=200)
    assert "Paris" in answer.choices[0].message.content and answer.choices[0].finish_reason == "stop"
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(messages, add_generation_prompt=True)
    assert answer.usage.prompt_tokens == len(expected["input_ids"])
    assert client.models.retrieve(SMOL).max_model_len == 8192
