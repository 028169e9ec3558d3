"""The routing table, from the controller's state."""

from ..control.state import ModelRoute, Routes
from .fleet import Fleet
from .registry import Registry


def build_routes(fleet: Fleet, registry: Registry, before: Routes) -> Routes:
    """Workers are listed as the pool knows them, so one that a new controller has not heard from keeps its streams."""
    index, models, unavailable = fleet.index, {}, {}
    for name, model in registry.models.items():
        if not (checkpoint := model.checkpoint):
            unavailable[name] = model.error if model.error and not model.preparing else "It is still being prepared."
            continue
        architecture = checkpoint.meta["architecture"]
        contexts = {w.id: w.contexts[checkpoint.id] for w in index.workers.values() if checkpoint.id in w.contexts}
        last_context = before.models[name].context if name in before.models else architecture["max_context"]
        models[name] = ModelRoute(
            checkpoint=checkpoint.id,
            created=model.created,
            context=min(contexts.values(), default=last_context),
            vocab_size=architecture["vocab_size"],
            able=tuple(worker for worker in contexts if worker not in index.draining) or tuple(contexts),
            warm=tuple(worker for worker in index.models[checkpoint.id].serving if worker in contexts),
        )
    return Routes(
        started=before.started or (registry.started and fleet.settled),
        workers={name: member.address for name, member in fleet.members.workers.items() if member.address},
        models=models,
        unavailable=unavailable,
        moves={f"{move.checkpoint} {move.source} {at_s}": move for move, at_s in index.moves.values()},
    )
