"""What the controller knows, and what it tells gateways."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class MeshError(Exception):
    """A refusal that reaches the client with this HTTP status, code and request field."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, code, param)
        self.status, self.message, self.code, self.param = status, message, code, param

    def __str__(self) -> str:
        return self.message


def unknown_model(name: str) -> MeshError:
    """The error for a name that is not registered."""
    message = f"The model {name[:256]!r} is not registered. See /v1/models, or add it with `embermesh models add`."
    return MeshError(404, message, "model_not_found", "model")


class Replica(NamedTuple):
    """One model on one worker."""

    context: int
    resident: float  # the share of its weights on the device
    loading: bool
    running: int
    waiting: int


@dataclass
class WorkerState:
    """A worker as last reported. `replicas` has every checkpoint that it is ready to load."""

    id: str
    node: str
    pid: int
    address: tuple[str, int]  # differs for each process that has had this id
    replicas: Mapping[str, Replica] = field(default_factory=dict)

    @property
    def load(self) -> int:
        """Its requests, running or not."""
        return sum(replica.running + replica.waiting for replica in self.replicas.values())


class ModelRoute(NamedTuple):
    """How to serve one name."""

    checkpoint: str
    created: int
    context: int
    vocab_size: int
    able: tuple[str, ...]  # workers that can load it
    warm: tuple[str, ...]  # workers that hold it, or are loading it


class Routes(NamedTuple):
    """All that a gateway needs for warm requests."""

    started: bool  # the models that the mesh started with are ready, or have failed
    workers: Mapping[str, tuple[str, int]]
    models: Mapping[str, ModelRoute]
    unavailable: Mapping[str, str]  # registered names that cannot be served now, and why
