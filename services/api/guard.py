"""Who may call which route."""

import hmac
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...control.config import MeshConfig, is_loopback
from ...control.state import MeshError
from .http import error_response


class Guard:
    """Checks every request before routing, so that a new route is guarded without asking.

    /admin needs the admin key, or the API key if that is the only one. Without a key, a route is open to programs
    on this machine, but not to web pages from elsewhere.
    """

    def __init__(self, app: ASGIApp, config: MeshConfig) -> None:
        self._app = app
        self._api_key, self._admin_key = config.api_key, config.admin_key or config.api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            admin = scope["path"].startswith("/admin")
            headers, key = Headers(scope=scope), self._admin_key if admin else self._api_key
            if error := _check_key(headers, key, "admin" if admin else "API") if key else _check_origin(headers):
                await error_response(error)(scope, receive, send)
                return
        await self._app(scope, receive, send)


def _check_key(headers: Headers, key: SecretStr, kind: str) -> MeshError | None:
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), key.get_secret_value().encode()):
        return None
    return MeshError(401, f"This route needs the {kind} key, as `Authorization: Bearer KEY`.", "invalid_api_key")


def _check_origin(headers: Headers) -> MeshError | None:
    """A page elsewhere sends its own Origin or, if it has pointed its name at this machine, its own Host."""
    host = headers.get("host", "localhost")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if local and headers.get("origin", f"http://{host}") == f"http://{host}":
        return None
    return MeshError(
        403, "Without --api-key, only requests to localhost from no other origin are served.", "bad_origin"
    )
