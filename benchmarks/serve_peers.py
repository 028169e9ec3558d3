"""Plain Ray Serve with transformers, as a peer: each model scaling from zero, or all multiplexed on one replica."""

import argparse
import asyncio
import json
import os
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from embermesh.services.lifetime import run_contained
from embermesh.services.quiet import mesh_environment, quiet_environment, ray_token_path


def load_model(folder: str) -> Any:
    """In float32 where the CPU has no bf16 instructions, since transformers is then several times faster."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if native else torch.float32)


_one_step_at_a_time = threading.Lock()  # two at once would fight over the cores


async def generate(model: Any, body: dict[str, Any]) -> AsyncIterator[str]:
    """Greedy tokens as server-sent events. Requests take turns, a token each."""
    import torch

    def step(tokens: list[int], cache: Any) -> tuple[list[int], Any]:
        with _one_step_at_a_time, torch.inference_mode():
            output = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        return [int(output.logits[0, -1].argmax())], output.past_key_values

    tokens, cache = body["prompt"], None
    for _ in range(body["max_tokens"]):
        tokens, cache = await asyncio.to_thread(step, tokens, cache)
        yield f"data: {json.dumps({'choices': [{'text': str(tokens[0])}]})}\n\n"
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
    yield f"data: {json.dumps({'usage': usage})}\n\n"


def run(options: argparse.Namespace, scratch: Path) -> int:
    """Serve until killed, with the same fast proxy as the mesh."""
    environment = mesh_environment(scratch) | {
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    os.environ.update(environment | quiet_environment(scratch, ray_token_path(scratch)))
    import ray
    from ray import serve
    from starlette.responses import Response, StreamingResponse

    from benchmarks import serve_peers as here  # which replicas can import, unlike __main__

    folders = {folder.name: str(folder) for folder in options.models}

    @serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
    class Multiplexed:
        @serve.multiplexed(max_num_models_per_replica=options.fit)
        async def model(self, name: str) -> Any:
            return await asyncio.to_thread(here.load_model, folders[name])

        async def __call__(self, request: Any) -> Any:
            if request.method == "GET":
                await asyncio.to_thread(here.load_model, next(iter(folders.values())))  # so that imports are done
                return Response()
            body = await request.json()
            return StreamingResponse(here.generate(await self.model(body["model"]), body))

    scaling = {"min_replicas": 0, "max_replicas": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}
    scaling |= {"look_back_period_s": 1, "metrics_interval_s": 0.2}

    @serve.deployment(
        max_ongoing_requests=1000,
        autoscaling_config=scaling,
        ray_actor_options={"num_cpus": 1},
        graceful_shutdown_wait_loop_s=0.1,
    )
    class Single:
        def __init__(self, folder: str) -> None:
            self._model = here.load_model(folder)

        async def __call__(self, body: dict[str, Any]) -> AsyncIterator[str]:
            async for event in here.generate(self._model, body):
                yield event

    @serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
    class Router:
        def __init__(self, **models: Any) -> None:
            self._models = models

        async def __call__(self, request: Any) -> Any:
            if request.method == "GET":
                return Response()
            body = await request.json()
            return StreamingResponse(self._models[body["model"]].options(stream=True).remote(body))

    # One logical CPU per replica is what limits the models in memory.
    ray.init(
        "local",
        num_cpus=options.fit,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=str(scratch / "ray"),
    )
    serve.start(http_options={"host": "127.0.0.1", "port": options.port})
    singles = {name: Single.options(name=name).bind(folder) for name, folder in folders.items()}
    serve.run(Multiplexed.bind() if options.multiplex else Router.bind(**singles))
    time.sleep(3600)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--fit", type=int, required=True, help="how many models may be in memory")
    parser.add_argument("--multiplex", action="store_true")
    arguments = parser.parse_args()
    sys.exit(run_contained(lambda scratch: run(arguments, scratch)))
