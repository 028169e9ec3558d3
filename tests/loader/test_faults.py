"""Damage on SSD, full or odd file systems, and peers."""

import os
import shutil
from pathlib import Path

import pytest

from embermesh.loader import ssd
from embermesh.loader.errors import LoaderError, SourceChanged, SourceUnavailable
from tests.loader.models import CHUNK, CONFIG, as_bytes, assert_serves, flip_bit, random_tensors, save_model, stream

DAMAGE = {
    "flipped": lambda path: flip_bit(path, path.stat().st_size // 2),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2 + 1),
    "deleted": lambda path: path.unlink(),
}
damages = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def no_planner(folder, tensors):
    pytest.fail("the source was converted")


@damages
def test_damaged_weights_are_fetched_again_before_they_are_served(new_node, packed_dram, damage):
    node = new_node(packed_dram=packed_dram).start()
    checkpoint, tensors = node.add(0)
    intact = node.path(checkpoint).read_bytes()
    damage(node.path(checkpoint))
    assert_serves(node.client(), checkpoint, tensors)
    assert node.path(checkpoint).read_bytes() == intact


def test_a_very_small_models_copy_is_verified(node, tmp_path, tensors):
    tiny = {"one": tensors["table"][0, :1]}
    checkpoint = node.prepare(save_model(tmp_path / "tiny", tiny))
    flip_bit(node.path(checkpoint), 0)
    assert_serves(node.client(), checkpoint, tiny)


def test_a_damaged_row_is_fetched_again(node):
    checkpoint, tensors = node.add(0)
    flip_bit(node.path(checkpoint), node.path(checkpoint).stat().st_size - 4 * CHUNK + 7 * 200)
    assert node.client().rows(checkpoint.id, "table", [7]) == as_bytes(tensors["table"][7])


@damages
@pytest.mark.parametrize("name", ["files", "rank0.index"])
def test_a_damaged_index_or_tokenizer_is_made_again(node, source, tensors, damage, name):
    checkpoint = node.prepare(source)
    damage(node.path(checkpoint, name))
    assert node.restart().prepare(source) == checkpoint
    assert node.loader.files(checkpoint.id) == {"config.json": CONFIG}
    assert_serves(node.client(), checkpoint, tensors)


def test_a_cache_folder_that_is_deleted_under_the_loader_is_filled_again(node):
    checkpoint, tensors = node.add(0)
    for name in ("checkpoints", "scratch"):
        shutil.rmtree(node.root / name)
    assert_serves(node.client(), checkpoint, tensors)


def test_a_lost_copy_of_a_changed_or_absent_source_fails_alone(node, source):
    lost, (good, tensors), client = node.prepare(source), node.add(1), node.client()
    DAMAGE["flipped"](node.path(lost))
    save_model(Path(source), random_tensors(2))
    with pytest.raises(SourceChanged, match=f"Cannot load {source}: it has changed"):
        stream(client, lost)
    shutil.rmtree(source)
    with pytest.raises(SourceUnavailable, match="no such folder"):
        stream(client, lost)
    assert_serves(client, good, tensors)


def test_a_full_disk_gives_a_clear_error_and_no_leftovers_and_a_retry_works(new_node, mount, source, tensors):
    disk = mount("tmpfs", "size=2m")
    node = new_node(disk / "cache", packed_dram=True).start()
    failures = 0
    for free in (0, 300 << 10, *range(540 << 10, 600 << 10, 4096)):  # also runs out between the data and the index
        (disk / "ballast").write_bytes(bytes((2 << 20) - free))
        try:
            node.loader.forget(node.prepare(source).id)
        except LoaderError as error:
            assert "the disk is full" in str(error)
            failures += 1
        assert not node.leftovers() and node.loader.status()["tiers"]["ssd"]["used_bytes"] == 0
    assert 2 < failures < 17
    (disk / "ballast").unlink()
    assert_serves(node.client(), node.prepare(source), tensors)


def test_a_disk_with_room_for_only_the_model_is_enough(new_node, mount, source, tensors):
    node = new_node(mount("tmpfs", "size=1m")).start()
    assert_serves(node.client(), node.prepare(source), tensors)


def test_a_file_system_without_direct_reads_loads(new_node, mount, source, tensors):
    node = new_node(mount("ramfs")).start()
    checkpoint = node.prepare(source)
    with pytest.raises(OSError, match="Invalid argument"):
        os.open(node.path(checkpoint), os.O_DIRECT)
    assert_serves(node.client(), checkpoint, tensors)


def test_two_loaders_cannot_share_a_folder_or_an_address(new_node, node, monkeypatch):
    monkeypatch.setattr(ssd, "_LOCK_WAIT_S", 0.05)
    with pytest.raises(LoaderError, match="Another loader is using"):
        new_node(node.root).start()
    rival = new_node()
    rival.address = node.address
    with pytest.raises(LoaderError, match="cannot listen"):
        rival.start()


def test_a_peers_copy_comes_before_the_source(new_node, packed_dram, web, source, tensors):
    empty, peer = (new_node(packed_dram=True, listen_host="127.0.0.1").start() for _ in range(2))
    node, url = new_node(packed_dram=packed_dram).start(), f"{web.url}/source"
    checkpoint, downloaded = peer.prepare(url), web.weight_bytes_sent
    node.loader.peers = [empty.loader.peer_address, peer.loader.peer_address]
    assert node.prepare(url, no_planner) == checkpoint
    node.loader.evict(checkpoint.id, "remote")
    assert_serves(node.client(), checkpoint, tensors)
    assert node.loader.files(checkpoint.id) == {"config.json": CONFIG}
    assert web.weight_bytes_sent == downloaded
    web.close()
    late = new_node().start()
    late.loader.peers = [peer.loader.peer_address]
    assert late.prepare(url, known=checkpoint.id) == checkpoint


def test_a_node_learns_of_a_peers_checkpoint_and_copies_it_when_it_is_loaded(new_node, node, source, tensors):
    peer = new_node(listen_host="127.0.0.1").start()
    checkpoint, node.loader.peers = peer.prepare(source), [peer.loader.peer_address]
    shutil.rmtree(source)
    assert node.loader.introduce(checkpoint.id) == checkpoint
    assert node.loader.status()["checkpoints"][checkpoint.id]["tier"] == "remote"
    assert_serves(node.client(), checkpoint, tensors)


@pytest.mark.parametrize("fault", ["flipped", "truncated", "stopped", "another secret"])
def test_a_faulty_peer_is_passed_over(new_node, node, source, tensors, fault):
    peer = new_node(listen_host="127.0.0.1", **{"secret": b"other"} if fault == "another secret" else {}).start()
    checkpoint = peer.prepare(source)
    if fault in DAMAGE:
        DAMAGE[fault](peer.path(checkpoint))
    if fault == "stopped":
        peer.loader.close()
    stages = set()
    node.loader.peers = [peer.loader.peer_address]
    node.prepare(source, progress=lambda stage, *_: stages.add(stage))
    assert "convert" in stages
    assert_serves(node.client(), checkpoint, tensors)
