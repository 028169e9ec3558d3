"""Runs one model's steps on a device."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..loader.checkpoint import Checkpoint
from ..loader.client import LoaderClient
from .devices.interface import Device, Work
from .footprint import cache_groups, layer_block_bytes, model_layout
from .inputs import Inputs, pack_inputs
from .kernels.interface import Kernels, LayerCache
from .layers.activations import Batch
from .layers.decoder import Decoder
from .models.architecture import Architecture
from .plan import Span, Step, StepResult
from .sampling import Sampler
from .workspace import StepShape, Workspace

_RECORDED_STEPS = 16  # per model, on a device that captures decode steps on first use


class _ColdStep(NamedTuple):
    spans: list[Span]
    inputs: Inputs
    embeddings: bytearray  # if they were fetched: a table of just its tokens, which `inputs` are renumbered for


class Runner:
    """Building a runner compiles and captures all that its steps need, and takes no pages.

    It may be built on another thread while the engine steps. Raises ValueError for a model that cannot fit.
    """

    def __init__(self, checkpoint: Checkpoint, device: Device, loader: LoaderClient, max_rows: int | None) -> None:
        a = self._architecture = Architecture(**checkpoint.meta["architecture"])
        self.checkpoint = checkpoint
        self._device = device
        self._loader = loader
        groups = len(cache_groups(a, device.page_bytes))
        workspace = self._workspace = Workspace(device, a, groups, max_rows or device.max_rows)
        self.layout = model_layout(checkpoint, a, device, workspace.max_rows, workspace.max_logit_rows)
        self.weights = device.reserve(checkpoint)
        self._decoder = self._build_decoder()
        self._sampler = Sampler(device, workspace)
        self._tile_rows = device.tile_rows(a.heads, a.kv_heads)
        self._graph_rows = [rows for rows in device.graph_rows if rows < workspace.max_logit_rows]
        self._graph_rows += [workspace.max_logit_rows] if device.graph_rows else []
        graphs = device.rehearse(self.weights, self._rehearsal(), [self._decode(rows) for rows in self._graph_rows])
        self._graphs = dict(zip(self._graph_rows, graphs, strict=True))
        self._record = lru_cache(_RECORDED_STEPS)(lambda rows: device.capture(self._decode(rows)))
        self._cold: _ColdStep | None = None

    def start(self, step: Step) -> Callable[[], StepResult]:
        """Queue a step, and return a function that waits for its result."""
        if step.cold:
            self._start_cold(step)
        else:
            shape, values = pack_inputs(step.spans, self._tile_rows, self._graph_rows)
            self._device.upload(values, self._workspace.inputs)
            if shape.rows == shape.decodes == shape.logit_rows:
                (self._graphs.get(shape.rows) or self._record(shape.rows))()
            else:
                self._device.run(self._forward(self._workspace.batch(shape), step.layers))
        return self._sampler.start(step.spans if step.last else ())

    def look_up(self, step: Step) -> Callable[[], None]:
        """Begin a step whose embedding table has not arrived. The result fetches its rows, on any thread."""
        inputs = pack_inputs(step.spans, self._tile_rows, ())
        tokens, rows = inputs.values[: inputs.shape.rows], bytearray()
        ids, tokens[:] = np.unique(tokens, return_inverse=True)
        self._cold = _ColdStep(step.spans, inputs, rows)
        return lambda: rows.extend(self._loader.rows(self.checkpoint.id, "embedding.weight", ids.tolist()))

    def _start_cold(self, step: Step) -> None:
        """Queue some layers of a step. Its sequences may end meanwhile, so their tables are read only once."""
        if self._cold is None or self._cold.spans is not step.spans:
            self._cold = _ColdStep(step.spans, pack_inputs(step.spans, self._tile_rows, ()), bytearray())
        _, inputs, rows = self._cold
        self._device.upload(inputs.values, self._workspace.inputs)
        embedding = self._upload_table(rows) if rows and step.layers.start == 0 else None
        batch = replace(self._workspace.batch(inputs.shape, carried=True), embedding=embedding)
        self._device.run(self._forward(batch, step.layers))
        if step.last:
            self._cold = None

    def _upload_table(self, rows: bytearray) -> Tensor:
        a, words = self._architecture, np.frombuffer(rows + bytes(-len(rows) % 4), np.int32)
        table = torch.empty(len(words), dtype=torch.int32, device=self._device.torch_device)
        self._device.upload(words, table)
        return table.view(torch.uint8)[: len(rows)].view(getattr(torch, a.dtype)).view(-1, a.embedding_size)

    def _forward(self, batch: Batch, layers: range) -> Work:
        return lambda kernels: self._decoder.forward(kernels, batch, layers)

    def _decode(self, rows: int) -> Work:
        return self._forward(self._workspace.batch(StepShape(rows, rows, 0, rows)), range(self._architecture.layers))

    def _rehearsal(self) -> Work:
        """Steps of every kind, from the smallest to the largest."""
        most = self.layout.max_rows
        sizes = sorted({min(rows, most) for rows in (3, 64, 512, most)})
        shapes = [StepShape(rows, 1, -(-(rows - 1) // self._tile_rows), 1) for rows in sizes]
        works = [self._forward(self._workspace.batch(shape), range(self._architecture.layers)) for shape in shapes]
        works += self._sampler.rehearsal()

        def rehearse(kernels: Kernels) -> None:
            for work in works:
                work(kernels)

        return rehearse

    def _build_decoder(self) -> Decoder:
        a, memory = self._architecture, self.weights.memory
        tensors = {
            name: memory[entry.offset : entry.offset + entry.nbytes]
            .view(getattr(torch, entry.dtype))
            .view(entry.stored_shape)
            for name, entry in self.checkpoint.tensors.items()
        }
        first = LayerCache(self._device.pool, 0, getattr(torch, a.dtype), a.heads, a.kv_heads, a.head_dim, 0)
        caches = {
            layer: (index, first._replace(offset_bytes=place * layer_block_bytes(a), window=group.window))
            for index, group in enumerate(self.layout.groups)
            for place, layer in enumerate(group.layers)
        }
        frequencies = torch.tensor(a.rope_frequencies, dtype=torch.float32, device=self._device.torch_device)
        return Decoder(a, tensors, [caches[layer] for layer in range(a.layers)], frequencies)
