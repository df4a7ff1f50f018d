"""The Adafactor, AdamW and LAMB steps, over a table of jobs that batch.pyx has filled."""

from cython.parallel cimport parallel, prange, threadid
from dtype cimport BF16, F16, F32, F64, item_size
from formulas cimport moving_average
from job cimport (
    ADAFACTOR, APPLY, BAD_GRADIENT, BAD_UPDATE, BAD_WEIGHTS, COMBINE, CORRECT, EXP_AVG, EXP_AVG_SQ, EXP_AVG_SQ_COL,
    EXP_AVG_SQ_ROW, GATHER, GRAD, LAMB, MAX_EXP_AVG_SQ, NORM, OPERANDS, PARAM, RMS, STEPPED, Job, Memo, Operand,
    Settings, Totals, step_size,
)
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport fabs, pow, sqrt, sqrtf
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset
from rounding cimport next_counter, noise_counter, store_stochastic, uvec
from strided cimport copy_strided
from tasks cimport Range, ceil_div, member_starts, nth_range, run_tasks, team_starts, threads_worth_using
from transpose cimport sum_each, transpose
from vec cimport (
    LANES, element, first_lanes, largest_finite, less, load, madd, max_lanes, prefetch_far, splat, store,
    sum_lanes, vec, vmax, vmin, vrsqrt, vsqrt, where,
)

from numpy import empty, float32

include "optimizers/blocks.pxi"
include "optimizers/squares.pxi"
include "optimizers/norm.pxi"
include "optimizers/lines.pxi"
include "optimizers/weights.pxi"
include "optimizers/adafactor_plan.pxi"
include "optimizers/adafactor_update.pxi"
include "optimizers/adafactor_matrix.pxi"
include "optimizers/adafactor_small.pxi"
include "optimizers/adafactor_memo.pxi"
include "optimizers/adafactor.pxi"
include "optimizers/adam.pxi"
include "optimizers/schedule.pxi"


def run(double[:, ::1] table, int phases, int threads):
    """Takes every job through the given phases."""
    cdef Job* jobs = <Job*>&table[0, 0]
    cdef Py_ssize_t count = table.shape[0], per_thread = 0, for_split = 0, index
    threads = share_out(jobs, count, threads)
    for index in range(count):
        if jobs[index].split:
            for_split = max(for_split, job_scratch(&jobs[index], phases))
        else:
            per_thread = max(per_thread, job_scratch(&jobs[index], phases))
    cdef float[::1] scratch = empty(max(for_split, per_thread * threads) + CACHE_LINE, float32)
    with nogil:
        run_jobs(jobs, count, phases, aligned(&scratch[0]), per_thread, threads)


def keep_scratch(double[:, ::1] table):
    """Gives each job scratch that lasts between calls of `run`, for as long as the caller holds the result."""
    cdef Job* jobs = <Job*>&table[0, 0]
    cdef Py_ssize_t total = 0, index
    for index in range(table.shape[0]):
        total += algorithm_scratch(&jobs[index])
    cdef float[::1] scratch = empty(total + CACHE_LINE, float32)
    cdef float* free = aligned(&scratch[0])
    for index in range(table.shape[0]):
        jobs[index].kept = free
        free += algorithm_scratch(&jobs[index])
    return scratch
