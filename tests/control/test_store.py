"""One contract for both stores."""

import sqlite3
from contextlib import closing

import pytest

from benchmarks.cluster import Redis
from benchmarks.mesh import wait_for
from embermesh.control.redis_store import RedisStore
from embermesh.control.store import Fenced, SqliteStore, StateLost, StoreError


class Sqlite:
    def __init__(self, folder):
        self.path = folder / "state.db"

    def open(self, lease_s=60):
        return SqliteStore(self.path, lease_s)

    def restart(self, empty):
        if empty:
            self.path.unlink()

    def mark_as_later(self):
        with closing(sqlite3.connect(self.path)) as database:
            database.execute("PRAGMA user_version = 2")

    def close(self):
        pass


class RedisServer(Redis):
    def open(self, lease_s=60):
        return RedisStore(self.url, lease_s)

    def restart(self, empty):
        self.close()
        self.start(empty)

    def mark_as_later(self):
        self.client.hset("{embermesh}:meta", "version", 2)


@pytest.fixture(params=[Sqlite, RedisServer])
def place(request, tmp_path):
    with closing(request.param(tmp_path)) as place:
        yield place


def test_writes_survive_a_crash(place):
    store = place.open()
    lease = store.acquire("a")
    store.write(lease, {"models/ü \n": {"n": [1, None]}, "gone": "null", "text": "null"})
    store.write(lease, {"gone": None})
    place.restart(empty=False)
    assert place.open().read() == {"models/ü \n": {"n": [1, None]}, "text": "null"}
    place.open().write(lease, {"only": 1}, replace=True)
    assert place.open().read() == {"only": 1}


def test_another_holder_waits_for_the_lease_and_then_fences_the_first(place):
    first = place.open().acquire("a")
    assert place.open().acquire("b") is None
    place.open(lease_s=0.05).write(first, {"k": 1})
    second = wait_for(lambda: place.open().acquire("b"))
    assert second.epoch > first.epoch == second.previous_epoch
    for replace in (False, True):
        with pytest.raises(Fenced):
            place.open().write(first, {"k": 2}, replace)
    assert place.open().read() == {"k": 1}


def test_a_successor_of_the_same_holder_takes_over_at_once(place):
    first, second = place.open().acquire("a"), place.open().acquire("a")
    place.open().write(second, {"k": 1})
    with pytest.raises(Fenced):
        place.open().write(first, {"k": 2})


def test_a_store_that_comes_back_empty_says_so_until_it_is_refilled(place):
    lease = place.open().acquire("a", above=6)
    place.restart(empty=True)
    with pytest.raises(StateLost):
        place.open().write(lease, {"k": 2})
    place.open().write(lease, {"j": 1, "k": 2}, replace=True)
    assert place.open().read() == {"j": 1, "k": 2} and place.open().acquire("a").epoch == 8


def test_a_later_format_is_refused(place):
    place.open().acquire("a")
    place.mark_as_later()
    with pytest.raises(StoreError, match=r"format 2.*Upgrade"):
        place.open().acquire("a")


def test_a_redis_that_could_lose_writes_or_is_away_is_refused(tmp_path):
    with closing(Redis(tmp_path, "everysec")) as server, pytest.raises(StoreError, match="appendfsync always"):
        RedisStore(server.url).acquire("a")
    with pytest.raises(StoreError, match="--redis") as refusal:
        RedisStore(server.url.replace("//", "//:hunter2@")).acquire("a")
    assert "hunter2" not in str(refusal.value)
