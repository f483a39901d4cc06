"""Works on many captures at once in forked processes, and gives the results in the order of a serial run.

Work and items may be anything, closures included; results and errors must pickle. With one job or one item, the work
is done in this process. Results that come before their turn wait here up to HELD_BYTES, and then their workers wait.

The standard pools do not fit: there, one worker's death fails or hangs all items, and no result can come in parts.
"""

import ctypes
import mmap
import os
import pickle
import signal
import sys
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from .cores import spare_cores

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

T = TypeVar("T")
R = TypeVar("R")

HELD_BYTES = 32 << 20
STOP_SECONDS = 5  # for a worker to remove its half-written files
RIVAL_SECONDS = 0.002
_PART, _END = b"p", b"e"  # a message's first byte. An end holds the error, or None
_IS_DONE, _IS_AWAITED = 1, 2
_PR_SET_PDEATHSIG = 1

# In a worker: every item's flags, the place of the item at hand, and those of its rivals.
_at_hand: tuple[mmap.mmap, int, Iterable[int]] | None = None


class WorkerDied(OSError):
    pass


@contextmanager
def map_in_order(
    work: Callable[[T], R], items: Sequence[T], jobs: int | None = None
) -> Iterator[Iterator[R | OSError]]:
    """Each item's result, or the OSError that ended its work. Leaving the block ends the workers."""

    def outcome(parts: Iterator[R]) -> R | OSError:
        try:
            (result,) = parts
        except OSError as error:
            return error
        return result

    with stream_in_order(lambda item: map(work, [item]), items, jobs) as streams:
        yield map(outcome, streams)


@contextmanager
def stream_in_order(
    work: Callable[[T], Iterable[R]],
    items: Sequence[T],
    jobs: int | None = None,
    rivalry: Callable[[T], Hashable] = lambda _: None,
) -> Iterator[Iterator[Iterator[R]]]:
    """For each item, what its work yields and then raises. Take each to its end before the next.

    Items with the same `rivalry` are rivals: see `wait_for_rivals`.
    """
    jobs = 1 if len(items) < 2 else jobs or spare_cores()
    if jobs == 1:
        yield (iter(work(item)) for item in items)
        return
    with closing(_Pool(work, items, jobs, rivalry)) as pool:
        yield map(pool.parts_of, range(len(items)))


def wait_for_rivals() -> None:
    """Waits until the earlier rivals of the item at hand are done, so that what follows goes as in a serial run."""
    if _at_hand:
        flags, _, rivals = _at_hand
        for place in rivals:
            while not flags[place] & _IS_DONE:
                time.sleep(RIVAL_SECONDS)


def is_awaited() -> bool:
    """Whether all earlier items' results have been taken, so that the work may draw on the terminal."""
    return not _at_hand or bool(_at_hand[0][_at_hand[1]] & _IS_AWAITED)


class _Pool(Generic[T, R]):
    def __init__(
        self, work: Callable[[T], Iterable[R]], items: Sequence[T], jobs: int, rivalry: Callable[[T], Hashable]
    ) -> None:
        self._work, self._items, self._jobs = work, items, jobs
        self._rivalries = list(map(rivalry, items))
        self._flags = mmap.mmap(-1, len(items))  # shared with the workers, which only read it
        self._unbegun = deque(range(len(items)))
        self._workers: dict[Connection, BaseProcess] = {}
        self._busy: dict[Connection, int] = {}
        self._held: defaultdict[int, deque[bytes]] = defaultdict(deque)
        self._held_bytes = 0

    def close(self) -> None:
        for worker in self._workers.values():
            worker.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        for pipe, worker in self._workers.items():
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
            pipe.close()

    def parts_of(self, place: int) -> Iterator[R]:
        self._flags[place] |= _IS_AWAITED
        while True:
            while not self._held[place]:
                self._receive(place)
            message = self._held[place].popleft()
            self._held_bytes -= len(message)
            content = pickle.loads(memoryview(message)[1:])
            if message.startswith(_END):
                del self._held[place]
                if content:
                    raise content
                return
            yield content

    def _receive(self, awaited: int) -> None:
        from multiprocessing.connection import wait

        self._hand_out(awaited)
        pipes = [pipe for pipe, place in self._busy.items() if place == awaited or self._held_bytes < HELD_BYTES]
        for pipe in filter(set(wait(pipes)).__contains__, pipes):
            if (place := self._busy[pipe]) != awaited and self._held_bytes >= HELD_BYTES:
                continue
            try:
                message = pipe.recv_bytes()
            except (EOFError, OSError):
                message = _END + pickle.dumps(self._bury(pipe))
            self._held[place].append(message)
            self._held_bytes += len(message)
            if message.startswith(_END):
                self._flags[place] |= _IS_DONE
                del self._busy[pipe]
        self._hand_out(awaited)

    def _hand_out(self, awaited: int) -> None:
        while self._unbegun and len(self._busy) < self._jobs:
            if self._held_bytes >= HELD_BYTES and self._unbegun[0] > awaited:
                return
            try:
                pipe = next((each for each in self._workers if each not in self._busy), None) or self._start()
            except OSError:
                if not self._busy:
                    raise
                self._jobs = len(self._busy)  # the system allows no more processes or files
                return
            place = self._busy[pipe] = self._unbegun.popleft()
            rivals = [each for each in self._busy.values() if each < place]
            with suppress(OSError):  # its death shows when it is listened to
                pipe.send((place, [each for each in rivals if self._rivalries[each] == self._rivalries[place]]))

    def _start(self) -> "Connection":
        from multiprocessing import get_context

        context = get_context("fork")
        ours, theirs = context.Pipe()
        worker = context.Process(target=self._serve, args=(theirs, os.getpid()), daemon=True)
        # Ctrl-C reaches the whole process group. The worker stays deaf to it, and is ended by us.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with theirs:
                worker.start()
            self._workers[ours] = worker
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return ours

    def _bury(self, pipe: "Connection") -> WorkerDied:
        pipe.close()
        (worker := self._workers.pop(pipe)).join()
        code = worker.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        hint = "; if memory ran out, try fewer --jobs" * (code == -signal.SIGKILL)
        return WorkerDied(0, f"the process that read it died ({cause}){hint}")

    def _serve(self, pipe: "Connection", parent: int) -> None:
        global _at_hand
        _become_worker(parent)
        while True:
            place, rivals = pipe.recv()
            _at_hand, failure = (self._flags, place, rivals), None
            try:
                for part in self._work(self._items[place]):
                    pipe.send_bytes(_PART + pickle.dumps(part))
            except Exception as error:
                error.add_note(f"In the worker process:\n{traceback.format_exc()}")
                failure = error
            pipe.send_bytes(_END + pickle.dumps(failure))


def _become_worker(parent: int) -> None:
    """It ends with its parent, and makes way for a training job when cores or memory run short."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    if os.getppid() != parent:
        sys.exit()
    with suppress(OSError):
        os.nice(19)
        Path("/proc/self/oom_score_adj").write_text("1000")
