import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from embermesh.loader.client import LoaderClient
from embermesh.loader.errors import LoaderError
from embermesh.loader.meters import HALF_LIFE_S, Popularity
from embermesh.loader.node import NodeLoader
from tests.loader.models import (
    CHUNK,
    SECRET,
    as_bytes,
    assert_holds,
    assert_serves,
    planner,
    random_tensors,
    raw_chunk,
    save_model,
    stream,
)


def ssd_bytes_read(node, checkpoint):
    return node.status(checkpoint)["last_load"]["stages"].get("ssd", {"bytes": 0})["bytes"]


def test_a_checkpoint_moves_down_the_tiers_and_back(new_node, packed_dram):
    node = new_node(packed_dram=packed_dram).start()
    (checkpoint, tensors), client = node.add(0), node.client()
    assert node.status(checkpoint)["tier"] == "ssd"
    for tier, stage in (("ssd", "ssd"), ("remote", "remote"), ("dram", "dram")):
        if tier != "dram":
            node.loader.evict(checkpoint.id, tier)
        assert node.status(checkpoint)["tier"] == tier
        assert node.path(checkpoint).exists() == (tier != "remote")
        assert node.loader.files(checkpoint.id)
        assert_serves(client, checkpoint, tensors)
        assert node.status(checkpoint)["last_load"]["stages"][stage]["bytes"] > 0
    tiers = json.loads(json.dumps(node.loader.status()))["tiers"]
    assert all(tier["bytes_per_s"] > 0 for tier in tiers.values())
    assert tiers["ssd"]["used_bytes"] == node.path(checkpoint).stat().st_size
    node.loader.forget(checkpoint.id)
    assert not node.leftovers() and node.loader.status()["tiers"]["dram"]["used_bytes"] == 0
    with pytest.raises(LoaderError, match="not on this node"):
        stream(client, checkpoint)


def test_only_a_gpu_node_sees_packed_chunks_and_never_of_a_lookup_table(new_node, packed_dram):
    node = new_node(packed_dram=True).start()
    checkpoint, tensors = node.add(0)
    client = node.restart(packed_dram=packed_dram).client()
    assert [lease.packed for lease in client.lease(checkpoint.id, 0, 10)] == [packed_dram] * 6 + [False] * 4
    assert_serves(client, checkpoint, tensors)
    assert node.status(checkpoint)["stored_bytes"] < 0.9 * checkpoint.size_bytes


def test_an_idle_pool_takes_no_memory_and_full_size_slots_suit_huge_pages(tmp_path, stack, source, tensors):
    address = f"embermesh-test-{os.getpid()}"
    loader = NodeLoader(
        tmp_path, ssd_bytes=1 << 30, dram_bytes=1 << 40, address=address, secret=SECRET, packed_dram=False
    )
    stack.callback(loader.close)
    client = LoaderClient(address, SECRET)
    stack.callback(client.close)
    assert os.fstat(client.pool_fd).st_blocks * 512 < 4 << 20
    for variant in "ab":
        checkpoint = loader.prepare(source, variant, planner)
        (lease,) = client.lease(checkpoint.id, 0, 1)
        assert lease.offset % (2 << 20) == 0
        assert_holds(checkpoint, raw_chunk(client, checkpoint, lease), tensors)


def test_populating_the_pool_keeps_its_contents(new_node):
    node = new_node(packed_dram=True, dram_bytes=5 << 20).start()
    (checkpoint, tensors), client = node.add(0), node.client()
    node.loader.preload(checkpoint.id)
    client.populate()
    assert_serves(client, checkpoint, tensors)


@pytest.mark.parametrize("slots", [1, 3])
def test_a_model_larger_than_the_pool_streams_through_it(new_node, packed_dram, slots):
    node = new_node(packed_dram=packed_dram, dram_bytes=slots * CHUNK).start()
    checkpoint, tensors = node.add(0, layers=20)
    assert_serves(node.client(), checkpoint, tensors)
    assert ssd_bytes_read(node, checkpoint) == node.status(checkpoint)["stored_bytes"]


