"""`embermesh models`."""

import threading
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from .client import DEFAULT_URL, AdminKey, Url, checked, connect, fail
from .status import print_models

app = typer.Typer(help="Add, list and remove models.", no_args_is_help=True)


@app.command()
def add(
    model: Annotated[str, typer.Argument(help="A hub id, folder or URL, alone or as NAME=SOURCE.")],
    dtype: Annotated[str | None, typer.Option(help="auto, bfloat16, float16 or float32. [default: the mesh's]")] = None,
    min_replicas: Annotated[int, typer.Option(help="Keep it loaded on so many workers.")] = 0,
    max_replicas: Annotated[int | None, typer.Option(help="[default: all workers]")] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Register a model, or pick up a change in its source. Returns when it can be served."""
    from pydantic import ValidationError
    from rich.console import Console

    from ...control.config import ModelSpec, describe_errors
    from .progress import ModelProgress

    try:
        spec = ModelSpec.model_validate(model).anchored(Path.cwd())
    except ValidationError as error:
        fail(f"Cannot add {model!r}: {describe_errors(error)}.")
    settings = {"dtype": dtype, "min_replicas": min_replicas, "max_replicas": max_replicas}
    outcome: list[Any] = []
    with connect(url, admin_key) as client, ModelProgress(Console(stderr=True)) as progress:

        def register() -> None:
            try:
                outcome.append(client.post("/admin/models", json=spec.model_dump() | settings))
            except Exception as error:
                outcome.append(error)

        registering = threading.Thread(target=register, daemon=True)
        registering.start()
        while registering.join(0.2) or not outcome:
            progress.update([m for m in checked(client.get("/admin/models"))["models"] if m["name"] == spec.name])
        if isinstance(outcome[0], Exception):
            raise outcome[0]
    typer.echo(f"{spec.name} is ready, with a context of {checked(outcome[0])['max_model_len']} tokens.")


@app.command("list")
def list_models(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Show the registered models."""
    with connect(url, admin_key) as client:
        print_models(checked(client.get("/admin/models"))["models"])


@app.command()
def remove(name: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Unregister a model and delete its checkpoint. Its running requests finish, and its source is left alone."""
    with connect(url, admin_key) as client:
        checked(client.delete(f"/admin/models/{quote(name, safe='')}"))
    typer.echo(f"{name} is removed.")
