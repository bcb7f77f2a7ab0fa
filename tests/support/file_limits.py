"""Injection of write errors."""

from contextlib import contextmanager

import pytest


@contextmanager
def limit_file_size(byte_count):
    """Make a write past `byte_count` bytes of a file fail part way, as on a full disk."""
    resource = pytest.importorskip("resource")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
