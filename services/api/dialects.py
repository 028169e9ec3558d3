"""OpenAI's chat and text completions: each body as a question, and each delta as a choice."""

import asyncio
from typing import Any, Protocol, cast

from ...engine.request import TokenEvent
from ..answer import Delta, Prompt, Question, spell, tokenize
from ..directory import ServedModel
from ..tokenizer import Vocabulary
from .schemas import ChatBody, Common, CompletionBody

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_INLINE_MESSAGES = 64
_USUAL_COMPLETION_TOKENS = 16


class Dialect(Protocol):
    """Made for one request."""

    body: Common
    id_prefix: str
    whole_object: str
    chunk_object: str

    async def question(self) -> Question: ...

    def whole(self, delta: Delta) -> dict[str, Any]:
        """A finished choice."""
        ...

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        """The choices of the chunks that a delta is streamed as."""
        ...


class Chat:
    """/v1/chat/completions."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        self.body: Common = body
        self._chat, self._model = body, model
        self._greeted: set[int] = set()

    async def question(self) -> Question:
        body, model = self._chat, self._model

        def render() -> str:
            return model.text.render([message.for_template() for message in body.messages], body.chat_template_kwargs)

        text = render() if len(body.messages) <= _INLINE_MESSAGES else await asyncio.to_thread(render)
        prompts = await tokenize(model, [text], add_special_tokens=False)  # the template has added them
        sampling = body.sampling(model, model.route.context, body.top_logprobs if body.logprobs else None, False)
        return Question(prompts, sampling, body.token_limit, body.n, body.stop, opens_text=True)

    def whole(self, delta: Delta) -> dict[str, Any]:
        message = {"role": "assistant", "content": delta.text, "refusal": None}
        return {
            "index": delta.index,
            "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": delta.finish,
        }

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        def chunk(content: dict[str, str], logprobs: Any = None, finish: str | None = None) -> dict[str, Any]:
            return {"index": delta.index, "delta": content, "logprobs": logprobs, "finish_reason": finish}

        chunks = []
        if delta.index not in self._greeted:
            self._greeted.add(delta.index)
            chunks.append(chunk({"role": "assistant", "content": ""}))
        if delta.text or delta.scores:
            chunks.append(chunk({"content": delta.text}, self._logprobs(delta)))
        if delta.finish:
            chunks.append(chunk({}, finish=delta.finish))
        return chunks

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {
                "token": _name(vocabulary, token),
                "logprob": _finite(logprob),
                "bytes": list(vocabulary.piece(token)),
            }

        if not self._chat.logprobs:
            return None
        vocabulary = self._model.text.vocabulary
        content = [
            entry(e.token, e.logprob) | {"top_logprobs": [entry(*top) for top in e.top]} for e, _ in delta.scores
        ]
        return {"content": content, "refusal": None}


class Completion:
    """/v1/completions."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        self.body: Common = body
        self._completion, self._model = body, model

    async def question(self) -> Question:
        body, model = self._completion, self._model
        if isinstance(body.prompt[0], str):
            prompts = await tokenize(model, cast(list[str], body.prompt), add_special_tokens=True, echo=body.echo)
        elif body.echo:
            prompts = await asyncio.to_thread(lambda: [spell(model, cast(list[int], tokens)) for tokens in body.prompt])
        else:
            prompts = [Prompt(cast(list[int], tokens)) for tokens in body.prompt]
        sampling = body.sampling(
            model, _USUAL_COMPLETION_TOKENS, body.logprobs, body.echo and body.logprobs is not None
        )
        return Question(prompts, sampling, body.token_limit, body.n, body.stop, opens_text=False)

    def whole(self, delta: Delta) -> dict[str, Any]:
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": self._logprobs(delta),
            "finish_reason": delta.finish,
        }

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        return [self.whole(delta)]

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        def best(event: TokenEvent) -> dict[str, float | None] | None:
            named: dict[str, float | None] = {}
            for token, logprob in (*event.top, (event.token, event.logprob)):
                named.setdefault(_name(vocabulary, token), _finite(logprob))  # two tokens can have one text
            return named if event.position else None

        if self._completion.logprobs is None:
            return None
        vocabulary = self._model.text.vocabulary
        return {
            "tokens": [_name(vocabulary, event.token) for event, _ in delta.scores],
            "token_logprobs": [_finite(event.logprob) for event, _ in delta.scores],
            "top_logprobs": [best(event) for event, _ in delta.scores],
            "text_offset": [offset for _, offset in delta.scores],
        }


def _name(vocabulary: Vocabulary, token: int) -> str:
    """A token's text or, as OpenAI writes a part of a character, its bytes."""
    piece = vocabulary.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
