"""Starts the mesh: on a Ray of its own on this machine, or on a cluster that is running."""

import fcntl
import json
import logging
import os
import secrets
import shlex
import shutil
import socket
import time
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from ..actors.journal import open_store
from ..control.config import MeshConfig, is_loopback
from ..control.store import LEASE_S, StoreError
from .cli.progress import ModelProgress
from .lifetime import run_contained
from .quiet import HEAD, free_port, mesh_environment, quiet_environment, ray_token_path

_OBJECT_STORE_BYTES = 256 << 20  # only tokenizers pass through it
_POLL_S = 0.2
_LEAVE_CLUSTER_S = 30.0
_NAME = "embermesh"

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
        return run_contained(partial(_serve, config), _LEAVE_CLUSTER_S if config.address else 0)


def _serve(config: MeshConfig, scratch: Path) -> int:
    environment = mesh_environment(scratch)
    os.environ.update(environment)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        if config.address:
            _run_on_cluster(config, environment)
        else:
            _run_alone(config, environment, scratch)
        return 0
    except (LaunchError, StoreError) as error:
        Console(stderr=True, highlight=False, markup=False, soft_wrap=True).print(str(error))
        return 1
    except Exception:
        if (logs := scratch / "ray" / "session_latest" / "logs").exists():
            shutil.copytree(logs, config.home / "logs", dirs_exist_ok=True, ignore_dangling_symlinks=True)
            console.print(f"Ray's logs are in {config.home / 'logs'}.")
        raise


def _take_lease(config: MeshConfig) -> str:
    """Check the store, and return the name under which this mesh holds it. The lock on the home covers SQLite."""
    store, holder = open_store(config), secrets.token_hex(8) if config.redis else "home"
    deadline_s = time.monotonic() + LEASE_S + 1
    while not store.acquire(holder):
        if time.monotonic() > deadline_s:
            raise LaunchError("Another mesh is using this Redis database. Stop it, or name another in --redis.")
        time.sleep(_POLL_S)
    return holder


def _run_alone(config: MeshConfig, environment: dict[str, str], scratch: Path) -> None:
    holder, token_path, real_home = _take_lease(config), ray_token_path(config.home), str(Path.home())
    console.print("Starting Ray.")
    os.environ.update(quiet_environment(scratch, token_path))
    import ray  # only now, as it reads its settings when imported

    context = ray.init(
        address="local",
        namespace=_NAME,
        dashboard_port=free_port(8265),
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env={"env_vars": environment | {"HOME": real_home}},
        logging_level=logging.ERROR,
        _temp_dir=str(scratch / "ray"),
        _plasma_directory=str(scratch),  # so that a small /dev/shm will do
    )
    _run(config, holder, "127.0.0.1", f"http://{context.dashboard_url} (its token is in {token_path})")


def _run_on_cluster(config: MeshConfig, environment: dict[str, str]) -> None:
    holder = _take_lease(config)
    import ray
    from ray import serve
    from ray.autoscaler.sdk import request_resources
    from ray.exceptions import RayError

    try:
        runtime_env = {"env_vars": environment}
        context = ray.init(config.address, namespace=_NAME, runtime_env=runtime_env, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, RayError) as error:
        raise LaunchError(f"Cannot join Ray at {config.address}: {error}") from None
    head = next(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])
    if is_loopback(config.host) and head != ray.util.get_node_ip_address():
        raise LaunchError(f"The gateway runs on the head node, {head}. Run this there, or give --host 0.0.0.0.")
    if ray.util.list_named_actors() or serve.status().applications.keys() - {_NAME}:
        raise LaunchError("This cluster already runs a mesh or another Serve application, which owns its HTTP port.")
    serve.shutdown()  # what a mesh that was killed has left
    try:
        _run(config, holder, head, f"http://{context.dashboard_url}" if context.dashboard_url else "not running")
    finally:
        request_resources(bundles=[])
        serve.shutdown()


def _run(config: MeshConfig, holder: str, head: str, dashboard: str) -> None:
    import ray
    from ray import serve

    from .gateway import bind_gateway, start_actors

    actors, host = start_actors(config, holder), "127.0.0.1" if config.host == "localhost" else config.host
    serve.start("HeadOnly", {"host": host, "port": config.port}, logging_config={"log_level": "WARNING"})
    serve.run_many([serve.RunTarget(bind_gateway(config, actors), name=_NAME)], wait_for_applications_running=False)
    url = _url(head if host in ("0.0.0.0", "::") else host, config.port)
    _greet(config, url, _wait_until_ready(config, url, actors.controller))
    console.print(f"Ray dashboard: {dashboard}\n")
    ray.get(actors.controller.stopped.options(max_task_retries=-1).remote())


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _wait_until_ready(config: MeshConfig, url: str, controller: Any) -> list[dict[str, Any]]:
    """Show downloads until the gateway is healthy. Returns the models that can be served."""
    import ray
    from ray.exceptions import RayTaskError

    with ModelProgress(console) as progress, httpx.Client(trust_env=False) as client:
        while True:
            try:
                status: Any = ray.get(controller.status.remote())
            except RayTaskError as error:
                console.print(str(error.cause))
                continue
            progress.update(status["models"])
            if status["worker_errors"] and not (config.address and status["workers"]):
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


def _greet(config: MeshConfig, url: str, models: list[dict[str, Any]]) -> None:
    console.print(f"\nEmbermesh is serving at {url}/v1", style="bold")
    if not models:
        console.print(f"Add a model:\n  embermesh models add HuggingFaceTB/SmolLM2-135M-Instruct --url {url}")
    else:
        chat = models[0]["chat"]
        ask = {"messages": [{"role": "user", "content": "Hello"}]} if chat else {"prompt": "Hello"}
        body = shlex.quote(json.dumps({"model": models[0]["name"], **ask, "max_tokens": 64}))
        key = ' -H "Authorization: Bearer $EMBERMESH_API_KEY"' if config.keys else ""
        console.print(f"Try it:\n  curl {url}/v1/{'chat/' if chat else ''}completions{key} -d {body}")
