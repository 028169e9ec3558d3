"""The mesh as a Ray Serve application."""

import secrets
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

from ..actors.controller import Controller
from ..actors.logs import configure_logs
from ..actors.pool import POOL_NAME, DecodePool
from ..control.config import MeshConfig

_MOST_OPEN_REQUESTS = 100_000  # Serve's own queue is not the place to wait: the engine's is


class Gateway:
    """A Serve replica. Nothing in it may block the event loop, which carries every stream."""

    def __init__(self, config: MeshConfig, controller: Any, secret: bytes) -> None:
        configure_logs()
        self._config, self._controller, self._secret = config, controller, secret

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        from .api.app import create_app  # not at the top, where the launcher and Serve's controller would pay
        from .directory import Directory
        from .links import Links

        return create_app(self._config, Links(Directory(self._controller), self._secret))


def start_actors(config: MeshConfig) -> tuple[Any, bytes]:
    """Start the pool and the controller. Returns the controller, and the secret of the workers' sockets."""
    secret = secrets.token_bytes(32)
    options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "max_concurrency": 10_000}
    ray.remote(DecodePool).options(name=POOL_NAME, lifetime="detached", **options).remote(config, secret)
    controller = ray.remote(Controller).options(name="controller", max_task_retries=3, **options).remote(config)
    return controller, secret


def bind_gateway(config: MeshConfig, controller: Any, secret: bytes) -> serve.Application:
    """The application that serves HTTP for a controller's mesh."""
    deployment = serve.deployment(
        name="gateway",
        max_ongoing_requests=_MOST_OPEN_REQUESTS,
        health_check_period_s=1,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )
    return deployment(serve.ingress()(Gateway)).bind(config, controller, secret)
