"""What the suites share: timing, peak memory, capped child processes and tables. Memory needs Linux."""

import ctypes
import math
import multiprocessing
import re
import signal
import time
from pathlib import Path

MB = 1e6


def best_time(call, fresh=None, *, cap=0.5, most=50):
    """The least seconds that `call` takes, in as many runs as start within `cap` seconds, and its last result.

    `fresh()` makes an argument for each run, outside the timing.
    """
    best, deadline, result = math.inf, time.perf_counter() + cap, None
    for _ in range(most):
        arguments, result = [fresh()] if fresh else [], None
        began = time.perf_counter()
        result = call(*arguments)
        ended = time.perf_counter()
        best = min(best, ended - began)
        del arguments
        if ended > deadline:
            break
    return best, result


def resident(field="VmRSS", process="self"):
    """A process's bytes in memory now, or at their peak with "VmHWM"."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def reset_peak():
    """Start a new peak, and return the bytes in memory."""
    ctypes.CDLL(None).malloc_trim(0)  # or reused free pages would not count
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def peak_memory(call):
    """The most bytes that `call` adds to this process, its result included."""
    before = reset_peak()
    call()
    return max(resident("VmHWM") - before, 0)


class OverCapError(Exception):
    """A child was stopped for its time or its memory."""


class OverMemoryError(OverCapError):
    pass


def in_child(call, *, seconds, memory):
    """The result of `call` in a forked child, which is stopped past `seconds` or `memory` more bytes."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        try:
            sender.send(call())
        except MemoryError:
            sender.send(MemoryError)

    child = context.Process(target=work)
    most, deadline = resident() + memory, time.perf_counter() + seconds
    child.start()
    sender.close()
    try:
        while not receiver.poll(0.05) and resident(process=child.pid) <= most:
            if time.perf_counter() > deadline:
                raise OverCapError(f"over {seconds:.2g} s")
        if not receiver.poll() or (result := receiver.recv()) is MemoryError:
            raise OverMemoryError(f"over {memory / 1e9:.2g} GB")
        return result
    except EOFError:
        child.join()
        if child.exitcode == -signal.SIGALRM:
            raise OverCapError("over its time") from None
        raise
    finally:
        child.kill()
        child.join()


def stopped_after(seconds, call, *arguments):
    """Within `in_child`, a cap on one call that leaves out the time to set it up."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    result = call(*arguments)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return result


def duration(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def megabytes(size):
    return f"{size / MB:,.0f} MB"


class Table:
    """A Markdown table, printed a row at a time. Each row ends with its target, and pass or MISS."""

    def __init__(self, title, *columns):
        print(f"\n### {title}\n")
        self._print(*columns, "target", "result")
        self._print(*["---"] * (len(columns) + 2))

    def row(self, *cells, target="", passed=None):
        self._print(*cells, target, "" if passed is None else "pass" if passed else "MISS")

    @staticmethod
    def _print(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
