"""Cold starts on a CPU, from HTTP request to first token, beside llama.cpp's router switching models."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.loading import drop_from_page_cache
from benchmarks.mesh import Mesh
from benchmarks.peers import SMOL, add_llama_option, gguf_of, llama_server, report
from embermesh.services.load import Workload, open_session, request_body, time_request

TARGETS = {"warm": "-", "from DRAM": 4.0, "from SSD": 1.5}


def first_token_ms(url: str, model: str, prompt_tokens: int) -> float:
    """One request, on a new connection."""

    async def ask() -> float:
        async with open_session(url) as session:
            timing = await time_request(session, request_body(Workload(model, 1, 1, prompt_tokens, 1)))
        return 1000 * (timing.chunks_s[0] - timing.sent_s)

    return asyncio.run(ask())


def median_after(prepare: Callable[[], object], url: str, model: str, prompt_tokens: int, rounds: int) -> float:
    """The median first-token time after `prepare`, once whatever that set off has settled."""
    times = []
    for _ in range(rounds):
        prepare()
        time.sleep(0.5)
        times.append(first_token_ms(url, model, prompt_tokens))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_llama_option(parser)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    other, own = (gguf_of(options.llama_cpp, SMOL[size]) for size in ("135M", "360M"))

    def measure(url: str, model: str, chill: Callable[[str], None]) -> list[float]:
        first_token_ms(url, model, 1)
        preparations = (lambda: None, lambda: chill("dram"), lambda: chill("ssd"))
        return [median_after(prepare, url, model, options.prompt_tokens, options.rounds) for prepare in preparations]

    def demote(tier: str) -> None:
        mesh.evict("m", tier)
        for path in mesh.home.rglob("*.data"):
            drop_from_page_cache(path)

    def switch_away(tier: str) -> None:
        first_token_ms(router.url, other.stem, 1)
        if tier == "ssd":
            drop_from_page_cache(own)

    with tempfile.TemporaryDirectory(dir=options.llama_cpp) as name:  # so that both read from one disk
        with Mesh(Path(name), f"m={SMOL['360M']}", "--device", "cpu") as mesh:
            ours = measure(mesh.url, "m", demote)
            print("Our last cold start:", mesh.model("m")["last_cold_start"])
        flags = (
            "--models-dir",
            own.parent,
            "--models-max",
            1,
            "-t",
            len(os.sched_getaffinity(0)),
            "-c",
            2048,
            "--no-warmup",
        )
        with llama_server(options.llama_cpp, Path(name), *flags) as router:
            theirs = measure(router.url, own.stem, switch_away)
    rows = [(start, a, b, b / a, target) for (start, target), a, b in zip(TARGETS.items(), ours, theirs, strict=True)]
    report(("SmolLM2-360M, ms", "Embermesh", "llama.cpp", "times sooner", "target"), rows)


if __name__ == "__main__":
    main()
