"""The store of a mesh on a cluster."""

import json
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .store import LEASE_S, STORE_VERSION, Fenced, Lease, StateLost, StoreError, check_version

_KEYS = ("{embermesh}:meta", "{embermesh}:lease", "{embermesh}:state")
_TIMEOUT_S = 2.0

# Both scripts start with the holder, the lease's length, the format's version and an epoch.
_RENEW = """
local known = redis.call('HMGET', KEYS[1], 'epoch', 'holder')
local last, epoch = tonumber(known[1] or 0), tonumber(ARGV[4])
local function renew()
    redis.call('HSET', KEYS[1], 'epoch', epoch, 'holder', ARGV[1], 'version', ARGV[3])
    redis.call('SET', KEYS[2], 1, 'PX', ARGV[2])
end
"""
_ACQUIRE = f"""{_RENEW}
if redis.call('EXISTS', KEYS[2]) == 1 and known[2] ~= ARGV[1] then return false end
epoch = math.max(last, epoch) + 1
renew()
return {{epoch, last}}
"""
_WRITE = f"""{_RENEW}
if last > epoch or (last == epoch and known[2] ~= ARGV[1]) then return 'fenced' end
if ARGV[5] == '1' then redis.call('DEL', KEYS[3]) elseif last < epoch then return 'lost' end
renew()
for i = 6, #ARGV, 2 do
    if ARGV[i + 1] == 'null' then redis.call('HDEL', KEYS[3], ARGV[i])
    else redis.call('HSET', KEYS[3], ARGV[i], ARGV[i + 1]) end
end
"""


class RedisStore:
    """One mesh per Redis database. Scripts make each operation atomic, and Redis's own clock ends a lease."""

    def __init__(self, url: str, lease_s: float = LEASE_S) -> None:
        self._lease_ms = int(1000 * lease_s)
        with _explaining():
            limits = {
                "socket_timeout": _TIMEOUT_S,
                "socket_connect_timeout": _TIMEOUT_S,
                "retry": Retry(NoBackoff(), 0),
            }
            self._redis: Any = redis.Redis.from_url(url, decode_responses=True, **limits)

    def acquire(self, holder: str, above: int = 0) -> Lease | None:
        with _explaining():
            self._check_durable()
            check_version(int(self._redis.hget(_KEYS[0], "version") or 0), "The mesh's state in Redis")
        answer = self._run(_ACQUIRE, holder, above)
        return Lease(holder, *answer) if answer else None

    def read(self) -> dict[str, Any]:
        with _explaining():
            return {key: json.loads(value) for key, value in self._redis.hgetall(_KEYS[2]).items()}

    def write(self, lease: Lease, changes: Mapping[str, Any], replace: bool = False) -> None:
        pairs = [part for key, value in changes.items() for part in (key, json.dumps(value))]
        if refusal := self._run(_WRITE, lease.holder, lease.epoch, int(replace), *pairs):
            raise Fenced if refusal == "fenced" else StateLost("Redis has lost the mesh's state.")

    def _run(self, script: str, holder: str, *arguments: object) -> Any:
        with _explaining():
            return self._redis.eval(script, len(_KEYS), *_KEYS, holder, self._lease_ms, STORE_VERSION, *arguments)

    def _check_durable(self) -> None:
        try:
            settings = self._redis.config_get("append*")
        except redis.ResponseError:
            return  # hosted services keep their settings to themselves
        if (settings.get("appendonly"), settings.get("appendfsync")) != ("yes", "always"):
            raise StoreError("Redis could lose writes. Run it with `--appendonly yes --appendfsync always`.")


@contextmanager
def _explaining() -> Generator[None]:
    """The URL is left out, since it may hold a password."""
    try:
        yield
    except (redis.RedisError, ValueError) as error:
        raise StoreError(f"Cannot use Redis: {str(error).rstrip('.')}. Check --redis.") from None
