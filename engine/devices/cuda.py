"""A GPU as a `Device`.

Steps run on the default stream, which is current on every thread, so torch calls made anywhere are ordered with
them. Loads and rehearsals use streams that never wait for it.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from ...loader.checkpoint import Checkpoint
from ...loader.client import Lease, LoaderClient
from ..kernels.gpu.kernels import TritonKernels
from .budget import split_budget
from .cuda_driver import Context
from .cuda_graphs import Recorder
from .cuda_link import STAGING_PAGES, Link, Wait, deliver
from .cuda_memory import PAGE_BYTES, Memory
from .cuda_transfers import Transfers
from .interface import Weights, Work

_MOST_WORKSPACE_BYTES = 2 << 30
_LEAST_ALLOWANCE_BYTES = 256 << 20  # for graphs, loaded code and cuBLAS's workspaces
_MAPPED_AT_ONCE = 32  # pages; mapping them takes less time than the copies in flight do


class CudaDevice:
    """`memory_bytes` covers all that it allocates, and defaults to nine tenths of what is free."""

    page_bytes = PAGE_BYTES
    max_rows = 4096
    max_sequences = 256
    graph_rows: Sequence[int] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)

    def __init__(self, index: int, memory_bytes: int | None, loader: LoaderClient) -> None:
        self.context = Context(index)
        self.loader = loader
        self.torch_device = self.context.device
        free_bytes, _ = torch.cuda.mem_get_info(index)
        memory_bytes = memory_bytes or free_bytes * 9 // 10
        if memory_bytes > free_bytes:
            raise ValueError(
                f"Cannot take {memory_bytes >> 20} MiB of GPU {index}, which has {free_bytes >> 20} MiB free. "
                "Lower --device-memory."
            )
        overhead_bytes = max(memory_bytes // 32, _LEAST_ALLOWANCE_BYTES) + (STAGING_PAGES + 1) * PAGE_BYTES
        pages, workspace_bytes = split_budget(memory_bytes - overhead_bytes, PAGE_BYTES, _MOST_WORKSPACE_BYTES)
        self.max_weight_pages = pages

        self.memory = Memory(self.context, pages)
        self.pool = self.memory.tensor_of(self.memory.pages)
        self.workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device=self.torch_device)
        sink = self.memory.tensor_of([self.memory.spare] * -(-2 * workspace_bytes // PAGE_BYTES))

        self.link = Link(self.context, loader)
        self._stream = torch.cuda.default_stream(index)
        self._kernels = TritonKernels()
        self._recorder = Recorder(self.context, self._stream, sink)
        self._transfers = Transfers()
        # torch passes a thread's cuBLAS handle on when the thread ends. This one spares the first step making its own.
        with ThreadPoolExecutor(1, initializer=self.context.enter) as thread:
            thread.submit(torch.cuda.current_blas_handle).result()
        self._stream.synchronize()

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def tile_rows(self, heads: int, kv_heads: int) -> int:
        return self._kernels.tile_rows(heads, kv_heads)

    def reserve(self, checkpoint: Checkpoint) -> "CudaWeights":
        if checkpoint.chunk_bytes != PAGE_BYTES:
            raise ValueError(f"its chunks have {checkpoint.chunk_bytes} bytes, but a GPU's pages have {PAGE_BYTES}.")
        return CudaWeights(self, checkpoint)

    def rehearse(self, weights: Weights, work: Work, graphs: Sequence[Work]) -> list[Callable[[], None]]:
        assert isinstance(weights, CudaWeights)
        self.context.enter()
        with weights.range.backed_by(self.memory.spare, weights.range.pages):
            return self._recorder.record(work, graphs)

    def capture(self, work: Work) -> Callable[[], None]:
        return self._recorder.record(None, [work])[0]

    def run(self, work: Work) -> None:
        self.context.enter()
        work(self._kernels)

    def upload(self, array: np.ndarray, out: Tensor) -> None:
        self.context.enter()
        self._transfers.upload(array, out)

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        self.context.enter()
        return self._transfers.download(tensor)

    def move(self, copies: Sequence[tuple[int, int, int]]) -> None:
        self.context.enter()
        for source, destination, size in copies:
            self.pool[destination : destination + size].copy_(self.pool[source : source + size])
        self._stream.synchronize()

    def close(self) -> None:
        """Finish queued work, and give back the pages and the pinned pool. No load or rehearsal is running."""
        self.move(())
        self._recorder.close()
        self.link.close()
        self.memory.close()


class CudaWeights:
    """A second mapping of pool pages, at addresses that a model's graphs can rely on."""

    def __init__(self, device: CudaDevice, checkpoint: Checkpoint) -> None:
        device.context.enter()
        self._device = device
        self._checkpoint_id = checkpoint.id
        self.range = device.memory.reserve(checkpoint.chunks)
        with self.range.backed_by(device.memory.spare, 1):
            self.memory = self.range.tensor()

    def load(self, first: int, pool_pages: Sequence[int], arrived: Callable[[int], None]) -> None:
        device, checkpoint_id = self._device, self._checkpoint_id
        if first != self.range.mapped:
            raise ValueError(f"Cannot load from page {first} of a model that has {self.range.mapped} mapped.")
        device.context.enter()

        def send(lease: Lease) -> Wait:
            if lease.index == self.range.mapped:
                batch = pool_pages[lease.index - first :][:_MAPPED_AT_ONCE]
                self.range.extend([device.memory.pages[page] for page in batch])
            return device.link.send(lease, self.memory[lease.index * PAGE_BYTES :][:PAGE_BYTES])

        with closing(device.loader.lease(checkpoint_id, first, first + len(pool_pages))) as leases:
            deliver(leases, send, lambda lease: device.loader.release(checkpoint_id, [lease.index]), arrived)

    def drop(self, first: int) -> None:
        self._device.context.enter()
        self.range.truncate(first)

    def close(self) -> None:
        self._device.context.enter()
        self._device.memory.free(self.range)
