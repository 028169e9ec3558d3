"""Text in and out, through the OpenAI client."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from tests import tiny

HELLO = [{"role": "user", "content": "hello"}]
SCRIPT = "a🙂b 漢字 STOP.STOX end"


@pytest.fixture(scope="module")
def say(mesh, client, tmp_path_factory):
    """Ask the scripted model, streamed and not, and check that both agree."""
    mesh.add("scripted", tiny.scripted(tmp_path_factory.mktemp("scripted"), SCRIPT))

    def ask(**settings):
        settings = {"model": "scripted", "prompt": [tiny.BOS], "max_tokens": 100, "temperature": 0} | settings
        whole = client.completions.create(**settings).choices[0]
        chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **settings)]
        assert "".join(chunk.text for chunk in chunks) == whole.text
        assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == [whole.finish_reason]
        return whole.text, whole.finish_reason

    return ask


def test_characters_that_span_tokens_arrive_whole(say):
    assert say() == (SCRIPT, "stop")


def test_a_character_cut_by_the_token_limit_is_replaced(say):
    assert say(max_tokens=3) == ("a\ufffd", "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("STOP", "a🙂b 漢字 "),
        (["STOX", "end"], "a🙂b 漢字 STOP."),
        ("漢", "a🙂b "),
        ("ending", SCRIPT),
        ("STOQ", SCRIPT),
        ("a", ""),
    ],
)
def test_text_ends_before_a_stop_string_and_half_matches_are_released(say, stop, text):
    assert say(stop=stop) == (text, "stop")


def test_a_stop_string_does_not_count_before_min_tokens(say):
    assert say(stop="STO", extra_body={"min_tokens": 17}) == ("a🙂b 漢字 STOP.", "stop")


def test_a_stop_string_inside_one_token(client):
    word = {str(tiny.VOCAB - 1): 100}
    choice = client.completions.create(model="tiny", prompt="x", logit_bias=word, stop="ll").choices[0]
    assert (choice.text, choice.finish_reason) == ("he", "stop")


@pytest.mark.parametrize("token", [tiny.END, 100, tiny.EOS])
def test_every_end_token_stops_unless_ignored_or_too_early(client, token):
    def ask(**extra):
        answer = client.chat.completions.create(
            model="tiny", messages=HELLO, max_tokens=5, logit_bias={token: 100}, extra_body=extra
        )
        return answer.usage.completion_tokens, answer.choices[0].finish_reason

    assert ask() == (1, "stop")
    assert ask(min_tokens=3) == (4, "stop")
    assert ask(ignore_eos=True) == (5, "length")
    assert ask(ignore_eos=True, stop_token_ids=[token]) == (1, "stop")


def test_bos_is_added_once(client, tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=1).usage.prompt_tokens == len(
        expected
    )
    assert client.completions.create(model="tiny", prompt="hello", max_tokens=1).usage.prompt_tokens == 2


def test_text_parts_give_the_same_answer_as_strings(client):
    strings = [{"role": role, "content": "one two"} for role in ("system", "user", "assistant", "user")]
    parts = [m | {"content": [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]} for m in strings]
    first, second = (
        client.chat.completions.create(model="tiny", messages=messages, seed=1, max_tokens=9)
        for messages in (strings, parts)
    )
    assert (first.choices, first.usage.prompt_tokens) == (second.choices, second.usage.prompt_tokens)
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with pytest.raises(openai.BadRequestError, match="image_url"):
        client.chat.completions.create(model="tiny", messages=image)


def test_null_fields_and_no_tools_count_as_absent(mesh):
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    message = {"role": "assistant", "content": None, "tool_calls": None, "refusal": None, "annotations": []}
    body = {"model": "tiny", "messages": [message, *HELLO], "max_tokens": 5, "seed": 3}
    plain = mesh.http.post("/v1/chat/completions", json=body).raise_for_status()
    marked = b"\xef\xbb\xbf" + json.dumps(dict.fromkeys(fields) | body | {"tools": [], "stream": None}).encode()
    assert mesh.http.post("/v1/chat/completions", content=marked).json()["choices"] == plain.json()["choices"]


def test_a_chat_stream_adds_up_to_the_whole_answer(mesh):
    strict = openai.OpenAI(base_url=mesh.url + "/v1", api_key="api-secret", _strict_response_validation=True)
    settings = {"model": "tiny", "messages": HELLO, "seed": 5, "n": 3, "max_completion_tokens": 30}
    settings |= {"logprobs": True, "top_logprobs": 2}
    whole = strict.chat.completions.create(**settings)
    *chunks, last = strict.chat.completions.create(stream=True, stream_options={"include_usage": True}, **settings)
    assert last.choices == [] and not any(chunk.usage for chunk in chunks)
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        entries = [entry for part in own if part.logprobs for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert all(len(entry.top_logprobs) == 2 for entry in entries)
    assert len({choice.message.content for choice in whole.choices}) == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token(client, max_tokens):
    prompts = [tiny.prompt(40, 1), tiny.prompt(1, 2), tiny.prompt(300, 3)]
    reference = tiny.build(max_position_embeddings=32768)
    for _ in range(2):  # the second time, the prompts are in the prefix cache
        answer = client.completions.create(model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens)
        assert answer.usage.completion_tokens == 3 * max_tokens
        for prompt, choice in zip(prompts, answer.choices, strict=True):
            scores = choice.logprobs
            assert len(scores.tokens) == len(scores.text_offset) == len(scores.top_logprobs) == len(prompt) + max_tokens
            assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
            expected = tiny.token_logprobs(reference, prompt).tolist()
            assert scores.token_logprobs[1 : len(prompt)] == pytest.approx(expected, abs=1e-3)


def test_echo_returns_the_prompts_text_with_offsets(client):
    choice = client.completions.create(model="tiny", prompt="hello é", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert choice.text == "hello é"
    assert choice.logprobs.tokens == ["<s>", "hello", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert choice.logprobs.text_offset == [0, 0, 5, 6, 6]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-9}])
def test_each_filter_can_narrow_sampling_to_the_best_token(client, narrow):
    greedy = client.completions.create(model="tiny", prompt="hello", temperature=0)
    assert client.completions.create(model="tiny", prompt="hello", extra_body=narrow).choices == greedy.choices


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}])
def test_each_penalty_discourages_repeats(client, penalty):
    def distinct(**extra):
        answer = client.completions.create(
            model="tiny",
            prompt="hello",
            temperature=0,
            max_tokens=80,
            logprobs=0,
            extra_body={"ignore_eos": True} | extra,
        )
        return len(set(answer.choices[0].logprobs.tokens))

    assert distinct(**penalty) > distinct()


def test_usage_counts_cached_tokens(client):
    first, second = (client.completions.create(model="tiny", prompt=tiny.prompt(70, 77), n=2).usage for _ in range(2))
    assert (first.prompt_tokens, first.prompt_tokens_details.cached_tokens) == (70, 0)
    assert second.prompt_tokens_details.cached_tokens == 64
    other_team = client.with_options(api_key="blue-secret").completions.create(model="tiny", prompt=tiny.prompt(70, 77))
    assert other_team.usage.prompt_tokens_details.cached_tokens == 0
