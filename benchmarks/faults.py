"""Seeded faults under load on a cluster. Every stream must end, with the text of an undisturbed run."""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.cluster import Cluster
from benchmarks.mesh import Mesh, wait_for
from benchmarks.peers import report
from benchmarks.shapes import random_model
from benchmarks.streams import Stream

NODES = 3
FAULTS = [("drain", "worker")] + [
    (how, victim) for victim in ("worker", "loader", "node", "controller", "redis") for how in ("kill", "stop")
]
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"n": 2, "top_k": 50},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": ["w77 w", "w123 "]},
]
_STREAMS = 3
_REDIS_AWAY_S = 2.5


class FaultRun:
    """Keeps a few streams open, each a repeat of a request that first ran undisturbed."""

    def __init__(self, cluster: Cluster, mesh: Mesh, models: list[str], tokens: int, seed: int) -> None:
        self.counted = Counter[tuple[str, str]]()
        self.streams = self.broken = self.differing = 0
        self._cluster, self._mesh, self._models, self._draw = cluster, mesh, models, random.Random(seed)
        common = {"prompt": "w5 w6 w7", "max_tokens": tokens, "ignore_eos": True, "seed": seed}
        self._bodies = [common | settings | {"model": model} for model in models for settings in _SETTINGS]
        self._expected = [Stream(mesh.url, body).result() for body in self._bodies]
        self._open: list[tuple[int, Stream]] = []

    def strike(self, how: str, victim: str) -> None:
        """Cause one fault to a part that is at work, and wait until the mesh is whole again."""
        status, worker = wait_for(self._busy_worker, 180)
        number = signal.SIGKILL if how == "kill" else signal.SIGSTOP
        node = next(node for node in status["nodes"] if node["id"] == worker["node"])
        pid = {"worker": worker["pid"], "loader": node["loader"]["pid"], "controller": status["controller"]["pid"]}.get(
            victim
        )
        if how == "drain":
            self._mesh.admin("POST", "drain", worker=worker["id"]).raise_for_status()
            self._mesh.admin("POST", "undrain", worker=worker["id"]).raise_for_status()
        elif victim == "redis":
            self._strike_redis(number)
        elif victim == "node":
            self._cluster.signal_node(node["ray_node_id"], number)
            wait_for(lambda: all(other["id"] != node["id"] for other in self._status().get("nodes", [node])))
            self._cluster.signal_node(node["ray_node_id"], signal.SIGKILL)
            self._cluster.add_node()
        elif pid:
            os.kill(pid, number)
            self._top_up()
            wait_for(lambda: (now := self._status()) and pid not in _pids(now))
        self.counted[how, victim] += 1
        wait_for(self._is_whole, 180)

    def finish(self) -> None:
        """Wait for the open streams."""
        self._collect(wait=True)

    def _strike_redis(self, number: signal.Signals) -> None:
        redis = self._cluster.redis
        redis.process.send_signal(number)
        time.sleep(_REDIS_AWAY_S)
        self._top_up()
        if number == signal.SIGSTOP:
            redis.process.send_signal(signal.SIGCONT)
        else:
            redis.close()
            redis.start(empty=self._draw.random() < 0.5)
        wait_for(lambda: redis.client.hexists("{embermesh}:state", f"models/{self._models[0]}"))

    def _busy_worker(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """A worker that is running requests. Its node's loader holds the weights that it computes on."""
        self._top_up()
        status = self._status()
        busy = [worker for worker in status.get("workers", []) if worker["running"]]
        return (status, self._draw.choice(busy)) if busy and status["started"] else None

    def _is_whole(self) -> bool:
        status = self._status()
        ready = status.get("started") and all(len(model.get("workers", ())) == NODES for model in status["models"])
        return bool(ready and len(status["nodes"]) == NODES and not status["controller"]["store_error"])

    def _status(self) -> dict[str, Any]:
        time.sleep(0.1)
        response = self._mesh.admin("GET", "status")
        return response.json() if response.is_success else {}

    def _top_up(self) -> None:
        self._collect(wait=False)
        while len(self._open) < _STREAMS:
            index = self._draw.randrange(len(self._bodies))
            self._open.append((index, Stream(self._mesh.url, self._bodies[index])))

    def _collect(self, wait: bool) -> None:
        for index, stream in [(index, stream) for index, stream in self._open if wait or stream.ended]:
            self._open.remove((index, stream))
            self.streams += 1
            try:
                self.differing += stream.result() != self._expected[index]
            except RuntimeError as error:
                print(error, flush=True)
                self.broken += 1


def _pids(status: dict[str, Any]) -> list[int]:
    return [
        status["controller"]["pid"],
        *(w["pid"] for w in status["workers"]),
        *(n["loader"]["pid"] for n in status["nodes"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name), NODES) as cluster:
        models = [f"{model}={random_model(Path(name, model), 'tiny', seed)}" for seed, model in enumerate("ab")]
        Path(name, "mesh.yaml").write_text("device: cpu\npools: {decode: {hang_timeout_s: 2}}")
        with cluster.mesh(
            *models, "--dtype", "float32", "--dram", "256MiB", "--config", Path(name, "mesh.yaml")
        ) as mesh:
            run = FaultRun(cluster, mesh, ["a", "b"], 600, options.seed)
            with suppress(KeyboardInterrupt):
                for number, fault in enumerate(random.Random(options.seed).choices(FAULTS, k=options.faults)):
                    print(
                        number,
                        *fault,
                        f"({run.streams} streams, {run.broken} broken, {run.differing} differing)",
                        flush=True,
                    )
                    run.strike(*fault)
            run.finish()
    report(("fault", "victim", "count"), [(*fault, count) for fault, count in sorted(run.counted.items())])
    report(
        ("faults", "streams", "broken", "with other text", "target"),
        [(run.counted.total(), run.streams, run.broken, run.differing, "0 and 0")],
    )


if __name__ == "__main__":
    main()
