"""The body of /admin/status."""

import asyncio
import os
from typing import Any

from .fleet import Fleet
from .registry import Model, Registry
from .waiting import spawn

_PATIENCE_S = 2.0  # for fresh figures, after which a worker's last report stands in
_TIERS = ("device", "dram", "ssd", "remote")


async def mesh_status(fleet: Fleet, registry: Registry) -> dict[str, Any]:
    """Ask every loader and worker, and join their answers."""
    asked = {node: asyncio.ensure_future(loader.status.remote()) for node, loader in fleet.members.loaders.items()}
    if pending := [*asked.values(), *(spawn(fleet.refresh(worker)) for worker in fleet.workers)]:
        await asyncio.wait(pending, timeout=_PATIENCE_S)
    nodes = {node: answer.result() for node, answer in asked.items() if answer.done() and not answer.exception()}
    workers = [
        {"id": worker.id, "role": "decode", "node": worker.node, "pid": worker.pid}
        | {key: value for key, value in fleet.reports[worker.id].items() if key != "models"}
        for worker in fleet.workers.values()
    ]
    return {
        "controller": {"pid": os.getpid()},
        "started": registry.started,
        "device": "cuda" if fleet.members.gpu else "cpu",
        "nodes": [
            {"id": node, "loader": {"pid": found["pid"]}, "tiers": found["tiers"]} for node, found in nodes.items()
        ],
        "workers": sorted(workers, key=lambda worker: worker["id"]),
        "worker_errors": fleet.members.errors,
        "models": [_model_status(model, fleet, nodes) for _, model in sorted(registry.models.items())],
    }


def _model_status(model: Model, fleet: Fleet, nodes: dict[str, Any]) -> dict[str, Any]:
    name, checkpoint = model.spec.name, model.checkpoint
    status = {
        "name": name,
        "source": model.spec.source,
        "state": "preparing" if model.preparing else "ready" if checkpoint else "failed",
        "error": model.error,
        "progress": next((node["progress"][name] for node in nodes.values() if name in node["progress"]), None),
        "tier": "remote",
    }
    if not checkpoint:
        return status
    copies = {node: copy for node, found in nodes.items() if (copy := found["checkpoints"].get(checkpoint.id))}
    replicas = {w: replica for w in fleet.workers if (replica := fleet.reports[w]["models"].get(checkpoint.id))}
    resident = max((replica["resident"] for replica in replicas.values()), default=0.0)
    tiers = [copy["tier"] for copy in copies.values()] + ["device" if resident == 1 else "remote"]
    return status | {
        "tier": min(tiers, key=_TIERS.index),
        "resident": resident,
        "revision": checkpoint.revision,
        "family": checkpoint.meta["family"],
        "chat": checkpoint.meta["chat"],
        "dtype": checkpoint.meta["architecture"]["dtype"],
        "size_bytes": checkpoint.size_bytes,
        "loads": sum(replica["loads"] for replica in replicas.values()),
        "last_cold_start": _last_cold_start(replicas, copies, fleet),
        "nodes": {
            node: {key: value for key, value in copy.items() if key != "last_load"} for node, copy in copies.items()
        },
        "workers": {
            w: {key: value for key, value in replica.items() if key != "cold_start"} for w, replica in replicas.items()
        },
    }


def _last_cold_start(replicas: dict[str, Any], copies: dict[str, Any], fleet: Fleet) -> dict[str, Any] | None:
    """The worker's times, with the stages of its node's loader. Stages overlap, so they need not add up."""
    starts = {worker: replica["cold_start"] for worker, replica in replicas.items() if replica["cold_start"]}
    if not starts:
        return None
    worker = max(starts, key=lambda worker: starts[worker]["began_at"])
    last_load = copies.get(fleet.workers[worker].node, {}).get("last_load") or {}
    return {"worker": worker, **starts[worker], "stages": last_load.get("stages", {})}
