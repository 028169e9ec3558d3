import os
import socket
import subprocess
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from embermesh.loader import files
from embermesh.loader.client import LoaderClient
from embermesh.loader.node import NodeLoader
from tests.loader.models import CHUNK, SECRET, planner, random_tensors, save_model
from tests.loader.servers import FolderServer


class Node:
    """A loader's folder and address, and the loaders and clients that a test starts on them."""

    def __init__(self, root, stack, **options):
        self.root, self._stack, self.address = root, stack, f"embermesh-test-{uuid.uuid4().hex}"
        self.options = {"ssd_bytes": 1 << 30, "dram_bytes": 32 * CHUNK, "packed_dram": False, "secret": SECRET}
        self.options |= options

    def start(self, **options):
        loader = NodeLoader(self.root, address=self.address, chunk_bytes=CHUNK, **self.options | options)
        self.loader = self._stack.enter_context(closing(loader))
        return self

    def restart(self, **options):
        self.loader.close()
        return self.start(**options)

    def client(self, **options):
        return self._stack.enter_context(closing(LoaderClient(self.address, SECRET, **options)))

    def prepare(self, source, plan=planner, **options):
        return self.loader.prepare(source, "test", plan, **options)

    def add(self, seed, layers=6):
        """Prepare a new random model. Returns its checkpoint and tensors."""
        tensors = random_tensors(seed, layers)
        return self.prepare(save_model(self.root.parent / f"model{seed}", tensors)), tensors

    def status(self, checkpoint):
        return self.loader.status()["checkpoints"][checkpoint.id]

    def path(self, checkpoint, name="rank0.data"):
        return self.root / "checkpoints" / checkpoint.id / name

    def leftovers(self):
        return [*(self.root / "scratch").iterdir(), *(self.root / "checkpoints").iterdir()]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """HTTP and S3 clients resolve every host through here, so a wrong URL fails before anything is sent."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"the loader tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_node(tmp_path, stack):
    """Makes nodes whose loader is not yet started."""
    return lambda root=None, **options: Node(root or tmp_path / f"node-{uuid.uuid4().hex[:8]}", stack, **options)


@pytest.fixture(params=[False, True], ids=["raw", "packed"])
def packed_dram(request):
    return request.param


@pytest.fixture
def node(new_node):
    return new_node().start()


@pytest.fixture
def tensors():
    return random_tensors()


@pytest.fixture
def source(tmp_path, tensors):
    return save_model(tmp_path / "source", tensors)


@pytest.fixture
def web(tmp_path, stack, monkeypatch):
    """Serves `tmp_path`, so that the `source` fixture is at /source."""
    monkeypatch.setattr(files, "RETRY_DELAYS_S", (0, 0, 0))
    return stack.enter_context(closing(FolderServer(tmp_path)))


@pytest.fixture
def mount(tmp_path, stack):
    """Mounts a file system in a private namespace, and returns a path that reaches it from outside."""

    def mount(kind, options="rw"):
        folder = tmp_path / kind
        folder.mkdir()
        script = f'mount -t {kind} -o {options} none "$0" && echo mounted && exec cat'
        command = ["sh", "-c", 'exec unshare -Urm sh -c "$0" "$1"', script, folder]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        path = Path(f"/proc/{holder.pid}/root{folder}")
        if not holder.stdout.readline() or not os.access(path, os.W_OK):
            pytest.skip("needs user namespaces")
        return path

    return mount
