"""An engine with its own loader, and no Ray."""

import torch

from benchmarks.bare import BareEngine
from embermesh.engine.devices.cpu import CpuDevice

MIB = 1 << 20


class InterpretedGpu(CpuDevice):
    """The GPU's kernels and padded decode steps, run by Triton's interpreter on host memory."""

    graph_rows = (1, 4)
    max_sequences = 8

    def __init__(self, *arguments):
        from embermesh.engine.kernels.gpu.kernels import TritonKernels

        super().__init__(*arguments)
        self.kernels = TritonKernels()

    def activation_dtype(self, dtype):
        return dtype

    def tile_rows(self, heads, kv_heads):
        return self.kernels.tile_rows(heads, kv_heads)

    def rehearse(self, weights, work, graphs):
        return [self.capture(graph) for graph in graphs]

    def capture(self, work):
        return lambda: work(self.kernels)

    def run(self, work):
        work(self.kernels)

    def upload(self, array, out):
        out[: len(array)] = torch.from_numpy(array)

    def download(self, tensor):
        copy = tensor.clone().numpy()
        return lambda: copy


class Rig(BareEngine):
    """`kind` is "cpu", "interpreter" or "cuda". The first two may have small pages, to make memory scarce."""

    def __init__(self, home, kind="cpu", pages=32, page_bytes=2 * MIB, dram_pages=64):
        def open_device(client):
            if kind == "cuda":
                from embermesh.engine.devices.cuda import CudaDevice

                return CudaDevice(0, 4 << 30, client)
            device = CpuDevice if kind == "cpu" else InterpretedGpu
            return device(2, 32 * MIB + pages * page_bytes, dram_pages * page_bytes, client, page_bytes)

        page_bytes = 32 * MIB if kind == "cuda" else page_bytes
        layout = "panels" if kind == "cpu" else "rows"
        super().__init__(home, open_device, layout, dram_pages * page_bytes, kind == "cuda", page_bytes)


def tokens_of(events):
    return [event.token for event in events]
