"""The controller's durable state."""

import json
import sqlite3
from pathlib import Path
from typing import Any, Protocol

STORE_VERSION = 1


class Store(Protocol):
    """JSON values by kind and key. A write has reached the disk when it returns."""

    def read(self, kind: str) -> dict[str, Any]:
        """All values of a kind."""
        ...

    def write(self, changes: dict[tuple[str, str], Any]) -> None:
        """Set the values of (kind, key) pairs, all or none. None deletes."""
        ...


class SqliteStore:
    """The store of a mesh on one machine."""

    def __init__(self, path: Path) -> None:
        try:
            self._database = sqlite3.connect(path, check_same_thread=False)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > STORE_VERSION:
                raise ValueError(
                    f"{path} has format {version}, and this release reads {STORE_VERSION}. Upgrade Embermesh."
                )
            self._database.executescript(
                "PRAGMA synchronous = FULL;"
                "CREATE TABLE IF NOT EXISTS state (kind TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, key));"
                f"PRAGMA user_version = {STORE_VERSION};"
            )
        except sqlite3.Error as error:
            raise ValueError(f"Cannot open {path}: {error}. Restore it, or choose another --home.") from None

    def read(self, kind: str) -> dict[str, Any]:
        rows = self._database.execute("SELECT key, value FROM state WHERE kind = ? ORDER BY key", (kind,))
        return {key: json.loads(value) for key, value in rows}

    def write(self, changes: dict[tuple[str, str], Any]) -> None:
        with self._database:
            for (kind, key), value in changes.items():
                if value is None:
                    self._database.execute("DELETE FROM state WHERE kind = ? AND key = ?", (kind, key))
                else:
                    self._database.execute("REPLACE INTO state VALUES (?, ?, ?)", (kind, key, json.dumps(value)))
