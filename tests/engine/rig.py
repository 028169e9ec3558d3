"""An engine with its own loader, and no Ray."""

import itertools
import os
import secrets
import threading
from collections import defaultdict

import torch

from embermesh.engine.devices.cpu import CpuDevice
from embermesh.engine.engine import Engine
from embermesh.engine.models.recipe import ModelPlanner
from embermesh.engine.request import Request, Sampling
from embermesh.engine.runner import Runner
from embermesh.loader.client import LoaderClient
from embermesh.loader.node import NodeLoader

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


class Rig:
    """`kind` is "cpu", "interpreter" or "cuda". The first two may have small pages, to make memory scarce."""

    def __init__(self, home, kind="cpu", pages=32, page_bytes=2 * MIB):
        page_bytes = 32 * MIB if kind == "cuda" else page_bytes
        address, secret = f"embermesh-test-{os.getpid()}-{secrets.token_hex(4)}", secrets.token_bytes(32)
        self.layout = "panels" if kind == "cpu" else "rows"
        self.node = NodeLoader(
            home,
            ssd_bytes=1 << 32,
            dram_bytes=64 * page_bytes,
            address=address,
            secret=secret,
            packed_dram=kind == "cuda",
            chunk_bytes=page_bytes,
        )
        self.client = LoaderClient(address, secret)
        if kind == "cuda":
            from embermesh.engine.devices.cuda import CudaDevice

            self.device = CudaDevice(0, 4 << 30, self.client)
        else:
            device = CpuDevice if kind == "cpu" else InterpretedGpu
            self.device = device(2, 32 * MIB + pages * page_bytes, 64 * page_bytes, self.client, page_bytes)
        self.woken = threading.Event()
        self.engine = Engine(self.device, self.woken.set)
        self.events = defaultdict(list)
        self.failures = {}
        self._ids = itertools.count()

    def register(self, folder, dtype=None, max_rows=None):
        checkpoint = self.node.prepare(str(folder), f"{dtype}-{self.layout}", ModelPlanner(dtype, self.layout))
        self.engine.add_model(Runner(checkpoint, self.device, self.client, max_rows))
        return checkpoint.id

    def submit(self, model, tokens, prompt_len=None, **settings):
        sampling = Sampling(**{"seed": 0, "max_tokens": 8, "temperature": 0.0} | settings)
        request = Request(next(self._ids), model, tokens, prompt_len or len(tokens), sampling)
        self.engine.add(request)
        return request.id

    def step(self):
        self.woken.clear()
        events, failures = self.engine.step()
        for event in events:
            self.events[event.request].append(event)
        self.failures |= {failure.request: failure for failure in failures}

    def ended(self, request):
        return request in self.failures or bool(self.events[request] and self.events[request][-1].finish)

    def run_until(self, condition):
        self.step()
        while not condition():
            assert self.engine.busy or self.woken.wait(30), "the engine is idle with work to do"
            self.step()

    def finish(self, *requests):
        """Each request's events."""
        self.run_until(lambda: all(map(self.ended, requests)))
        assert not self.failures
        return [self.events[request] for request in requests]

    def generate(self, model, tokens, **settings):
        return self.finish(self.submit(model, tokens, **settings))[0]

    def close(self):
        self.client.close()
        self.node.close()


def tokens_of(events):
    return [event.token for event in events]
