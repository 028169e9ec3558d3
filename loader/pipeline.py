"""The queue between two stages of a conversion or a copy."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T], depth: int) -> Generator[R, None, None]:
    """`map` on threads, in order, at most `depth` results ahead of the consumer. Closing it waits for the threads."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(depth, "loader-fetch") as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) >= depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
