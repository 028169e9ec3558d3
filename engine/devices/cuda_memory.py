"""Physical pages of device memory, and the address ranges that they are mapped into."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .cuda_driver import Context, call, cu

PAGE_BYTES = 32 << 20

Page = Any  # the driver's handle on physical memory, which may be mapped at several addresses at once


class AddressRange:
    """Fixed addresses for `pages` pages, of which the first `mapped` have memory behind them.

    The context must be current, and one thread at a time may change the range.
    """

    def __init__(self, context: Context, pages: int) -> None:
        self.pages = pages
        self.mapped = 0
        self.address = int(call(cu.cuMemAddressReserve, pages * PAGE_BYTES, PAGE_BYTES, 0, 0))
        self._context = context
        self._access = cu.CUmemAccessDesc()
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _locate(self._access.location, context)

    def extend(self, pages: Sequence[Page]) -> None:
        """Map `pages` after those that are mapped."""
        first = self.mapped
        for page in pages:
            call(cu.cuMemMap, self.address + self.mapped * PAGE_BYTES, PAGE_BYTES, 0, page, 0)
            self.mapped += 1
        if pages:
            call(cu.cuMemSetAccess, self.address + first * PAGE_BYTES, len(pages) * PAGE_BYTES, [self._access], 1)

    def truncate(self, pages: int) -> None:
        """Unmap all but the first `pages`. No queued work may touch the others."""
        while self.mapped > pages:
            call(cu.cuMemUnmap, self.address + (self.mapped - 1) * PAGE_BYTES, PAGE_BYTES)
            self.mapped -= 1

    @contextmanager
    def backed_by(self, spare: Page, pages: int) -> Iterator[None]:
        """Let `spare` stand in for those of the first `pages` that are not mapped."""
        mapped = self.mapped
        try:
            self.extend([spare] * (pages - mapped))
            yield
        finally:
            self.truncate(mapped)

    def tensor(self) -> Tensor:
        """The whole range as uint8. The first page must be mapped now, since torch asks the driver whose it is."""
        interface = {"shape": (self.pages * PAGE_BYTES,), "typestr": "|u1", "data": (self.address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._context.device)


class Memory:
    """A device's pages, one spare page whose contents never matter, and every range that may map them."""

    def __init__(self, context: Context, pages: int) -> None:
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        _locate(properties.location, context)
        self.spare, *self.pages = (call(cu.cuMemCreate, PAGE_BYTES, properties, 0) for _ in range(pages + 1))
        self._context = context
        self._ranges: set[AddressRange] = set()

    def reserve(self, pages: int) -> AddressRange:
        """New addresses, with nothing mapped."""
        addresses = AddressRange(self._context, pages)
        self._ranges.add(addresses)
        return addresses

    def tensor_of(self, pages: Sequence[Page]) -> Tensor:
        """Map `pages` side by side until `close`, as uint8."""
        addresses = self.reserve(len(pages))
        addresses.extend(pages)
        return addresses.tensor()

    def free(self, addresses: AddressRange) -> None:
        """Unmap a range and give its addresses back."""
        addresses.truncate(0)
        self._ranges.remove(addresses)
        call(cu.cuMemAddressFree, addresses.address, addresses.pages * PAGE_BYTES)

    def close(self) -> None:
        """Free every range and page. No work is queued."""
        for addresses in list(self._ranges):
            self.free(addresses)
        for page in (self.spare, *self.pages):
            call(cu.cuMemRelease, page)


def _locate(location: Any, context: Context) -> None:
    location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = context.index
