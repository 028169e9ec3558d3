"""The order of copies, releases and reports in a load. None of it needs a GPU."""

import threading

import pytest

from embermesh.engine.devices.cuda_link import COPIES_IN_FLIGHT, deliver
from embermesh.loader.client import Lease


class Load:
    """Chunks from index 2 on, through a pool with room for `room`. `fault` is the (step, index) that raises."""

    def __init__(self, chunks, room, fault=None):
        self.chunks, self.room, self.fault = chunks, threading.Semaphore(room), fault
        self.held, self.flying, self.reports = set(), set(), []
        self.link_runs = threading.Event()
        self.most_flying = 0

    def run(self, stalled_until=1):
        self.stalled_until = stalled_until
        deliver(self.leases(), self.send, self.release, self.arrived)

    def leases(self):
        for index in range(2, 2 + self.chunks):
            assert self.room.acquire(timeout=30), "a finished lease was kept"
            self.reach("lease", index)
            self.held.add(index)
            yield Lease(index, 0, 0, False)

    def send(self, lease):
        self.reach("send", lease.index)
        self.flying.add(lease.index)
        self.most_flying = max(self.most_flying, len(self.flying))
        if len(self.flying) >= self.stalled_until:
            self.link_runs.set()

        def wait():
            assert self.link_runs.wait(30), "too few copies were queued"
            self.flying.remove(lease.index)
            self.reach("wait", lease.index)

        return wait

    def release(self, lease):
        assert lease.index not in self.flying
        self.held.remove(lease.index)
        self.room.release()

    def arrived(self, pages):
        self.reach("arrived", pages - 1)
        assert pages - 1 not in self.flying
        self.reports.append(pages)

    def reach(self, *step):
        if step == self.fault:
            raise OSError("broken")


@pytest.mark.parametrize("room", [1, 3, 100])
def test_a_model_streams_through_a_pool_of_any_size(room):
    load = Load(40, room)
    load.run()
    assert load.reports == list(range(3, 43))
    assert not load.held


def test_a_bounded_number_of_copies_is_queued_ahead():
    load = Load(40, 100)
    load.run(stalled_until=COPIES_IN_FLIGHT)
    assert load.most_flying == COPIES_IN_FLIGHT


@pytest.mark.parametrize("step", ["lease", "send", "wait", "arrived"])
def test_a_failed_load_reports_only_whole_pages_and_leaves_nothing_behind(step):
    load = Load(40, 100, fault=(step, 9))
    with pytest.raises(OSError, match="broken"):
        load.run(stalled_until=5)
    assert load.reports == list(range(3, 10))
    assert not load.held
    assert not load.flying
