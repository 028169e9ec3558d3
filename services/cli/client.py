"""How commands talk to a running mesh."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import httpx
import typer

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="EMBERMESH_URL", help="The mesh's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="EMBERMESH_API_KEY", help="The key for /v1.")]
AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key", "--api-key", envvar=["EMBERMESH_ADMIN_KEY", "EMBERMESH_API_KEY"], help="The key for /admin."
    ),
]


def fail(message: str) -> NoReturn:
    """End the command with an error."""
    typer.echo(message, err=True)
    raise typer.Exit(1)


def base_url(url: str) -> str:
    """A server's address, however it was pasted: with or without its scheme and /v1."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def key_header(key: str | None) -> dict[str, str]:
    """The header that carries a key."""
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextmanager
def connect(url: str, key: str | None) -> Generator[httpx.Client]:
    """A client whose network errors end the command with a message."""
    try:
        address, timeout = httpx.URL(base_url(url)), httpx.Timeout(None, connect=5)
        local = address.host in ("127.0.0.1", "::1", "localhost")  # which no proxy should see
        # Loading certificates takes a while, and plain HTTP has no use for them.
        options: dict[str, Any] = {"verify": address.scheme != "http", "trust_env": not local, "timeout": timeout}
        with httpx.Client(base_url=address, headers=key_header(key), **options) as client:
            yield client
    except (httpx.TransportError, httpx.InvalidURL) as error:
        fail(f"Cannot reach a mesh at {url}: {error}. Start one with `embermesh serve`, or give its --url.")


def checked(response: httpx.Response) -> Any:
    """The JSON of a good response. A bad one ends the command with the mesh's message."""
    try:
        body = response.json()
        return body if response.is_success else fail(body["error"]["message"])
    except (ValueError, KeyError, TypeError):
        fail(f"{response.url} answered HTTP {response.status_code}, and not as a mesh does. Check the --url.")