def test_a_pool_full_of_leases_waits_for_a_release_and_then_gives_up(new_node):
    node = new_node(dram_bytes=3 * CHUNK, wait_s=0.5).start()
    (checkpoint, _), holder = node.add(0), node.client()
    list(holder.lease(checkpoint.id, 0, 3))
    with pytest.raises(LoaderError, match=r"weights in use have filled the DRAM pool.*--dram"):
        next(node.client().lease(checkpoint.id, 3, 4))
    client = node.restart(wait_s=60).client()
    threading.Timer(0.05, holder.release, (checkpoint.id, [1])).start()
    assert next(client.lease(checkpoint.id, 3, 4)).index == 3


def test_leases_are_counted_and_closing_early_holds_only_what_was_yielded(node):
    (checkpoint, _), client = node.add(0), node.client()
    node.loader.preload(checkpoint.id)
    for _ in range(2):
        leases = client.lease(checkpoint.id, 0, checkpoint.chunks)
        next(leases)
        leases.close()
    for share in (CHUNK / checkpoint.size_bytes, CHUNK / checkpoint.size_bytes, 0):
        node.loader.evict(checkpoint.id, "ssd")
        assert node.status(checkpoint)["dram_share"] == share
        client.release(checkpoint.id, [0, 5])


def test_leased_chunks_outlast_pressure_and_forgetting(new_node, packed_dram):
    node = new_node(packed_dram=packed_dram, dram_bytes=12 * CHUNK).start()
    (held, held_tensors), (other, other_tensors), client = node.add(0), node.add(1), node.client()
    leases = list(client.lease(held.id, 0, held.chunks))
    node.loader.forget(held.id)
    assert_serves(client, other, other_tensors)
    assert_holds(held, b"".join(raw_chunk(client, held, lease) for lease in leases), held_tensors)
    client.release(held.id, range(held.chunks))
    assert_serves(client, other, other_tensors)
    assert node.status(other)["dram_share"] == 1


def test_dram_evicts_the_end_of_the_least_used_model_which_then_loads_only_that(new_node):
    node = new_node(dram_bytes=26 * CHUNK).start()
    (popular, _), (rare, _), (new, _), client = node.add(0), node.add(1), node.add(2), node.client()
    for checkpoint in (popular, popular, popular, rare, new):
        stream(client, checkpoint)
    shares = [node.status(checkpoint)["dram_share"] for checkpoint in (popular, rare, new)]
    assert shares == [1, 6 * CHUNK / rare.size_bytes, 1]
    stream(client, rare)
    assert ssd_bytes_read(node, rare) == 4 * CHUNK


def test_old_uses_count_for_less():
    popularity = Popularity(clock=lambda: 10 * HALF_LIFE_S)
    for name, half_lives in [("once now", 0), *[("thrice lately", 1)] * 3, *[("often long ago", 5)] * 20]:
        popularity.use(name, when=(10 - half_lives) * HALF_LIFE_S)
    order = ["never", "often long ago", "once now", "thrice lately"]
    assert sorted(set(order), key=popularity.value) == order


def test_preloading_takes_what_fits_and_displaces_nothing_more_valuable(new_node):
    node = new_node(dram_bytes=13 * CHUNK).start()
    (popular, _), (background, _), client = node.add(0), node.add(1), node.client()
    for _ in range(3):
        stream(client, popular)
    node.loader.preload(background.id)
    assert node.status(popular)["dram_share"] == 1
    assert node.status(background)["dram_share"] == 3 * CHUNK / background.size_bytes


def test_a_waiting_request_goes_ahead_of_background_work(new_node):
    node = new_node(dram_bytes=10 * CHUNK).start()
    (wanted, _), (background, _) = node.add(0), node.add(1)
    with node.loader.loading(wanted.id, 0, 10) as load:
        node.loader.preload(background.id)
        assert node.status(background)["dram_share"] == 0
        assert node.loader.advance(load, 9)


