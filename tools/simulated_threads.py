"""Replays the task times that one thread recorded on any number of simulated ones, by pyx/steps/schedule.pxd's rules.

Threads never slow one another here: neither memory bandwidth nor caches are simulated.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

BARRIER = 2e-6  # seconds to start the threads, to end them, and to end a pass that was shared
CLAIM = 0.2e-6  # to take a bite
POLL = 1e-6  # between an idle thread's looks for work
PATIENCE = 40e-6  # for which it waits on the large jobs before it turns to others
LARGE_JOB_STARTS, RUN_STARTS, JOB_STARTS, PASS_STARTS, BITE_ENDS, JOB_ENDS = range(6)  # as in pyx/steps/board.pxd

Job = list[float | list[float]]  # the owner's own stretches of work, and the bites of each pass
Work = Iterator[float]  # yields each time that a thread spends


def jobs_in(events: Any) -> tuple[list[Job], list[list[Job]]]:
    """The large jobs, and the runs of others."""
    large: list[Job] = []
    runs: list[list[Job]] = []
    job: list[Any] = []
    for (kind, start), (next_kind, end) in pairwise(events.tolist()):
        if kind == RUN_STARTS:
            runs.append([])
        elif kind in (LARGE_JOB_STARTS, JOB_STARTS):
            job = []
            (large if kind == LARGE_JOB_STARTS else runs[-1]).append(job)
        elif kind == PASS_STARTS:
            job.append([])
        if next_kind == BITE_ENDS:
            job[-1].append(end - start)
        else:
            job.append(end - start)
    return large, runs


@dataclass
class Board:
    offered: deque[float] = field(default_factory=deque)
    unfinished: int = 0

    def take_bite(self) -> Work:
        yield CLAIM + self.offered.popleft()
        self.unfinished -= 1

    def own(self, job: Job, urgent: list["Board"]) -> Work:
        for part in job:
            if isinstance(part, float):
                yield part
                continue
            self.offered, self.unfinished = deque(part), len(part)
            while self.offered:
                yield from self.take_bite()
            while self.unfinished:
                yield from board.take_bite() if (board := with_offers(urgent)) else [POLL]
            yield BARRIER


def with_offers(boards: list[Board]) -> Board | None:
    return next((board for board in boards if board.offered), None)


class Team:
    def __init__(self, threads: int, large_desks: int, events: Any) -> None:
        self.large, self.runs = map(deque, jobs_in(events))
        self.unfinished = len(self.large) + sum(map(len, self.runs))
        self.large_boards, self.run_boards = ([Board() for _ in range(count)] for count in (large_desks, threads))
        self.free = list(self.large_boards)

    def work(self, own: Board) -> Work:
        run: deque[Job] = deque()
        waited = 0.0
        while self.unfinished:
            if board := with_offers(self.large_boards):
                waited = 0
                yield from board.take_bite()
            elif self.large and self.free:
                board = self.free.pop()
                yield from board.own(self.large.popleft(), self.large_boards)
                self.free.append(board)
                self.unfinished -= 1
                waited = 0
            elif waited < PATIENCE and self.large_boards and not self.free:
                waited += POLL
                yield POLL
            elif run or self.runs:
                run = run or deque(self.runs.popleft())
                yield from own.own(run.popleft(), self.large_boards)
                self.unfinished -= 1
            elif board := with_offers(self.run_boards):
                yield from board.take_bite()
            else:
                yield POLL

    def seconds(self) -> float:
        waiting = [(0.0, number, self.work(board)) for number, board in enumerate(self.run_boards)]
        now = 0.0
        while waiting:
            now, number, work = heapq.heappop(waiting)
            if (spent := next(work, None)) is not None:
                heapq.heappush(waiting, (now + spent, number, work))
        return now + 2 * BARRIER * (len(self.run_boards) > 1)
