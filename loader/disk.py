"""File reads that pass the page cache by, and writes that survive a power cut."""

import errno
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np


def aligned_buffer(nbytes: int) -> np.ndarray:
    """uint8 memory that direct reads accept. Its pages are allocated on first use."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # a disk fills scattered 4 KiB pages several times more slowly
    return np.frombuffer(memory, np.uint8)


def read_direct(path: Path, offset: int, out: np.ndarray) -> int:
    """Fill `out` unless the file ends first, and return the count. Offset, address and size are 4 KiB aligned."""
    try:
        return _read(path, os.O_DIRECT, offset, out)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):  # the file system refuses direct reads, or this memory
            raise
        return _read(path, 0, offset, out)


def write_atomically(path: Path, data: bytes, scratch: Path) -> None:
    """Readers see the old content or the new. `scratch` is a private folder on the same file system."""
    with (scratch / path.name).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    (scratch / path.name).replace(path)


def _read(path: Path, flags: int, offset: int, out: np.ndarray) -> int:
    fd, done = os.open(path, os.O_RDONLY | flags), 0
    try:
        while done < out.size and (count := os.preadv(fd, [out[done:].data], offset + done)):
            done += count
        return done
    finally:
        os.close(fd)
