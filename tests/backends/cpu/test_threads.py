"""The CPU's thread pool: its size, and its behavior on Ctrl-C."""

import itertools
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest
import threadpoolctl

from caffe_lite.backends.cpu.threads import ThreadPool, choose_thread_count

NUMPY_BLAS = "/site-packages/numpy.libs/libscipy_openblas64_.so"
OPENCV_BLAS = "/site-packages/opencv_python_headless.libs/libopenblas.so"
SYSTEM_BLAS = "/usr/lib/libopenblas.so"


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def pool():
    pool = ThreadPool()
    pool.thread_count = 2
    return pool


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({OPENCV_BLAS: 1, NUMPY_BLAS: 8}, 8),
        ({OPENCV_BLAS: 8, NUMPY_BLAS: 2}, 2),
        ({SYSTEM_BLAS: 1, NUMPY_BLAS: 6}, 6),
        ({OPENCV_BLAS: 1, SYSTEM_BLAS: 6}, 6),
        ({"/cv2/.dylibs/libopenblas.dylib": 1, "/numpy/.dylibs/libopenblas.dylib": 4}, 4),
        ({OPENCV_BLAS: 1}, 8),
        ({NUMPY_BLAS: 64}, 8),
    ],
)
def test_choose_thread_count_follows_numpy_blas_and_affinity(eight_cores, limits, expected):
    libraries = [{"filepath": path, "num_threads": count} for path, count in limits.items()]
    assert choose_thread_count(libraries) == expected


def test_choose_thread_count_reads_environment_without_numpy_blas(eight_cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert choose_thread_count([{"filepath": OPENCV_BLAS, "num_threads": 1}]) == 3


def test_thread_pool_obeys_threadpoolctl_limit(eight_cores):
    with threadpoolctl.threadpool_limits(1, "blas"):
        assert ThreadPool().thread_count == 1


@pytest.mark.parametrize("delay", [0, 0.05], ids=["immediately", "while the caller waits"])
def test_run_in_blocks_waits_for_worker_after_interrupt(pool, delay):
    caller = threading.get_ident()
    worker_started = threading.Event()
    worker_finished = threading.Event()

    def process_block(start, stop):
        if threading.get_ident() == caller:
            worker_started.wait()
        elif not worker_started.is_set():
            worker_started.set()
            time.sleep(delay)
            signal.pthread_kill(caller, signal.SIGUSR1)
            time.sleep(0.1)
            worker_finished.set()

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pool.run_in_blocks(2, 1, process_block)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert worker_finished.is_set()
    assert pool.available_thread_count == 2


def test_reserve_cores_releases_lock_when_interrupted_on_entry(pool):
    def raise_interrupt(frame, event, argument):
        """Raise after one C call, which is where Python checks for signals."""
        if event == "c_return" and not next(countdown):
            raise KeyboardInterrupt

    for call_count in itertools.count():
        countdown = itertools.count(call_count, -1)
        with suppress(KeyboardInterrupt):
            sys.setprofile(raise_interrupt)
            with pool.reserve_cores():
                sys.setprofile(None)
            break
        assert not pool._reservation_lock.locked()
    assert call_count > 0
