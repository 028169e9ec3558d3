"""The steps from what the mesh is to what it should be. Repeating one is harmless."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from .state import WorkerState


class Action(NamedTuple):
    """`install` readies a worker for a checkpoint. `retire` undoes that, once its requests have finished."""

    kind: str
    worker: str
    checkpoint: str


def reconcile(desired: Collection[str], workers: Iterable[WorkerState]) -> list[Action]:
    """Every worker is ready for exactly the desired checkpoints, so that a cold start only moves bytes."""
    actions = []
    for worker in workers:
        actions += (Action("install", worker.id, name) for name in desired if name not in worker.replicas)
        actions += (Action("retire", worker.id, name) for name in worker.replicas if name not in desired)
    return actions
