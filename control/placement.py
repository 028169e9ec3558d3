"""Where a cold request goes."""

from collections.abc import Iterable

from .state import WorkerState


def place(checkpoint: str, workers: Iterable[WorkerState]) -> str | None:
    """The worker that holds most of the model, then the least busy, then the emptiest. None if none can load it."""

    def cost(worker: WorkerState) -> tuple[float, int, float]:
        own = worker.replicas[checkpoint]
        return -1 if own.loading else -own.resident, worker.load, sum(r.resident for r in worker.replicas.values())

    best = min((worker for worker in workers if checkpoint in worker.replicas), key=cost, default=None)
    return best and best.id
