"""Each allocation policy's share in the simulator on 16 nodes, and the time to place a request at 1,000."""

import argparse
import random
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks.peers import report
from benchmarks.traces import read_trace
from embermesh.control.allocator import Allocator
from embermesh.control.estimates import Estimates
from embermesh.control.index import Copy, Index, ModelState, NodeState, Replica, WorkerState
from embermesh.control.simulator import Costs, RandomAllocator, Shape, Simulator
from embermesh.services.load import percentiles

# SmolLM2-360M on two Zen 3 cores, as `benchmarks.cpu` and `benchmarks.cold` measure it. Peers are 10 Gbit/s away.
COSTS = Costs(690 << 20, 0.002, 3.2e-3, 0.8e-6, 0.021, 120e9, 4.6e9, 1.25e9)
SHAPE = Shape(nodes=16, device_models=2, dram_models=2, ssd_models=16)
POLICIES = {
    "random": RandomAllocator,
    "locality": partial(Allocator, migrate=False, forecast=False),
    "locality + migration": partial(Allocator, forecast=False),
    "locality + forecast": partial(Allocator, migrate=False),
    "all three": Allocator,
}


def simulate(path: Path, requests: int, per_s: float, shrink: float) -> None:
    """The models' weights total four times the cluster's DRAM."""
    models = [f"m{number}" for number in range(4 * SHAPE.nodes * SHAPE.dram_models)]
    trace, rows, baseline = read_trace(path, models, requests, per_s, shrink), [], None
    for name, policy in POLICIES.items():
        simulator = Simulator(COSTS, SHAPE, models, policy)
        jobs = simulator.run(trace)
        startup_ms = 1000 * statistics.mean(job.startup_s or 0 for job in jobs)
        first = percentiles([job.first_token_s or 0 for job in jobs], 1000) or {}
        baseline = baseline or startup_ms
        rows.append((name, startup_ms, baseline / startup_ms, first["p50"], first["p99"], simulator.migrations))
    print(f"{per_s} requests/s, {len(models)} models; the target is 4 times lower than random")
    report(("policy", "mean start-up, ms", "times lower", "first token p50", "p99", "migrations"), rows)


def time_placement(nodes: int = 1000, models: int = 10_000) -> None:
    """Four in five workers are full of running models, and popular checkpoints are on hundreds of nodes."""
    draw, index, size = random.Random(0), Index(Estimates(gpu=True)), 16 << 30
    names, weights = [f"m{number}" for number in range(models)], [1 / rank for rank in range(1, models + 1)]
    contexts, busy = dict.fromkeys(names, 8192), Replica(1.0, False, 8, 0, size + (1 << 30), 8000, 0, 200)
    for name in names:
        index.add_model(name, ModelState(size, 64))
    for node in map(str, range(nodes)):
        stored = list(dict.fromkeys(draw.choices(names, weights, k=40) + draw.sample(names, 20)))
        index.nodes[node] = NodeState(8 * size, 64 * size)
        index.set_copies(node, {name: Copy(float(place < 8), True) for place, name in enumerate(stored)})
        index.add_worker(WorkerState(node, node, 72 << 30, 72 << 30, contexts))
        index.set_replicas(node, dict.fromkeys(stored[:4], busy if draw.random() < 0.8 else Replica(1.0)))
    allocator, times = Allocator(index), []
    for name in draw.choices(names, weights, k=1000) + draw.sample(names, 1000):
        began_s = time.perf_counter()
        allocator.place(name, 1000, (), 0.0)
        times.append(time.perf_counter() - began_s)
    figures = percentiles(times, 1000) or {}
    report(
        (f"{nodes} nodes, {models} models", "p50", "p99", "target p99"),
        [("placing, ms", figures["p50"], figures["p99"], 1)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the Azure LLM inference trace, as a CSV")
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--rates", type=float, nargs="+", default=[4.0, 8.0, 14.0], help="requests a second")
    parser.add_argument("--shrink", type=float, default=8.0, help="divides every request's tokens")
    options = parser.parse_args()
    for per_s in options.rates:
        simulate(options.trace, options.requests, per_s, options.shrink)
    time_placement()


if __name__ == "__main__":
    main()
