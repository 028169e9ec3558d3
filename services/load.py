"""Streams completions from any OpenAI-compatible server, and times them."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp

_FIRST_TOKEN_ID = 100  # below this, many vocabularies keep their special tokens


class LoadError(Exception):
    """The server refused a request, or broke off."""


class Workload(NamedTuple):
    """Prompts are random token ids, so that their length is exact and they share no prefix."""

    model: str
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    temperature: float = 0.0
    max_token_id: int = 10_000


class Timing(NamedTuple):
    """One request: when it was sent, when each chunk came, and the server's counts."""

    sent_s: float
    chunks_s: list[float]
    prompt_tokens: int
    output_tokens: int


async def time_request(session: aiohttp.ClientSession, body: dict[str, Any]) -> Timing:
    """Stream one completion. Chunks are only timed, and not parsed, so that the client stays out of the way."""
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    sent_s, chunks_s, last = time.perf_counter(), [], b"{}"
    async with session.post("v1/completions", data=data, headers={"Content-Type": "application/json"}) as response:
        if response.status != 200:
            raise LoadError(f"The server answered HTTP {response.status}: {(await response.text())[:500]}")
        async for line in response.content:
            if line.startswith(b"data:") and b"{" in line:
                last = line[5:]
                if b'"text"' in line:
                    chunks_s.append(time.perf_counter())
    if not (usage := json.loads(last).get("usage")) or not chunks_s:
        raise LoadError(f"A stream ended without its text and usage: {last[:500].decode(errors='replace')}")
    return Timing(sent_s, chunks_s, usage["prompt_tokens"], usage["completion_tokens"])


def request_body(workload: Workload) -> dict[str, Any]:
    """A request with a fresh prompt."""
    return {
        "model": workload.model,
        "prompt": random.choices(range(_FIRST_TOKEN_ID, workload.max_token_id + 1), k=workload.prompt_tokens),
        "max_tokens": workload.output_tokens,
        "temperature": workload.temperature,
        "ignore_eos": True,
    }


def open_session(url: str, headers: dict[str, str] | None = None) -> aiohttp.ClientSession:
    """A session without limits on connections or time."""
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None, sock_connect=10)
    return aiohttp.ClientSession(url + "/", headers=headers, connector=connector, timeout=timeout)


async def run_workload(url: str, workload: Workload, headers: dict[str, str] | None = None) -> list[Timing]:
    """Keep `concurrency` requests open until all are done, after one short one that loads the model."""
    timings: list[Timing] = []
    remaining = iter(range(workload.requests))

    async def stream() -> None:
        for _ in remaining:
            timings.append(await time_request(session, request_body(workload)))

    try:
        async with open_session(url, headers) as session:
            await time_request(session, request_body(workload._replace(prompt_tokens=4, output_tokens=2)))
            await asyncio.gather(*(stream() for _ in range(workload.concurrency)))
    except aiohttp.ClientError as error:
        raise LoadError(f"A request to {url} failed: {error}") from None
    return timings


def percentiles(values: Sequence[float], scale: float = 1.0) -> dict[str, float] | None:
    """By nearest rank."""
    ordered = sorted(values)
    return {f"p{p}": scale * ordered[-(-len(ordered) * p // 100) - 1] for p in (50, 95, 99)} if ordered else None


def summarise(timings: Sequence[Timing]) -> dict[str, Any]:
    """Throughput counts from the first request to the last token, so it includes prefill."""
    seconds = max(t.chunks_s[-1] for t in timings) - min(t.sent_s for t in timings)
    per_token = [(t.chunks_s[-1] - t.chunks_s[0]) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    gaps = [b - a for t in timings for a, b in itertools.pairwise(t.chunks_s[: t.output_tokens])]
    return {
        "requests": len(timings),
        "seconds": seconds,
        "first_token_ms": percentiles([t.chunks_s[0] - t.sent_s for t in timings], 1000),
        "per_token_ms": percentiles(per_token, 1000),
        "token_gap_ms": percentiles(gaps, 1000),
        "prompt_tokens_per_s": sum(t.prompt_tokens for t in timings) / seconds,
        "output_tokens_per_s": sum(t.output_tokens for t in timings) / seconds,
        "requests_per_s": len(timings) / seconds,
    }
