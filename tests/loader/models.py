"""Small random models, a planner for them, and what their checkpoints should hold."""

import mmap

import numpy as np
import torch
from safetensors.torch import save_file

from embermesh.loader import codec
from embermesh.loader.recipe import Recipe, TensorPlan

CHUNK = 64 << 10
SECRET = b"test secret"
CONFIG = b'{"model_type": "toy"}'


def random_tensors(seed=0, layers=6):
    """A chunk for each layer, then four chunks of a table whose rows straddle them."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"layer{i}": (128, 256) for i in range(layers)} | {"table": (1300, 100)}
    return {name: (0.02 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}


def save_model(folder, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_bytes(CONFIG)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def planner(folder, tensors):
    plans = (TensorPlan(n, (n,), tensors[n].shape, "bfloat16", lookup=n == "table") for n in sorted(tensors))
    return Recipe(tuple(plans), {"sizes": (1, 2)}, {"config.json": (folder / "config.json").read_bytes()})


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def raw_chunk(client, checkpoint, lease):
    with mmap.mmap(client.pool_fd, lease.nbytes, offset=lease.offset, prot=mmap.PROT_READ) as memory:
        data = memory[:]
    if not lease.packed:
        return data
    out = np.empty(checkpoint.chunk_size(lease.index), np.uint8)
    codec.unpack(np.frombuffer(bytearray(data), np.uint8), out)
    return out.tobytes()


def stream(client, checkpoint):
    """The raw image, holding one chunk at a time."""
    chunks = []
    for lease in client.lease(checkpoint.id, 0, checkpoint.chunks):
        chunks.append(raw_chunk(client, checkpoint, lease))
        client.release(checkpoint.id, [lease.index])
    return b"".join(chunks)


def assert_holds(checkpoint, image, tensors):
    assert len(image) == checkpoint.size_bytes
    assert checkpoint.tensors.keys() == tensors.keys()
    for name, entry in checkpoint.tensors.items():
        assert entry.offset % 4096 == 0
        assert image[entry.offset :][: entry.nbytes] == as_bytes(tensors[name]), name


def assert_serves(client, checkpoint, tensors):
    assert_holds(checkpoint, stream(client, checkpoint), tensors)


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
