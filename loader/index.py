"""The stored description of a checkpoint: where its chunks lie, their checksums, and how to make them again."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
from pydantic import TypeAdapter
from xxhash import xxh3_64_intdigest

from .checkpoint import ALIGN_BYTES, FORMAT_VERSION, Checkpoint, round_up
from .errors import Damaged, LoaderError
from .recipe import TensorPlan

_HEADER = struct.Struct("<8sIQ")  # magic, format version, checksum of the rest seeded with the version
_MAGIC = b"EMBERMSH"


def checksum(data: Any) -> int:
    """xxh3-64 of any contiguous buffer."""
    return xxh3_64_intdigest(data)


class StoredChunk(NamedTuple):
    """A chunk in the data file. The checksum covers the bytes as stored."""

    offset: int
    nbytes: int
    packed: bool
    checksum: int


@dataclass(frozen=True)
class Index:
    """Holds the recipe's plans, so that an evicted checkpoint can be fetched again without its planner."""

    checkpoint: Checkpoint
    location: str
    plans: tuple[TensorPlan, ...]
    chunks: tuple[StoredChunk, ...]
    row_checksums: Mapping[str, bytes]  # for each lookup tensor, a little-endian uint64 per row
    files_checksum: int
    rank: int = 0
    ranks: int = 1

    @property
    def id(self) -> str:
        return self.checkpoint.id

    @property
    def stored_bytes(self) -> int:
        return self.chunks[-1].offset + self.chunks[-1].nbytes

    def encode(self) -> bytes:
        body = msgpack.Packer().pack(_SCHEMA.dump_python(self))
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, xxh3_64_intdigest(body, FORMAT_VERSION)) + body

    @staticmethod
    def decode(data: bytes, name: str) -> "Index":
        """Parse untrusted bytes. Raises Damaged, or LoaderError for an intact index of another format version."""
        if len(data) < _HEADER.size:
            raise Damaged(f"The index of {name} is truncated.")
        (magic, version, expected), body = _HEADER.unpack_from(data), data[_HEADER.size :]
        if magic != _MAGIC or xxh3_64_intdigest(body, version) != expected:
            raise Damaged(f"The index of {name} fails its checksum.")
        if version != FORMAT_VERSION:
            raise LoaderError(
                f"Cannot read {name}: it has checkpoint format version {version}, and this Embermesh reads version "
                f"{FORMAT_VERSION}. Upgrade Embermesh, or add the model again."
            )
        try:
            index = _SCHEMA.validate_python(msgpack.unpackb(body))
        except ValueError as error:
            raise Damaged(f"The index of {name} is malformed: {error}") from None
        if not index._is_consistent():
            raise Damaged(f"The index of {name} contradicts itself.")
        return index

    def _is_consistent(self) -> bool:
        """Whether every read that the index implies stays inside its buffer."""
        image, offset = self.checkpoint, 0
        if image.chunk_bytes <= 0 or image.chunk_bytes % ALIGN_BYTES or not self.chunks:
            return False
        if not len(self.chunks) == image.chunks == round_up(image.size_bytes, image.chunk_bytes) // image.chunk_bytes:
            return False
        for i, chunk in enumerate(self.chunks):
            fits = 0 < chunk.nbytes < image.chunk_size(i) if chunk.packed else chunk.nbytes == image.chunk_size(i)
            if chunk.offset != offset or chunk.nbytes % ALIGN_BYTES or not fits:
                return False
            offset += chunk.nbytes
        return all(0 <= t.offset <= t.offset + t.nbytes <= image.size_bytes for t in image.tensors.values())


_SCHEMA = TypeAdapter(Index)
