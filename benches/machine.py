"""Describes the machine that a result was measured on."""

import os
import statistics
import tempfile
import time


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe() -> str:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return f"{cores()} cores, {memory / 2**30:.0f} GiB, fdatasync {sync_seconds() * 1000:.2f} ms"


def sync_seconds() -> float:
    """The median time to make one overwritten page durable, where the servers keep their data."""
    times = []
    with tempfile.TemporaryFile() as file:
        for _ in range(101):
            started = time.perf_counter()
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fdatasync(file.fileno())
            times.append(time.perf_counter() - started)
    return statistics.median(times)
