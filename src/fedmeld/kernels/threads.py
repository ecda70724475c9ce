"""Running a pass on several threads, with a result that does not depend on how many."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

from fedmeld.errors import InvalidValueError

MOST_THREADS = 16

progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)
"""Called with the jobs done and the jobs in all as each pass advances."""


def thread_count() -> int:
    """`FEDMELD_THREADS`, or the processors that this process may use."""
    if setting := os.environ.get("FEDMELD_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise InvalidValueError(f"FEDMELD_THREADS must be a positive whole number, not {setting!r}.")
        return int(setting)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="fedmeld")


class _Pass[Job, Result]:
    def __init__(
        self, work: Callable[[Job], Result], jobs: Sequence[Job], collect: Callable[[Result], object] | None
    ) -> None:
        self.work, self.jobs, self.collect = work, jobs, collect
        self.unclaimed = iter(range(len(jobs)))
        self.waiting: dict[int, Result] = {}
        self.done = 0
        self.failed = False
        self.turn = threading.Condition()

    def drain(self, backlog: int) -> None:
        report = progress.get()
        try:
            while (index := self._claim(backlog)) is not None:
                self._finish(index, self.work(self.jobs[index]))
                if report:
                    report(self.done, len(self.jobs))
        except BaseException:
            with self.turn:
                self.failed = True
                self.turn.notify_all()
            raise

    def _claim(self, backlog: int) -> int | None:
        with self.turn:
            while self.collect and len(self.waiting) >= backlog and not self.failed:
                self.turn.wait()
            return None if self.failed else next(self.unclaimed, None)

    def _finish(self, index: int, result: Result) -> None:
        with self.turn:
            self.waiting[index] = result
            while self.done in self.waiting:
                ready = self.waiting.pop(self.done)
                if self.collect:
                    self.collect(ready)
                self.done += 1
            self.turn.notify_all()


def run[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], collect: Callable[[Result], object] | None = None
) -> None:
    """Do every job, and give `collect` the results one at a time in the order of the jobs."""
    if len(jobs) == 1:
        result = work(jobs[0])
        if collect:
            collect(result)
        return
    threads, shared = thread_count(), _Pass(work, jobs, collect)
    # The caller works too, so a pool that is busy with another caller's pass delays nothing.
    helpers = [
        _pool(threads - 1).submit(copy_context().run, shared.drain, threads) for _ in range(min(threads, len(jobs)) - 1)
    ]
    try:
        shared.drain(threads)
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
        del shared.work, shared.collect  # a cancelled helper waits in the queue, and must keep no model alive
    for helper in started:
        helper.result()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_blas_turn = threading.RLock()


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Keep BLAS from competing with our threads, and its bits from depending on its own.

    The limit is the whole process's, and only the thread that set it can lift it, so callers take
    turns. Each already uses every core.
    """
    with _blas_turn, _blas().limit(limits=1):
        yield


def _forget_threads() -> None:
    global _blas_turn
    _pool.cache_clear()
    _blas_turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
