"""The mesh as a Ray Serve application."""

import secrets
from typing import Any, NamedTuple

import ray
from ray import serve
from starlette.types import ASGIApp

from ..actors.controller import Controller
from ..actors.logs import configure_logs
from ..actors.pool import CONTROLLER_NAME, POOL_NAME, DecodePool
from ..control.config import MeshConfig
from .quiet import HEAD

_MOST_OPEN_REQUESTS = 100_000  # Serve's own queue is not the place to wait: the engine's is
_ON_HEAD = {"num_cpus": 0, "resources": {HEAD: 0.001}}  # so that other nodes can come and go


class Gateway:
    """A Serve replica. Nothing in it may block the event loop, which carries every stream."""

    def __init__(self, config: MeshConfig, controller: Any, secret: bytes) -> None:
        configure_logs()
        self._config, self._controller, self._secret = config, controller, secret

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        from .api.app import create_app  # not at the top, where the launcher and Serve's controller would pay
        from .directory import Directory
        from .links import Links
        from .migration import Migrator

        links = Links(Directory(self._controller), self._secret, self._config.max_waiting)
        Migrator(links)
        return create_app(self._config, links)


class Actors(NamedTuple):
    """The actors end when nobody holds these handles any more."""

    pool: Any
    controller: Any
    secret: bytes  # of the workers' sockets


def start_actors(config: MeshConfig, holder: str) -> Actors:
    """Start the pool and the controller. `holder` names the mesh in the store's lease."""
    secret = secrets.token_bytes(32)
    options: dict[str, Any] = {**_ON_HEAD, "max_restarts": -1, "max_concurrency": 10_000}
    pool = ray.remote(DecodePool).options(name=POOL_NAME, max_task_retries=-1, **options).remote(config, secret)
    controller = (
        ray.remote(Controller).options(name=CONTROLLER_NAME, max_task_retries=3, **options).remote(config, holder)
    )
    return Actors(pool, controller, secret)


def bind_gateway(config: MeshConfig, actors: Actors) -> serve.Application:
    """The application that serves HTTP for a controller's mesh."""
    deployment = serve.deployment(
        name="gateway",
        max_ongoing_requests=_MOST_OPEN_REQUESTS,
        health_check_period_s=1,
        ray_actor_options=_ON_HEAD,
        logging_config={"enable_access_log": False},
    )
    return deployment(serve.ingress()(Gateway)).bind(config, actors.controller, actors.secret)
