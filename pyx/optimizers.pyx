"""The steps of the optimizer classes, over a table of jobs that batch.pyx has filled."""
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.pycapsule cimport PyCapsule_New
from steps.blocks cimport CACHE_LINE, aligned
from steps.board cimport Event, Log
from steps.course cimport algorithm_scratch
from steps.job cimport GATHER, Job, Kernel
from steps.schedule cimport Schedule, set_desks, share_out, work
from tasks cimport start_workers

cnp.import_array()

cdef enum:
    MOST_EVENTS = 1 << 20

cdef cnp.ndarray events = None


cdef cnp.ndarray new_scratch(cnp.npy_intp floats):
    floats += CACHE_LINE
    return cnp.PyArray_EMPTY(1, &floats, cnp.NPY_FLOAT32, False)


cdef cnp.ndarray keep_scratch(Job* jobs, Py_ssize_t count):
    cdef Py_ssize_t total = 0, index
    for index in range(count):
        total += algorithm_scratch(&jobs[index])
    cdef cnp.ndarray scratch = new_scratch(total)
    cdef float* free = aligned(<float*>cnp.PyArray_DATA(scratch))
    for index in range(count):
        jobs[index].kept = free
        free += algorithm_scratch(&jobs[index])
    return scratch


cdef object carry_out(Schedule* schedule, Job* jobs, Py_ssize_t count, int phases, int threads, Log* log):
    kept = keep_scratch(jobs, count) if phases == GATHER else None
    cdef bytes lists = PyBytes_FromStringAndSize(NULL, (count + 1) * sizeof(Job*))
    share_out(schedule, jobs, count, <Job**><char*>lists, phases, threads)
    schedule.log = log
    cdef cnp.ndarray scratch = new_scratch(set_desks(schedule, NULL))
    set_desks(schedule, aligned(<float*>cnp.PyArray_DATA(scratch)))
    with nogil:
        # A moment whose gradient stays 0 would stick among the subnormals, where arithmetic is several times slower.
        start_workers(work, schedule, 1 if log else schedule.threads, flushes=True)
    return kept


cdef object run(Job* jobs, Py_ssize_t count, int phases, int threads):
    cdef Schedule schedule
    return carry_out(&schedule, jobs, count, phases, threads, NULL)


cdef object record(Job* jobs, Py_ssize_t count, int phases, int threads):
    """Cuts the work for `threads`, but does it all on this thread, and adds the time of each event to RECORDINGS."""
    cdef Schedule schedule
    global events
    cdef cnp.npy_intp[2] shape = [MOST_EVENTS, 2]
    if events is None:  # kept, or its page faults would count as work
        events = cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT64, False)
    cdef Log log = Log(<Event*>cnp.PyArray_DATA(events), 0, MOST_EVENTS)
    kept = carry_out(&schedule, jobs, count, phases, threads, &log)
    RECORDINGS.append((schedule.threads, schedule.large_desks, events[:log.count].copy()))
    return kept


cdef Kernel kernel = run, recording_kernel = record
KERNEL = PyCapsule_New(<void*>kernel, "kernel", NULL)
RECORDING_KERNEL = PyCapsule_New(<void*>recording_kernel, "kernel", NULL)
RECORDINGS = []
