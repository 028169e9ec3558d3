"""Starts Ray, Serve and the mesh on this machine."""

import fcntl
import json
import logging
import os
import shlex
import shutil
import socket
import time
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from ..control.config import MeshConfig
from ..control.store import SqliteStore
from .cli.progress import ModelProgress
from .lifetime import run_contained
from .quiet import free_port, quiet_environment, ray_token_path

_OBJECT_STORE_BYTES = 256 << 20  # only tokenizers pass through it
_POLL_S = 0.2

console = Console(highlight=False, markup=False, soft_wrap=True)


class LaunchError(Exception):
    """Why the mesh cannot start."""


def launch(config: MeshConfig) -> int:
    """Serve until a signal or `embermesh stop`, and return the exit status. Raises LaunchError."""
    try:
        config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (config.home / "lock").open("w")
    except OSError as error:
        raise LaunchError(f"Cannot use {config.home} as the home: {error.strerror}. Choose another --home.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LaunchError(f"Another mesh is using {config.home}. Stop it, or choose another --home.") from None
        try:  # HAProxy would share a port that is taken, and split the requests with its owner
            family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
            socket.create_server((config.host, config.port), family=family).close()
        except OSError as error:
            raise LaunchError(
                f"Cannot listen on {config.host}:{config.port}: {error.strerror}. Choose another --port or --host."
            ) from None
        return run_contained(partial(_serve, config))


def _serve(config: MeshConfig, scratch: Path) -> int:
    try:
        SqliteStore(config.home / "state.db")
        _run(config, scratch)
        return 0
    except (LaunchError, ValueError) as error:
        Console(stderr=True, highlight=False, markup=False, soft_wrap=True).print(str(error))
        return 1
    except Exception:
        logs = scratch / "ray" / "session_latest" / "logs"
        shutil.copytree(logs, config.home / "logs", dirs_exist_ok=True, ignore_dangling_symlinks=True)
        console.print(f"Ray's logs are in {config.home / 'logs'}.")
        raise


def _run(config: MeshConfig, scratch: Path) -> None:
    console.print("Starting Ray.")
    token_path, real_home = ray_token_path(config.home), str(Path.home())
    os.environ.update(quiet_environment(scratch, token_path))
    import ray  # only now, as it reads its settings when imported
    from ray import serve

    from .gateway import bind_gateway, start_actors

    context = ray.init(
        address="local",
        namespace="embermesh",
        dashboard_port=free_port(8265),
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env={"env_vars": {"HOME": real_home}},
        logging_level=logging.ERROR,
        _temp_dir=str(scratch / "ray"),
        _plasma_directory=str(scratch),  # so that a small /dev/shm will do
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    controller, secret = start_actors(config)
    host = "127.0.0.1" if config.host == "localhost" else config.host
    serve.start(http_options={"host": host, "port": config.port}, logging_config={"log_level": "WARNING"})
    serve.run_many(
        [serve.RunTarget(bind_gateway(config, controller, secret), name="embermesh")],
        wait_for_applications_running=False,
    )
    url = _url(host, config.port)
    models = _wait_until_ready(config, url, lambda: ray.get(controller.status.remote()))
    _greet(config, url, models, f"http://{context.dashboard_url}", token_path)
    ray.get(controller.stopped.options(max_task_retries=-1).remote())


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _wait_until_ready(config: MeshConfig, url: str, ask_status: Any) -> list[dict[str, Any]]:
    """Show downloads until the gateway is healthy. Returns the models that can be served."""
    with ModelProgress(console) as progress, httpx.Client(trust_env=False) as client:
        while True:
            status = ask_status()
            progress.update(status["models"])
            if status["worker_errors"]:
                raise LaunchError(f"A worker could not start: {next(iter(status['worker_errors'].values()))}")
            if status["started"] and _is_healthy(client, url):
                break
            time.sleep(_POLL_S)
    failed = {model["name"]: model["error"] for model in status["models"] if model["error"]}
    if config.models and all(model.name in failed for model in config.models):
        raise LaunchError("\n".join(failed.values()))
    for name, error in failed.items():
        console.print(f"{name} is not available. {error}")
    ready = [model for model in status["models"] if model["name"] not in failed]
    return sorted(ready, key=lambda model: model["name"] not in {spec.name for spec in config.models})


def _is_healthy(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health").is_success
    except httpx.HTTPError:
        return False


def _greet(config: MeshConfig, url: str, models: list[dict[str, Any]], dashboard: str, token_path: Path) -> None:
    console.print(f"\nEmbermesh is serving at {url}/v1", style="bold")
    if not models:
        console.print(f"Add a model:\n  embermesh models add HuggingFaceTB/SmolLM2-135M-Instruct --url {url}")
    else:
        chat = models[0]["chat"]
        ask = {"messages": [{"role": "user", "content": "Hello"}]} if chat else {"prompt": "Hello"}
        body = shlex.quote(json.dumps({"model": models[0]["name"], **ask, "max_tokens": 64}))
        key = ' -H "Authorization: Bearer $EMBERMESH_API_KEY"' if config.api_key else ""
        console.print(f"Try it:\n  curl {url}/v1/{'chat/' if chat else ''}completions{key} -d {body}")
    console.print(f"Ray dashboard: {dashboard} (its token is in {token_path})\n")
