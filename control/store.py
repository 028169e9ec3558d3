"""The controller's durable state, under a lease. Each new holder gets a higher epoch, which fences the last."""

import json
import sqlite3
import threading
import time
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

STORE_VERSION = 1
LEASE_S = 5.0


class StoreError(Exception):
    """The store cannot be used now. A write that raises this may still take effect."""


class Fenced(Exception):
    """A later controller has taken over."""


class StateLost(StoreError):
    """The store has come back empty, or from a backup."""


class Lease(NamedTuple):
    """The right to write."""

    holder: str
    epoch: int
    previous_epoch: int  # the last one that the store knew of, or 0


class Store(Protocol):
    """JSON values by key. A write has reached the disk when it returns. Any method may raise StoreError."""

    def acquire(self, holder: str, above: int = 0) -> Lease | None:
        """Take the lease, with an epoch over `above`, unless another holder's has not expired."""
        ...

    def read(self) -> dict[str, Any]:
        """All values."""
        ...

    def write(self, lease: Lease, changes: Mapping[str, Any], replace: bool = False) -> None:
        """Renew the lease and set values, all or none. None deletes, and `replace` deletes all others.

        Raises Fenced if another has taken the lease since. A store that knows only earlier epochs raises
        StateLost, unless it is being refilled with `replace`.
        """
        ...


def check_version(version: int, place: object) -> None:
    """Refuse a store that a later release wrote."""
    if version > STORE_VERSION:
        raise StoreError(f"{place} has format {version}, and this release reads {STORE_VERSION}. Upgrade Embermesh.")


class SqliteStore:
    """The store of a mesh on one machine."""

    def __init__(self, path: Path, lease_s: float = LEASE_S) -> None:
        self._path, self._lease_s = path, lease_s
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def acquire(self, holder: str, above: int = 0) -> Lease | None:
        with self._transaction() as database:
            epoch, last, expires_at = database.execute("SELECT * FROM lease").fetchone() or (0, holder, 0)
            if last != holder and time.time() < expires_at <= time.time() + self._lease_s:  # clocks can be set back
                return None
            lease = Lease(holder, max(epoch, above) + 1, epoch)
            self._renew(database, lease)
            return lease

    def read(self) -> dict[str, Any]:
        with self._transaction() as database:
            return {key: json.loads(value) for key, value in database.execute("SELECT * FROM state")}

    def write(self, lease: Lease, changes: Mapping[str, Any], replace: bool = False) -> None:
        with self._transaction() as database:
            epoch, holder, _ = database.execute("SELECT * FROM lease").fetchone() or (0, "", 0)
            if epoch >= lease.epoch and (epoch, holder) != (lease.epoch, lease.holder):
                raise Fenced
            if epoch < lease.epoch and not replace:
                raise StateLost(f"{self._path} has lost the mesh's state.")
            self._renew(database, lease)
            if replace:
                database.execute("DELETE FROM state")
            for key, value in changes.items():
                if value is None:
                    database.execute("DELETE FROM state WHERE key = ?", (key,))
                else:
                    database.execute("REPLACE INTO state VALUES (?, ?)", (key, json.dumps(value)))

    def _renew(self, database: sqlite3.Connection, lease: Lease) -> None:
        row = lease.epoch, lease.holder, time.time() + self._lease_s
        database.execute("REPLACE INTO lease (rowid, epoch, holder, expires_at) VALUES (1, ?, ?, ?)", row)

    @contextmanager
    def _transaction(self) -> Generator[sqlite3.Connection]:
        try:
            with self._lock:
                database = self._connection = self._connection or self._open()
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    yield database
        except sqlite3.Error as error:
            raise StoreError(f"Cannot use {self._path}: {error}. Free some space, or restore the file.") from None

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        check_version(database.execute("PRAGMA user_version").fetchone()[0], self._path)
        database.executescript(
            "PRAGMA synchronous = FULL;"
            "CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value TEXT NOT NULL);"
            "CREATE TABLE IF NOT EXISTS lease (epoch INTEGER, holder TEXT, expires_at REAL);"
            f"PRAGMA user_version = {STORE_VERSION};"
        )
        return database