def test_requests_for_one_model_share_one_load(node, web, source, tensors):
    checkpoint = node.prepare(f"{web.url}/source")
    node.loader.evict(checkpoint.id, "remote")
    downloaded, clients = web.weight_bytes_sent, [node.client() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        leases = list(threads.map(lambda client: list(client.lease(checkpoint.id, 0, 10)), clients))
    assert all(other == leases[0] for other in leases)
    assert web.weight_bytes_sent == 2 * downloaded
    assert node.loader.status()["tiers"]["dram"]["used_bytes"] == checkpoint.size_bytes


def test_dram_fills_while_a_model_is_still_downloading(node, web, tmp_path):
    tensors = random_tensors(layers=20)
    save_model(tmp_path / "long", tensors)
    checkpoint = node.prepare(f"{web.url}/long")
    node.loader.evict(checkpoint.id, "remote")

    def hold_the_last_tensor(size):
        while size > 2 * CHUNK and not node.status(checkpoint)["dram_share"]:
            time.sleep(0.01)

    web.fault = hold_the_last_tensor
    assert_serves(node.client(), checkpoint, tensors)


def test_ssd_evicts_the_least_used_model_and_fetches_it_again_without_a_planner(new_node):
    node = new_node(ssd_bytes=21 * CHUNK, packed_dram=True).start()
    (popular, _), (rare, tensors), client = node.add(0), node.add(1), node.client()
    stream(client, popular)
    new, _ = node.add(2)
    assert [node.status(checkpoint)["on_ssd"] for checkpoint in (popular, rare, new)] == [True, False, True]
    node.restart()
    assert_serves(client, rare, tensors)
    assert sum(path.stat().st_size for path in node.root.glob("checkpoints/*/*.data")) <= 21 * CHUNK
    with pytest.raises(LoaderError, match=r"SSD budget.*--ssd"):
        node.add(3, layers=40)
    assert node.status(rare)["on_ssd"]


def test_rows_come_from_either_tier_without_loading_their_chunks(new_node, packed_dram):
    node = new_node(packed_dram=packed_dram).start()
    (checkpoint, tensors), client = node.add(0), node.client()
    ids = [1299, 0, 0, *random.Random(0).sample(range(1300), 1300)]
    for first, last in ((0, 0), (7, 8), (6, 10)):
        list(client.lease(checkpoint.id, first, last))
        if last == 10:
            node.path(checkpoint).write_bytes(b"")
        assert client.rows(checkpoint.id, "table", ids) == as_bytes(tensors["table"][ids])
        assert node.status(checkpoint)["dram_share"] == (last - first) / 10
    assert node.path(checkpoint).stat().st_size == 0
    assert client.rows(checkpoint.id, "table", []) == b""


def test_bad_requests_are_explained_and_harm_nobody(node):
    (checkpoint, tensors), client = node.add(0), node.client()
    for call, message in [
        (lambda: client.rows(checkpoint.id, "table", [1300]), "has 1300 rows"),
        (lambda: client.rows(checkpoint.id, "table", [-1]), "has 1300 rows"),
        (lambda: client.rows(checkpoint.id, "layer0", [0]), "not a lookup table"),
        (lambda: next(client.lease(checkpoint.id, 0, 11)), "has 10 chunks"),
        (lambda: node.loader.evict(checkpoint.id, "tape"), "ssd or remote"),
        (lambda: LoaderClient(node.address, b"another secret"), "different secret"),
        (lambda: node.start(dram_bytes=CHUNK - 1), "--dram"),
    ]:
        with pytest.raises(LoaderError, match=message):
            call()
    assert_serves(client, checkpoint, tensors)


def test_many_threads_under_pressure_always_see_the_right_bytes(new_node, packed_dram):
    node = new_node(packed_dram=packed_dram, dram_bytes=12 * CHUNK).start()
    clients = [node.client(), node.client()]
    models = [node.add(i, layers=2 + 4 * i)[0] for i in range(3)]
    images = {checkpoint.id: stream(clients[0], checkpoint) for checkpoint in models}

    def work(thread):
        rng, client = random.Random(thread), clients[thread % 2]
        for _ in range(40):
            checkpoint = rng.choice(models)
            if (roll := rng.random()) < 0.2:
                node.loader.evict(checkpoint.id, "remote" if roll < 0.02 else "ssd")
            elif roll < 0.3:
                node.loader.preload(checkpoint.id)
            for lease in client.lease(checkpoint.id, rng.randrange(checkpoint.chunks), checkpoint.chunks):
                assert raw_chunk(client, checkpoint, lease) == images[checkpoint.id][lease.index * CHUNK :][:CHUNK]
                client.release(checkpoint.id, [lease.index])
                if rng.random() < 0.1:
                    break

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    for checkpoint in models:
        node.loader.evict(checkpoint.id, "ssd")
    assert node.loader.status()["tiers"]["dram"]["used_bytes"] == 0
