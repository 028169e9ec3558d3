"""The contract of `rotate_and_store` and `attend`, which agree between themselves on the cache's inner order."""

import random
from collections import defaultdict

import pytest
import torch

from embermesh.engine.kernels.gpu.tiling import H100
from embermesh.engine.kernels.interface import BLOCK_TOKENS, BLOCK_UNIT_BYTES, LayerCache, Norm, Rows
from tests.engine.kernels import reference
from tests.engine.kernels.backends import TritonBackend

PADDING = None


class Layer:
    """The second of two layers in a pool of NaN, beside a dense copy of each sequence's keys and values."""

    def __init__(self, backend, heads, kv_heads, head_dim, window=0, rope=True, normed=False, blocks=48):
        self.backend, self.rope = backend, rope
        layer_bytes = 2 * kv_heads * BLOCK_TOKENS * -(-head_dim // 16) * 16 * backend.dtype.itemsize
        self.block_bytes = 2 * layer_bytes
        pool = torch.full((blocks * self.block_bytes,), 0xFF, dtype=torch.uint8, device=backend.device)
        self.cache = LayerCache(pool, layer_bytes, backend.dtype, heads, kv_heads, head_dim, window)
        self.stale, *self.free = random.Random(0).sample(range(blocks), blocks)
        self.weights = [(1 + backend.random(head_dim) / 4).to(backend.dtype).float() for _ in "qk"] if normed else None
        self.frequencies = 10000.0 ** -(torch.arange(head_dim // 2) / (head_dim // 2))
        self.blocks = defaultdict(list)
        self.history = defaultdict(lambda: torch.empty(0, 2 * kv_heads, head_dim))

    def step(self, decodes=(), prefills=(), scratch_floats=2**21, attend=True):
        """Run a row for each sequence in `decodes`, then (sequence, rows) `prefills`, and check every result."""
        backend, cache = self.backend, self.cache
        chunks = [(name, 1) for name in decodes] + list(prefills)
        rows = self.place(chunks, len(decodes))
        count, width = len(rows.positions), cache.heads * cache.head_dim
        values = backend.random(count, cache.heads + 2 * cache.kv_heads, cache.head_dim)
        turns = reference.angles(rows.positions.cpu(), self.frequencies, 1.0)
        qkv, out = backend.activations(values.flatten(1)), backend.blank(count, width)
        angles = backend.activations(turns, torch.float32) if self.rope else None
        norms = self.weights and tuple(Norm(backend.vector(weight), None, 1e-3, False) for weight in self.weights)
        scratch = backend.floats(torch.full((scratch_floats,), torch.nan))
        lse = backend.floats(torch.full((count, cache.heads), torch.nan))
        scale = 1.5 * cache.head_dim**-0.5

        def work(kernels):
            kernels.rotate_and_store(qkv, angles, norms, rows, cache)
            if attend:
                kernels.attend(qkv, scale, rows, cache, scratch, out, lse)

        backend.run(work)
        queries, entries = self.prepare(values, turns)
        first = 0
        for name, length in chunks:
            span, first = slice(first, first + length), first + length
            if name is PADDING:
                continue
            self.history[name] = torch.cat([self.history[name], entries[span]])
            if attend:
                expected = reference.attend(queries[span], *self.history[name].chunk(2, dim=1), scale, cache.window)
                backend.check(out[span], expected[0], backend.dtype)
                backend.check(lse[span], expected[1], backend.dtype)
        self.check_nothing_else_was_written()

    def place(self, chunks, decodes):
        backend, cache = self.backend, self.cache
        tile_rows = backend.run(lambda kernels: kernels.tile_rows(cache.heads, cache.kv_heads))
        positions, starts, tables, tiles = [], [], [self.stale], []
        for index, (name, length) in enumerate(chunks):
            done = len(self.history[name])
            if index >= decodes:
                tiles += [(len(positions) + at, min(tile_rows, length - at)) for at in range(0, length, tile_rows)]
            positions += range(done, done + length)
            starts += [-1 if name is PADDING else len(tables)] * length
            if name is not PADDING:
                blocks = self.blocks[name]
                blocks += [self.free.pop() for _ in range(-(-(done + length) // BLOCK_TOKENS) - len(blocks))]
                passed = max(0, done + 1 - cache.window) // BLOCK_TOKENS if cache.window else 0
                tables += [self.stale] * passed + blocks[passed:]
        units = [block * self.block_bytes // BLOCK_UNIT_BYTES for block in tables]
        ints = backend.ints
        return Rows(ints(positions), ints(starts), ints(units), decodes, ints(tiles).reshape(-1, 2))

    def prepare(self, values, turns):
        *heads, entries = values.split([self.cache.heads, self.cache.kv_heads, self.cache.kv_heads], dim=1)
        if self.weights:
            heads = [reference.norm(x, w, None, 1e-3, False) for x, w in zip(heads, self.weights, strict=True)]
        queries, keys = [reference.rotate(x, turns) for x in heads] if self.rope else heads
        return queries, torch.cat([keys, entries], dim=1).to(self.backend.dtype).float()

    def check_nothing_else_was_written(self):
        layers = self.cache.pool.view(-1, 2, self.block_bytes // 2)
        assert (layers[:, 0] == 0xFF).all()
        assert (layers[[self.stale, *self.free], 1] == 0xFF).all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "options"),
    [
        (2, 2, 8, {"rope": False}),
        (9, 3, 64, {}),
        (7, 1, 80, {"normed": True}),
        (8, 2, 128, {"normed": True}),
    ],
    ids=["ratio1", "ratio3", "ratio7", "ratio4"],
)
def test_chunked_prefills_and_decodes_match_dense_attention(backend, heads, kv_heads, head_dim, options):
    layer = Layer(backend, heads, kv_heads, head_dim, **options)
    layer.step(prefills=[("a", 21), ("b", 15), ("c", 1)])
    layer.step(decodes=["b", "c"], prefills=[("a", 50)])
    layer.step(decodes=["a", "b", "d", PADDING])


def test_a_prompt_of_several_tiles_continues_at_an_odd_offset(backend):
    layer = Layer(backend, 2, 2, 16)
    layer.step(prefills=[("a", 139)])
    layer.step(prefills=[("a", 150)])


@pytest.mark.parametrize("window", [5, 140])
def test_a_window_never_reads_the_blocks_that_it_has_passed(backend, window):
    layer = Layer(backend, 4, 1, 16, window=window)
    layer.step(prefills=[("a", window + 37), ("b", 3)])
    layer.step(decodes=["b"], prefills=[("a", 41)])
    layer.step(decodes=["a", PADDING, "b"])


@pytest.mark.parametrize(("window", "scratch_floats"), [(0, 2**21), (150, 2**21), (0, 200)])
def test_long_and_short_contexts_decode_together(backend, window, scratch_floats):
    layer = Layer(backend, 3, 1, 16, window=window, blocks=80)
    length = 200 if isinstance(backend, TritonBackend) else 1100  # the interpreter is slow, and Triton splits early
    layer.step(prefills=[("long", length), ("short", 2)], attend=False)
    layer.step(decodes=["long"], scratch_floats=scratch_floats)
    layer.step(decodes=["short", "long", PADDING], scratch_floats=scratch_floats)


def test_a_lone_row_is_split_to_fill_a_whole_gpu():
    layer = Layer(TritonBackend(torch.float32, H100), 2, 1, 16, blocks=80)
    layer.step(prefills=[("a", 1100)], attend=False)
    layer.step(decodes=["a"])


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "window"), [(128, 0), (64, 0), (128, 1000), (256, 0)])
def test_full_size_steps_match_dense_attention(dtype, head_dim, window):
    layer = Layer(TritonBackend(dtype), 32, 8, head_dim, window=window, blocks=1200)
    layer.step(prefills=[("long", 7001), *((name, 1 + name % 37) for name in range(250))], attend=False)
    layer.step(decodes=["long"])
    layer.step(decodes=[*range(250), "long", *[PADDING] * 5])
    layer.step(decodes=[0, 1], prefills=[("long", 300), ("fresh", 1024)])


@pytest.mark.gpu
def test_blocks_beyond_four_gibibytes_are_reached():
    layer = Layer(TritonBackend(torch.bfloat16), 8, 8, 128, blocks=40000)
    layer.free.sort()
    layer.step(prefills=[("a", 100)])
    layer.step(decodes=["a"])
