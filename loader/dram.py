"""The DRAM tier's contents: which chunk lies where in the pool, and which give way to a new one."""

from collections.abc import Iterable, Mapping

from .pool import Lease, OwnedPool

Key = tuple[str, int]  # checkpoint id and chunk index


class DramCache:
    """Freed space keeps its pages, so that it is faulted in, and pinned, only once. The caller serialises calls."""

    def __init__(self, pool: OwnedPool) -> None:
        self.pool = pool
        self.checkpoints: dict[str, dict[int, Lease]] = {}  # verified chunks only
        self._taken = bytearray(pool.nbytes // pool.unit_bytes)  # also marks space that is being read into
        for checkpoint_id, chunk in pool.published():
            self._mark(self._taken, chunk.offset, chunk.nbytes, 1)
            self.checkpoints.setdefault(checkpoint_id, {})[chunk.index] = chunk

    def chunks(self, checkpoint_id: str) -> Mapping[int, Lease]:
        return self.checkpoints.get(checkpoint_id, {})

    def allocate(self, nbytes: int, victims: Iterable[Key]) -> int | None:
        """Take space and return its offset, or None if `victims`, cheapest first, cannot make enough.

        Only the victims that lie in the chosen space are evicted, and never a leased one.
        """
        hole = bytes(-(-nbytes // self.pool.unit_bytes))
        trial, doomed, victims = self._taken.copy(), [], iter(victims)
        while (unit := trial.find(hole)) < 0:
            if (key := next(victims, None)) is None:
                return None
            chunk = self.checkpoints[key[0]][key[1]]
            if not self.pool.is_leased(chunk.offset):
                self._mark(trial, chunk.offset, chunk.nbytes, 0)
                doomed.append((key, chunk))
        offset = unit * self.pool.unit_bytes
        for key, chunk in doomed:
            if chunk.offset < offset + nbytes and offset < chunk.offset + chunk.nbytes and not self.evict(*key):
                return None  # leased a moment ago
        self._mark(self._taken, offset, nbytes, 1)
        return offset

    def publish(self, checkpoint_id: str, chunk: Lease) -> None:
        """Offer a chunk that has been verified in allocated space."""
        self.pool.publish(checkpoint_id, chunk)
        self.checkpoints.setdefault(checkpoint_id, {})[chunk.index] = chunk

    def free(self, chunk: Lease) -> None:
        """Return allocated space that holds no published chunk."""
        self._mark(self._taken, chunk.offset, chunk.nbytes, 0)

    def evict(self, checkpoint_id: str, index: int) -> bool:
        """False if the chunk is leased."""
        chunks = self.checkpoints[checkpoint_id]
        if not self.pool.withdraw(chunks[index].offset):
            return False
        self.free(chunks.pop(index))
        if not chunks:
            del self.checkpoints[checkpoint_id]
        return True

    def read(self, checkpoint_id: str, chunk_bytes: int, start: int, nbytes: int) -> bytes | None:
        """A copy of a range of the raw image that lies in raw chunks, or None if any of them is absent."""
        index, skip = divmod(start, chunk_bytes)
        if (chunk := self.chunks(checkpoint_id).get(index)) is None:
            return None
        count = min(nbytes, chunk_bytes - skip)
        rest = self.read(checkpoint_id, chunk_bytes, start + count, nbytes - count) if count < nbytes else b""
        return None if rest is None else self.pool.memory[chunk.offset + skip :][:count].tobytes() + rest

    def _mark(self, units: bytearray, offset: int, nbytes: int, value: int) -> None:
        first, count = offset // self.pool.unit_bytes, -(-nbytes // self.pool.unit_bytes)
        units[first : first + count] = bytes([value]) * count
