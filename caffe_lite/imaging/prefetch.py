"""Loading of images and other items on worker threads, ahead of their use."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from caffe_lite.imaging.codecs import read_image

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

PREFETCH_DEPTH = 6
"""The number of items in flight. A GPU processes an image faster than one core decodes it."""
_MAX_CHUNK_SIZE = 64


def prefetch(
    items: Iterable[Any], load: Callable[[Any], Any] = read_image
) -> Iterator[Future[Any]]:
    """Yield a future of `load(item)` for each item in order, while the next few are loading."""
    with _create_thread_pool() as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) == PREFETCH_DEPTH:
                yield pending.popleft()
        while pending:
            yield pending.popleft()


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item in order. The results should be small.

    The threads take the items in chunks, since a future per item costs more than a short call.
    """
    chunk_size = min(len(items) // (4 * PREFETCH_DEPTH) + 1, _MAX_CHUNK_SIZE)
    chunks = (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))
    for future in prefetch(chunks, lambda chunk: list(map(function, chunk))):
        yield from future.result()


class KeyedPrefetcher(Generic[Key, Result]):
    """A prefetcher for a consumer that requests items by key, and predicts its next keys.

    Args:
        make_task: Returns the function that loads the item with a given key. `make_task` runs on
            the consumer's thread, and the function that it returns on a worker thread.
    """

    def __init__(self, make_task: Callable[[Key], Callable[[], Result]]) -> None:
        self._make_task = make_task
        self._pool = _create_thread_pool()
        self._pending: dict[Key, Future[Result]] = {}

    def fetch(self, key: Key, upcoming: Iterable[Key]) -> Result:
        """Return the item for `key`, start loading the `upcoming` items, and discard all others."""
        self._pending = {
            next_key: self._pending.get(next_key) or self._pool.submit(self._make_task(next_key))
            for next_key in (key, *upcoming)
        }
        return self._pending.pop(key).result()


def _create_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, PREFETCH_DEPTH), "caffe_lite_decode")
