"""The steps of the optimizer classes, over a table of jobs that batch.pyx has filled."""
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from steps.blocks cimport CACHE_LINE, aligned
from steps.job cimport GATHER, Job, Kernel
from steps.schedule cimport Schedule, algorithm_scratch, job_scratch, run_jobs, share_out

cnp.import_array()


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


cdef object run(Job* jobs, Py_ssize_t count, int phases, int threads):
    kept = keep_scratch(jobs, count) if phases == GATHER else None
    cdef bytearray runs = bytearray(count * sizeof(Job*))
    cdef Schedule schedule = share_out(jobs, count, <Job**><char*>runs, phases, threads)
    cdef Py_ssize_t for_split = 0, index
    for index in range(count):
        if jobs[index].split:
            for_split = max(for_split, job_scratch(&jobs[index], phases))
        else:
            schedule.scratch_each = max(schedule.scratch_each, job_scratch(&jobs[index], phases))
    cdef cnp.ndarray scratch = new_scratch(max(for_split, schedule.scratch_each * schedule.threads))
    schedule.scratch = aligned(<float*>cnp.PyArray_DATA(scratch))
    with nogil:
        run_jobs(jobs, count, &schedule)
    return kept


cdef Kernel kernel = run
KERNEL = PyCapsule_New(<void*>kernel, "kernel", NULL)
