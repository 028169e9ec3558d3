"""Moves chunks from SSD to DRAM: which is read next, what gives way to it, and the threads that read."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from . import codec
from .checkpoint import round_up
from .disk import aligned_buffer
from .dram import DramCache, Key
from .errors import LoaderError
from .index import Index
from .meters import Meter, Popularity
from .pool import HUGE_PAGE_BYTES, Lease, use_huge_pages
from .ssd import SsdStore, verify_chunk

_POLL_S = 0.002  # nothing announces the end of a lease


@dataclass(eq=False)
class Load:
    """A consumer's wish for chunks `cursor` to `last - 1`, in order. The cursor is the one that it waits for."""

    index: Index
    cursor: int
    last: int
    background: bool = False
    error: Exception | None = None
    blocked: bool = False  # the pool has no room for its next read
    started: float = field(default_factory=time.perf_counter)
    stages: defaultdict[str, Meter] = field(default_factory=lambda: defaultdict(Meter))


class Loads:
    """Each chunk is read once, however many loads want it. Thread-safe."""

    def __init__(
        self, cache: DramCache, ssd: SsdStore, popularity: Popularity, *, packed_dram: bool, readers: int, wait_s: float
    ) -> None:
        self.meter = Meter(window_s=10.0)  # raw bytes delivered
        self._cache, self._ssd, self._popularity = cache, ssd, popularity
        self._packed_dram, self._wait_s = packed_dram, wait_s
        self._lock = threading.RLock()
        self._work, self._arrived = threading.Condition(self._lock), threading.Condition(self._lock)
        self._loads: list[Load] = []
        self._reading: set[Key] = set()
        self._closed = False
        self._readers = [
            threading.Thread(target=self._read_forever, name="loader-read", daemon=True) for _ in range(readers)
        ]
        for reader in self._readers:
            reader.start()

    @contextmanager
    def running(self, load: Load) -> Generator[None]:
        with self._lock:
            present = self._cache.chunks(load.index.id).keys() & range(load.cursor, load.last)
            load.stages["dram"].add(sum(map(load.index.checkpoint.chunk_size, present)))
            self._loads.append(load)
        try:
            yield
        finally:
            with self._lock:
                self._loads.remove(load)
                if self._loads:
                    self._work.notify()

    def wait(self, load: Load, cursor: int, index: Index) -> list[Lease]:
        """The chunks in DRAM from `cursor` on, once there is one. A background load without room gets none.

        A new `index` means a new copy on SSD, and the end of the old one's errors.
        """
        with self._lock:
            if index is not load.index:
                load.index, load.error = index, None
            load.cursor, load.blocked, unblocked = cursor, False, time.monotonic()
            if self._next_missing(load) is not None:
                self._work.notify()
            while cursor not in (present := self._cache.chunks(load.index.id)):
                if load.error or self._closed:
                    raise load.error or ConnectionAbortedError("The loader is stopping.")
                if not load.blocked or (load.index.id, cursor) in self._reading:
                    unblocked = time.monotonic()
                elif load.background:
                    return []
                elif time.monotonic() - unblocked > self._wait_s:
                    raise LoaderError(
                        f"Cannot load {load.index.location}: for {self._wait_s:g} s, weights in use have filled the "
                        f"DRAM pool's {self._cache.pool.nbytes:,} bytes. Raise --dram, or evict a model."
                    )
                if not self._arrived.wait(_POLL_S if load.blocked else 0.1):
                    self._work.notify()
            return [present[i] for i in takewhile(present.__contains__, range(cursor, load.last))]

    def retry(self, index: Index) -> None:
        """Let the loads of a checkpoint that is being fetched again read on, as far as it has arrived."""
        with self._lock:
            self._set_error(index, None)
            self._work.notify()

    def read(self, index: Index, starts: Sequence[int], nbytes: int) -> list[bytes | None]:
        """Small ranges of the raw image, each None unless it is in DRAM."""
        with self._lock:
            return [self._cache.read(index.id, index.checkpoint.chunk_bytes, start, nbytes) for start in starts]

    def evict(self, checkpoint_id: str) -> None:
        """End a checkpoint's background loads, and drop those of its chunks that are not leased."""
        with self._lock:
            for load in self._loads:
                if load.background and load.index.id == checkpoint_id:
                    load.last, load.blocked = 0, True
            reading = {key for key in self._reading if key[0] == checkpoint_id}
            self._arrived.wait_for(lambda: not reading & self._reading)
            for index in list(self._cache.chunks(checkpoint_id)):
                self._cache.evict(checkpoint_id, index)
            self._work.notify()

    def contents(self) -> dict[str, list[Lease]]:
        with self._lock:
            return {name: list(chunks.values()) for name, chunks in self._cache.checkpoints.items()}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()
            self._arrived.notify_all()
        for reader in self._readers:
            reader.join()

    def _set_error(self, index: Index, error: Exception | None) -> None:
        for load in self._loads:
            if load.index is index:
                load.error = error

    def _next_missing(self, load: Load) -> int | None:
        name = load.index.id
        present = self._cache.chunks(name)
        return next(
            (i for i in range(load.cursor, load.last) if i not in present and (name, i) not in self._reading), None
        )

    def _next_read(self) -> tuple[Load, Lease] | None:
        """Waiting requests come first, the shortest first. Background work never takes more than half the readers."""
        waiting = False
        for load in sorted(self._loads, key=lambda load: (load.background, load.last - load.cursor)):
            if load.background and (waiting or 2 * len(self._reading) >= len(self._readers)):
                break
            if load.error or (chunk := self._next_missing(load)) is None:
                continue
            waiting |= not load.background
            packed = load.index.chunks[chunk].packed and self._packed_dram
            nbytes = load.index.chunks[chunk].nbytes if packed else load.index.checkpoint.chunk_size(chunk)
            offset = self._cache.allocate(nbytes, self._victims(load, chunk))
            if offset is not None:
                load.blocked = False
                self._reading.add((load.index.id, chunk))
                return load, Lease(chunk, offset, nbytes, packed)
            if not load.blocked:
                load.blocked = True
                self._arrived.notify_all()
        return None

    def _victims(self, load: Load, chunk: int) -> Iterator[Key]:
        """What may give way to a chunk, in order.

        First what nobody waits for: the least valuable checkpoint first, the loading one last, and each from its
        end, since a model's first layers are needed first. Then, for a chunk that is needed soon, chunks that are
        needed later. Background work displaces only checkpoints of less value than its own.
        """
        own, value = load.index.id, self._popularity.value
        rivals = [other for other in self._loads if load.background or not other.background]
        later: list[tuple[float, Key]] = []
        for name in sorted(self._cache.checkpoints, key=lambda name: (name == own, value(name))):
            if load.background and value(name) >= value(own):
                return
            spans = [range(other.cursor, other.last) for other in rivals if other.index.id == name]
            for i in sorted(self._cache.chunks(name), reverse=True):
                distance = min((i - span.start for span in spans if i in span), default=math.inf)
                if distance == math.inf:
                    yield name, i
                elif distance > chunk - load.cursor:
                    later.append((distance, (name, i)))
        if not load.background and chunk - load.cursor < len(self._readers):
            yield from (key for _, key in sorted(later, reverse=True))

    def _read_forever(self) -> None:
        staging = aligned_buffer(self._cache.pool.unit_bytes)  # touched only to unpack, when a unit is a whole chunk
        while True:
            with self._lock:
                job = self._work.wait_for(lambda: self._closed or self._next_read())
                if not isinstance(job, tuple):
                    return
                load, chunk = job
                index = load.index
                self._work.notify()
            error = None
            try:
                self._read(load, index, chunk, staging)
            except Exception as failure:
                error = failure
            with self._lock:
                self._reading.remove((index.id, chunk.index))
                if error is None:
                    self._cache.publish(index.id, chunk)
                else:
                    self._cache.free(chunk)
                    self._set_error(index, error)
                self._arrived.notify_all()

    def _read(self, load: Load, index: Index, chunk: Lease, staging: np.ndarray) -> None:
        pool, stored = self._cache.pool, index.chunks[chunk.index]
        target = pool.memory[chunk.offset :][: chunk.nbytes]
        data = target if stored.packed == chunk.packed else staging[: stored.nbytes]
        with self.meter.moving(index.checkpoint.chunk_size(chunk.index)):
            if not self._packed_dram:
                with load.stages["allocate"].moving(chunk.nbytes):
                    slot = pool.memory[chunk.offset :][: pool.unit_bytes]
                    use_huge_pages(slot[: round_up(chunk.nbytes, HUGE_PAGE_BYTES)])
            with load.stages["ssd"].moving(stored.nbytes):
                self._ssd.read_chunk(index, chunk.index, data)
            with load.stages["verify"].moving(stored.nbytes):
                verify_chunk(index, chunk.index, data)
            if data is not target:
                with load.stages["unpack"].moving(chunk.nbytes):
                    codec.unpack(data, target)
