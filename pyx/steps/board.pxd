# How one job uses several threads. The thread that owns the job posts each pass's tasks on a board, in bites, and works
# through them. Any free thread takes bites too. Until the last of them ends, the owner helps others.
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from apart cimport apart
from atomics cimport atomic_add, atomic_read, atomic_write, take_one, wait_a_turn
from tasks cimport Task, ceil_div

cdef enum:
    MAX_BITES = 512
    BITE = 65536  # elements, unless some threads would then get none
    LEAST_BITE = 16384  # less does not repay moving the work to another core

# What a log records, for tools/bench_scaling.py.
cdef enum:
    LARGE_JOB_STARTS, RUN_STARTS, JOB_STARTS, PASS_STARTS, BITE_ENDS, JOB_ENDS


cdef struct Event:
    double kind, seconds


cdef struct Log:
    Event* events
    Py_ssize_t count, capacity


cdef struct Board:
    int offered, unfinished  # bites
    int bites, threads, owner
    bint backwards
    Task task
    const void* context
    Py_ssize_t count
    Board** urgent  # the boards of the large jobs
    int urgent_count
    Log* log  # NULL unless one thread is timing the tasks
    int untaken[MAX_BITES]


cdef inline void note(Log* log, int kind) noexcept nogil:
    cdef timespec now
    if log and log.count < log.capacity:
        clock_gettime(CLOCK_MONOTONIC, &now)
        log.events[log.count] = Event(kind, now.tv_sec + now.tv_nsec * 1e-9)
        log.count += 1


cdef inline int claim_bite(Board* board, int worker) noexcept nogil:
    """A worker starts on the same share in every pass, which its cache may hold. Then it takes from others' ends."""
    cdef int share = board.threads - 1 - worker if board.backwards else worker, bites = board.bites, bite
    cdef int start = ceil_div(bites * share, board.threads)
    for bite in range(start, ceil_div(bites * (share + 1), board.threads)):
        if take_one(&board.untaken[bite]):
            return bite
    bite = start
    while True:
        bite = (bite or bites) - 1
        if take_one(&board.untaken[bite]):
            return bite


cdef inline bint take_bite(Board* board, int worker) noexcept nogil:
    """Returns whether there was one. The pass cannot end while a bite is owed, so the board then holds still."""
    if not take_one(&board.offered):
        return False
    cdef Py_ssize_t bite = claim_bite(board, worker), index
    if board.backwards:
        bite = board.bites - 1 - bite
    for index in range(board.count * bite // board.bites, board.count * (bite + 1) // board.bites):
        board.task(board.context, index)
    note(board.log, BITE_ENDS)
    atomic_add(&board.unfinished, -1)
    return True


cdef inline bint help_at(Board** boards, int count, int worker) noexcept nogil:
    cdef Board* board
    for board in boards[:count]:
        if take_bite(board, worker):
            return True
    return False


cdef inline void post(
    Board* board, Task task, const void* context, Py_ssize_t count, Py_ssize_t elements, bint backwards
) noexcept nogil:
    cdef Py_ssize_t threads = board.threads
    cdef int bites = min(ceil_div(elements, BITE * threads) * threads, elements // LEAST_BITE, count, MAX_BITES)
    cdef int bite, turns = 0
    board.task, board.context, board.count, board.backwards = task, context, count, backwards
    board.bites = board.unfinished = bites
    for bite in range(bites):
        board.untaken[bite] = 1
    note(board.log, PASS_STARTS)
    atomic_write(&board.offered, bites)
    while take_bite(board, board.owner):
        pass
    while atomic_read(&board.unfinished):
        if not help_at(board.urgent, board.urgent_count, board.owner):
            wait_a_turn(&turns)


cdef inline void share_tasks(
    Board* board, Task task, const void* context, Py_ssize_t count, Py_ssize_t elements, bint backwards=False
) noexcept nogil:
    """Runs a pass over about so many `elements`. Without a board, the caller runs all of it."""
    cdef Py_ssize_t index
    if board and count > 1 and elements >= 2 * LEAST_BITE:
        apart(post, board, task, context, count, elements, backwards)
    else:
        for index in range(count):
            apart(task, context, count - 1 - index if backwards else index)
