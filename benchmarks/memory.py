"""The mesh's memory over 10,000 requests, to three models that do not fit its budgets together."""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path

import psutil

from benchmarks.mesh import Mesh
from benchmarks.peers import report
from benchmarks.shapes import random_model
from embermesh.services.load import Workload, open_session, request_body, time_request

DEVICE_MIB, DRAM_MIB = 224, 128
STREAMS = 16


async def send(url: str, requests: int) -> None:
    """Requests of mixed sizes and settings."""

    async def stream() -> None:
        for _ in remaining:
            workload = Workload(
                random.choice("aaabbc"), 1, 1, random.randint(1, 24), random.randint(1, 6), random.random()
            )
            await time_request(session, request_body(workload) | {"logprobs": random.choice([None, 2])})

    remaining = iter(range(requests))
    async with open_session(url) as session:
        await asyncio.gather(*(stream() for _ in range(STREAMS)))


def measure(mesh: Mesh) -> tuple[float | int, ...]:
    """Proportional set sizes in MiB, which count shared weights once, then descriptors and threads."""
    status, processes = mesh.status(), mesh.processes()
    engine = [psutil.Process(status["workers"][0]["pid"]), psutil.Process(status["nodes"][0]["loader"]["pid"])]
    sizes = (sum(process.memory_full_info().pss for process in group) / 2**20 for group in (engine, processes))
    loads = sum(model["loads"] for model in status["models"])
    return *sizes, sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes), loads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    requests, budgets = (
        parser.parse_args().requests,
        ("--device-memory", f"{DEVICE_MIB}MiB", "--dram", f"{DRAM_MIB}MiB"),
    )
    with tempfile.TemporaryDirectory() as name:
        models = [f"{model}={random_model(Path(name, model), 'small', seed)}" for seed, model in enumerate("abc")]
        with Mesh(Path(name), *models, "--device", "cpu", *budgets) as mesh:
            for model in "abc":
                mesh.evict(model, "ssd")
            rows: list[tuple[object, ...]] = [(0, *measure(mesh))]
            for part in range(1, 6):
                asyncio.run(send(mesh.url, requests // 5))
                rows.append((requests * part // 5, *measure(mesh)))
    print(f"Budgets: --device-memory {DEVICE_MIB} MiB, --dram {DRAM_MIB} MiB")
    report(("requests", "worker + loader, MiB", "whole mesh, MiB", "descriptors", "threads", "loads"), rows)


if __name__ == "__main__":
    main()
