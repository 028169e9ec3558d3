"""Runs programs in order on a team of threads."""

import threading
from collections import deque
from queue import SimpleQueue
from typing import Any, NamedTuple

import numba
import numpy as np

from .native import acquire, cached, call, fetch_add, yield_core
from .tape import Program

THREAD_SCRATCH_BYTES = 4 << 20
_SPINS_BEFORE_YIELD = 4096


@cached(numba.njit, "void(int64[:, ::1], int64[:, ::1], int64, uint8[::1])", nogil=True)
def _work(records: Any, counters: Any, thread: int, scratch: Any) -> None:
    """Take part in a program until it has finished.

    Each thread starts on its own run of an operation's tasks, which keeps its reads sequential, and then takes what
    is left of the others'. So nobody waits for a thread that is late, or busy elsewhere.
    """
    threads = len(counters) - 1
    own_scratch = (np.int64(scratch.ctypes.data) + 63) & -64
    for index in range(len(records)):
        record = np.int64(records.ctypes.data) + index * records.strides[0]
        operation, tasks = records[index, 0], records[index, 1]
        column = np.int64(counters.ctypes.data) + 8 * index
        finished = column + threads * counters.strides[0]
        done = 0
        for turn in range(threads):
            if acquire(finished) + done == tasks:
                break
            owner = np.int64((thread + turn) % threads)
            first, end = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            taken = column + owner * counters.strides[0]
            while first + acquire(taken) < end:
                task = first + fetch_add(taken, 1)
                if task < end:
                    call(operation, (record + 16, task, own_scratch))
                    done += 1
        if done:
            fetch_add(finished, done)
        spins = 0
        while acquire(finished) < tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                yield_core()


class Run(NamedTuple):
    """One queued run of a program."""

    executor: "Executor"
    program: Program
    counters: np.ndarray  # per operation: how many tasks were taken from each thread's share, and how many are done

    def wait(self) -> None:
        """Work on this run, and on those before it, until it has finished."""
        self.executor.finish(self)


class Executor:
    """`threads` counts the caller, who joins in whenever it waits. The others sleep while nothing is queued."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._unfinished: deque[Run] = deque()
        self._scratch = np.empty((threads, THREAD_SCRATCH_BYTES + 64), np.uint8)
        self._queues: list[SimpleQueue[Run]] = [SimpleQueue() for _ in range(1, threads)]
        for thread, queue in enumerate(self._queues, 1):
            threading.Thread(target=_help, args=(queue, thread, self._scratch[thread]), daemon=True).start()

    def submit(self, program: Program) -> Run:
        """Queue a program behind the earlier ones."""
        run = Run(self, program, np.zeros((self.threads + 1, len(program.records) + 8), np.int64))
        self._unfinished.append(run)
        for queue in self._queues:
            queue.put(run)
        return run

    def finish(self, last: Run | None = None) -> None:
        """Work until `last`, or else everything, has finished."""
        while any(run is last or last is None for run in self._unfinished):
            run = self._unfinished.popleft()
            _work(run.program.records, run.counters, 0, self._scratch[0])


def _help(queue: SimpleQueue[Run], thread: int, scratch: np.ndarray) -> None:
    while True:
        run = queue.get()
        _work(run.program.records, run.counters, thread, scratch)
