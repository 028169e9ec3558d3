"""Loaders and lease holders that die."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from embermesh.loader.errors import LoaderError
from tests.loader.models import CHUNK, SECRET, as_bytes, assert_holds, assert_serves, raw_chunk, stream

HOLDER = f"""
import sys
from embermesh.loader.client import LoaderClient
client = LoaderClient(sys.argv[1], {SECRET!r})
list(client.lease(sys.argv[2], 0, 10))
print("holding", flush=True)
sys.stdin.read()
"""
SMALL_SHM = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "sh"]


@pytest.fixture
def spawn(stack):
    def spawn(*args, until, prefix=()):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*prefix, sys.executable, *args], cwd=Path(__file__).parents[2], **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert f"{until}\n" in process.stdout
        return process

    return spawn


@pytest.fixture
def spawn_loader(spawn):
    def spawn_loader(node, *sources, until="serving", prefix=()):
        options = json.dumps({name: value for name, value in node.options.items() if name != "secret"})
        return spawn(
            "-m", "tests.loader.process", node.root, node.address, options, *sources, until=until, prefix=prefix
        )

    return spawn_loader


def kill(process):
    process.kill()
    process.wait()


def test_a_loader_killed_in_mid_write_leaves_nothing_and_a_retry_works(new_node, spawn_loader, source, tensors):
    node = new_node()
    kill(spawn_loader(node, source, until="writing"))
    assert any(path.stat().st_size for path in node.root.glob("scratch/*/*.data"))
    node.start()
    assert not node.leftovers() and not node.loader.status()["checkpoints"]
    assert_serves(node.client(), node.prepare(source), tensors)


def test_a_load_outlives_its_loader_whose_successor_spares_the_weights_in_use(new_node, spawn_loader, packed_dram):
    node = new_node(packed_dram=packed_dram, dram_bytes=13 * CHUNK).start()
    (held, held_tensors), (big, big_tensors) = node.add(0), node.add(1, layers=20)
    node.loader.close()
    process, client = spawn_loader(node), node.client()
    leases, image = list(client.lease(held.id, 0, held.chunks)), b""
    with ThreadPoolExecutor(1) as threads:
        for lease in client.lease(big.id, 0, big.chunks):
            if lease.index == 5:
                kill(process)
                restarted = threads.submit(node.start)
            image += raw_chunk(client, big, lease)
            client.release(big.id, [lease.index])
    restarted.result()
    assert_holds(big, image, big_tensors)
    assert_holds(held, b"".join(raw_chunk(client, held, lease) for lease in leases), held_tensors)
    assert list(node.client().lease(held.id, 0, held.chunks)) == leases
    assert client.rows(big.id, "table", [5]) == as_bytes(big_tensors["table"][5])


def test_leases_last_while_their_holder_is_stopped_and_end_when_it_dies(new_node, spawn):
    node = new_node(dram_bytes=11 * CHUNK).start()
    (held, _), (other, tensors) = node.add(0), node.add(1)
    holder = spawn("-c", HOLDER, node.address, held.id, until="holding")
    holder.send_signal(signal.SIGSTOP)
    node.restart()
    assert_serves(node.client(), other, tensors)
    node.loader.evict(held.id, "ssd")
    assert node.status(held)["dram_share"] == 1
    kill(holder)
    node.loader.evict(held.id, "ssd")
    assert node.status(held)["dram_share"] == 0


def test_the_pool_needs_no_dev_shm_and_goes_with_its_last_process(new_node, spawn_loader, mount):
    mount("tmpfs")  # skips where that cannot be done
    node = new_node().start()
    checkpoint, tensors = node.add(0)
    node.loader.close()
    process, client = spawn_loader(node, prefix=SMALL_SHM), node.client()
    assert_serves(client, checkpoint, tensors)
    assert os.fstat(client.pool_fd).st_nlink == 0
    kill(process)
    client.close()
    assert node.start().status(checkpoint)["dram_share"] == 0


def test_a_client_gives_up_on_a_loader_that_stays_away_or_changes_its_pool(node):
    (checkpoint, _), client = node.add(0), node.client(reconnect_s=0.2)
    node.loader.close()
    with pytest.raises(LoaderError, match=r"has not answered for 0\.2 s"):
        stream(client, checkpoint)
    node.start(dram_bytes=8 * CHUNK)
    with pytest.raises(LoaderError, match="another DRAM pool"):
        stream(client, checkpoint)
