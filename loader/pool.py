"""The DRAM pool as the kernel holds it, so that it outlives any one process.

The pool is one memfd. After its chunks comes a directory, with an entry per allocation unit, that names the verified
chunk which starts there. A lease is a read lock on the chunk's first byte, taken through the holder's own open file
description: it ends when its holder dies, and not when the loader does. The loader clears an entry only under a write
lock, and a client checks the entry after it has locked, so a leased chunk is never reused.
"""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .checkpoint import round_up

HUGE_PAGE_BYTES = 2 << 20
_ENTRY = struct.Struct("<16sII?7x")  # checkpoint id, chunk index, size, packed
_FLOCK = struct.Struct("hhqqi4x")
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Lease(NamedTuple):
    """Where chunk `index` lies in the pool, and whether it is in the 12-bit form there."""

    index: int  # pyright: ignore[reportIncompatibleMethodOverride]
    offset: int
    nbytes: int
    packed: bool


class SharedPool:
    """One process's handle on the pool's directory and locks. It takes ownership of `fd`."""

    def __init__(self, fd: int, nbytes: int, unit_bytes: int) -> None:
        self.fd, self.nbytes, self.unit_bytes = fd, nbytes, unit_bytes
        self._directory = mmap.mmap(fd, nbytes // unit_bytes * _ENTRY.size, offset=nbytes)
        self._locks = os.open(f"/proc/self/fd/{fd}", os.O_RDWR)  # `fd` shares its description with other processes

    def acquire(self, checkpoint_id: str, lease: Lease) -> bool:
        """Lock a chunk that this handle has no lock on. False if the chunk is no longer there."""
        self._lock(fcntl.F_OFD_SETLKW, fcntl.F_RDLCK, lease.offset)
        if self._directory[self._entry(lease.offset)] == _pack_entry(checkpoint_id, lease):
            return True
        self.release(lease.offset)
        return False

    def release(self, offset: int) -> None:
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, offset)

    def is_leased(self, offset: int) -> bool:
        return _FLOCK.unpack(self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, offset))[0] != fcntl.F_UNLCK

    def publish(self, checkpoint_id: str, lease: Lease) -> None:
        self._directory[self._entry(lease.offset)] = _pack_entry(checkpoint_id, lease)

    def withdraw(self, offset: int) -> bool:
        """Remove a chunk from the directory, unless it is leased."""
        try:
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, offset)
        except (BlockingIOError, PermissionError):
            return False
        self._directory[self._entry(offset)] = bytes(_ENTRY.size)
        self.release(offset)
        return True

    def published(self) -> Iterator[tuple[str, Lease]]:
        for unit, (checkpoint_id, index, nbytes, packed) in enumerate(_ENTRY.iter_unpack(self._directory[:])):
            if nbytes:
                yield checkpoint_id.hex(), Lease(index, unit * self.unit_bytes, nbytes, packed)

    def close(self) -> None:
        """Ends this handle's leases."""
        if not self._directory.closed:
            self._directory.close()
            os.close(self._locks)
            os.close(self.fd)

    def _entry(self, offset: int) -> slice:
        start = offset // self.unit_bytes * _ENTRY.size
        return slice(start, start + _ENTRY.size)

    def _lock(self, command: int, kind: int, offset: int) -> bytes:
        return fcntl.fcntl(self._locks, command, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))


class OwnedPool(SharedPool):
    """The loader's handle. It takes over the pool called `name` from a process listed in `holders`, or makes one."""

    def __init__(self, holders: Path, name: str, nbytes: int, unit_bytes: int) -> None:
        self._holders = holders
        holders.mkdir(exist_ok=True)
        name = f"embermesh-{name}-{nbytes}-{unit_bytes}"
        fd = self._recover(name)
        if fd is None:
            fd = os.memfd_create(name)
            os.ftruncate(fd, nbytes + round_up(nbytes // unit_bytes * _ENTRY.size, mmap.PAGESIZE))
        super().__init__(fd, nbytes, unit_bytes)
        self.memory = map_pool(fd, nbytes)

    def add_holder(self, pid: int) -> None:
        with suppress(OSError):  # a full disk should not stop a worker from starting
            (self._holders / str(pid)).touch()

    def close(self) -> None:
        self.memory = np.empty(0, np.uint8)
        super().close()

    def _recover(self, name: str) -> int | None:
        for holder in self._holders.iterdir():
            for link in _descriptors(holder.name):
                with suppress(OSError):
                    if str(link.readlink()) == f"/memfd:{name} (deleted)":
                        return os.open(link, os.O_RDWR)
            holder.unlink()
        return None


def map_pool(fd: int, nbytes: int) -> np.ndarray:
    """Map the pool as uint8 at a 2 MiB boundary, which huge pages need. It is unmapped with the last view of it."""
    space = np.frombuffer(mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    memory = space[-space.ctypes.data % HUGE_PAGE_BYTES :][:nbytes]
    address = memory.ctypes.data
    if _libc.mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise OSError(ctypes.get_errno(), "Cannot map the DRAM pool")
    return memory


def use_huge_pages(memory: np.ndarray) -> None:
    """Back the whole 2 MiB pages in a part of a mapped pool with huge ones, if the kernel will. Contents are kept.

    On fresh memory this is cheaper than the page faults, and both direct reads and kernels then run faster.
    """
    pages = memory[-memory.ctypes.data % HUGE_PAGE_BYTES :]
    if pages.size >= HUGE_PAGE_BYTES:
        pages[::HUGE_PAGE_BYTES].max()  # the kernel does not collapse a range in which no page exists
        _libc.madvise(pages.ctypes.data, pages.size, _MADV_COLLAPSE)


def _pack_entry(checkpoint_id: str, lease: Lease) -> bytes:
    return _ENTRY.pack(bytes.fromhex(checkpoint_id), lease.index, lease.nbytes, lease.packed)


def _descriptors(pid: str) -> list[Path]:
    try:
        return list(Path("/proc", pid, "fd").iterdir())
    except OSError:
        return []
