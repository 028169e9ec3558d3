"""The SSD tier: a folder per checkpoint, within a budget."""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import structlog

from .disk import read_direct, write_atomically
from .errors import Damaged, LoaderError
from .index import Index, StoredChunk, checksum
from .meters import Popularity

INDEX, FILES, DATA = "rank0.index", "files", "rank0.data"
_LOCK_WAIT_S = 5.0  # a killed loader lets go once its last read has ended

log = structlog.get_logger()


class Draft:
    """A data file being written. Until it is published, only a reader with an earlier index can use it."""

    def __init__(self, folder: Path, file: BinaryIO, claim: Callable[["Draft", int], None]) -> None:
        self.folder, self.file, self._claim = folder, file, claim
        self.chunks: list[StoredChunk] = []
        self.nbytes = 0

    def append(self, data: np.ndarray, packed: bool) -> StoredChunk:
        chunk = StoredChunk(self.nbytes, data.size, packed, checksum(data))
        self._claim(self, data.size)
        self.file.write(data.data)
        self.file.flush()
        # Starts the write-back now, and frees the pages already written: loads do not read through the page cache.
        os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.chunks.append(chunk)
        return chunk


class SsdStore:
    """The budget covers data files. Eviction leaves a checkpoint's index and small files. Thread-safe."""

    def __init__(self, root: Path, budget_bytes: int, popularity: Popularity) -> None:
        self.budget_bytes = budget_bytes
        self._popularity = popularity
        self._checkpoints, self._scratch = root / "checkpoints", root / "scratch"
        self._lock = threading.RLock()
        self._indexes: dict[str, Index] = {}
        self._refused: dict[str, str] = {}  # why, for checkpoints in another format version
        self._sizes: dict[str | Draft, int] = {}
        self._drafts: dict[str, Path] = {}
        self._pinned: list[str] = []
        self._checkpoints.mkdir(parents=True, exist_ok=True)
        self._owner = _own(root)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(exist_ok=True)
        for folder in self._checkpoints.glob("[0-9a-f]" * 32):
            self._adopt(folder)
        self._make_room(0)

    @property
    def used_bytes(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def ids(self) -> list[str]:
        """Every checkpoint with a folder, readable or not."""
        with self._lock:
            return [*self._indexes, *self._refused]

    def indexes(self) -> list[Index]:
        with self._lock:
            return list(self._indexes.values())

    def find(self, checkpoint_id: str) -> Index | None:
        if reason := self._refused.get(checkpoint_id):
            raise LoaderError(reason)
        return self._indexes.get(checkpoint_id)

    def index(self, checkpoint_id: str) -> Index:
        if (index := self.find(checkpoint_id)) is None:
            raise LoaderError(f"Checkpoint {checkpoint_id} is not on this node. Add its model again.")
        return index

    def has_data(self, checkpoint_id: str) -> bool:
        return checkpoint_id in self._sizes

    def data_path(self, checkpoint_id: str) -> Path:
        """While a checkpoint is fetched again, the chunks that have arrived can already be read."""
        return self._drafts.get(checkpoint_id, self._checkpoints / checkpoint_id) / DATA

    def read_chunk(self, index: Index, chunk: int, out: np.ndarray) -> None:
        """Read a chunk as stored into aligned memory of its size. The caller verifies it."""
        with _reading(index):
            if read_direct(self.data_path(index.id), index.chunks[chunk].offset, out) < out.size:
                raise Damaged(f"The stored copy of {index.location} is truncated.")

    def read_rows(self, index: Index, starts: Sequence[int], nbytes: int) -> list[bytes]:
        """Small ranges of the raw image, which lie in raw chunks. The caller verifies them."""
        chunk_bytes = index.checkpoint.chunk_bytes
        offsets = [index.chunks[start // chunk_bytes].offset + start % chunk_bytes for start in starts]
        with _reading(index), self.data_path(index.id).open("rb", buffering=0) as file:
            fd = file.fileno()
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            for offset in offsets:  # queues every read, so that the disk serves them together
                os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_WILLNEED)
            return [os.pread(fd, nbytes, offset) for offset in offsets]

    def read_files(self, index: Index) -> bytes:
        """The recipe's files, as one verified msgpack map."""
        with _reading(index):
            data = (self._checkpoints / index.id / FILES).read_bytes()
        if checksum(data) != index.files_checksum:
            raise Damaged(f"The stored tokenizer and config of {index.location} fail their checksum.")
        return data

    @contextmanager
    def pinned(self, checkpoint_id: str) -> Generator[None]:
        """Keep a checkpoint from being evicted to make room."""
        self._pinned.append(checkpoint_id)
        try:
            yield
        finally:
            self._pinned.remove(checkpoint_id)

    @contextmanager
    def scratch(self) -> Generator[Path]:
        """A private folder, removed afterwards, or at the next start if the process dies."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)

    @contextmanager
    def draft(self, checkpoint_id: str, least_bytes: int) -> Generator[Draft]:
        """Start a data file of at least `least_bytes`, in place of any damaged one. It evicts others as it grows."""
        self.drop_data(checkpoint_id)
        if least_bytes > self.budget_bytes:
            raise self._over_budget(least_bytes)
        with self.scratch() as folder, (folder / DATA).open("wb") as file:
            draft = Draft(folder, file, self._claim)
            self._drafts[checkpoint_id] = folder
            try:
                yield draft
            finally:
                with self._lock:
                    self._drafts.pop(checkpoint_id, None)
                    self._sizes.pop(draft, None)

    def publish(self, draft: Draft, index: Index, files: bytes) -> None:
        """The data comes last, so a crash at any point leaves nothing, or a checkpoint that looks evicted."""
        os.fsync(draft.file.fileno())
        os.posix_fadvise(draft.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.describe(index, files)
        with self._lock:
            (self._drafts.pop(index.id) / DATA).replace(self._checkpoints / index.id / DATA)
            self._sizes[index.id] = self._sizes.pop(draft)

    def describe(self, index: Index, files: bytes) -> None:
        """Store all of a checkpoint but its data, as if that had been evicted."""
        folder = self._checkpoints / index.id
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self.scratch() as scratch:
                write_atomically(folder / FILES, files, scratch)
                write_atomically(folder / INDEX, index.encode(), scratch)
            self._indexes[index.id] = index
        except OSError:
            if index.id not in self._indexes:
                self.remove(index.id)
            raise

    def drop_data(self, checkpoint_id: str) -> None:
        with self._lock:
            if self._sizes.pop(checkpoint_id, None):
                self.data_path(checkpoint_id).unlink(missing_ok=True)

    def remove(self, checkpoint_id: str) -> None:
        with self._lock:
            for table in (self._indexes, self._refused, self._sizes):
                table.pop(checkpoint_id, None)
            shutil.rmtree(self._checkpoints / checkpoint_id, ignore_errors=True)

    def close(self) -> None:
        self._owner.close()

    def _adopt(self, folder: Path) -> None:
        try:
            index = self._indexes[folder.name] = Index.decode((folder / INDEX).read_bytes(), str(folder))
            if index.id != folder.name:
                raise Damaged(f"{folder} holds the index of another checkpoint.")
        except (Damaged, FileNotFoundError) as error:
            log.warning("checkpoint_discarded", checkpoint=folder.name, reason=str(error))
            self.remove(folder.name)
        except LoaderError as error:
            self._refused[folder.name] = str(error)
        else:
            self._popularity.use(index.id, when=(folder / INDEX).stat().st_mtime)
            if (folder / DATA).exists():
                self._sizes[index.id] = index.stored_bytes

    def _claim(self, draft: Draft, nbytes: int) -> None:
        with self._lock:
            self._make_room(nbytes)
            self._sizes[draft] = draft.nbytes = draft.nbytes + nbytes

    def _make_room(self, nbytes: int) -> None:
        while self.used_bytes + nbytes > self.budget_bytes:
            idle = [key for key in self._sizes if isinstance(key, str) and key not in self._pinned]
            if not idle:
                raise self._over_budget(self.used_bytes + nbytes)
            self.drop_data(min(idle, key=self._popularity.value))

    def _over_budget(self, nbytes: int) -> LoaderError:
        return LoaderError(
            f"the checkpoints in use need at least {nbytes:,} bytes and the SSD budget is {self.budget_bytes:,}. "
            "Raise --ssd."
        )


def verify_chunk(index: Index, chunk: int, data: np.ndarray) -> None:
    if checksum(data) != index.chunks[chunk].checksum:
        raise Damaged(f"Chunk {chunk} of the stored copy of {index.location} fails its checksum.")


@contextmanager
def _reading(index: Index) -> Generator[None]:
    try:
        yield
    except OSError as error:
        # Running out of descriptors or memory says nothing against the copy, which may be the only one.
        kind = Damaged if error.errno in (errno.ENOENT, errno.EIO, errno.EBADMSG) else LoaderError
        raise kind(f"The stored copy of {index.location} cannot be read: {error}.") from None


def _own(root: Path) -> BinaryIO:
    file, deadline = (root / "lock").open("ab"), time.monotonic() + _LOCK_WAIT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            time.sleep(0.02)
    file.close()
    raise LoaderError(f"Another loader is using {root}. Stop it, or choose another --home.")
