# One parameter's share of an optimizer step: what batch.pyx describes and optimizers.pyx carries out.
from axes cimport Axes
from libc.math cimport sqrt
from libc.stdint cimport uint32_t, uint64_t


cdef enum:
    ADAFACTOR, ADAMW, LAMB

# Phases, as bits. A parameter held by one process takes the last four at once; shards exchange sums between them.
cdef enum:
    NORM = 1
    GATHER = 2
    COMBINE = 4
    APPLY = 8
    CORRECT = 16

cdef enum:
    PARAM, GRAD, EXP_AVG, EXP_AVG_SQ, EXP_AVG_SQ_ROW, EXP_AVG_SQ_COL, MAX_EXP_AVG_SQ, RMS, OPERANDS

# Why a parameter was left alone.
cdef enum:
    STEPPED, BAD_GRADIENT, BAD_WEIGHTS, BAD_UPDATE


cdef struct Settings:
    int algorithm
    double lr, weight_decay, beta1, beta2, eps
    double grad_scale, max_grad_norm  # the latter is 0 when off
    bint stochastic
    uint64_t seed
    # Adafactor alone. With `scheduled_beta2`, beta2 is 1 - step ** decay_rate.
    double min_scale, clip_threshold, decay_rate
    bint scheduled_beta2, scale_parameter, relative_step, warmup_init


cdef struct Operand:
    char* data  # NULL when unused
    int dtype
    const Axes* axes  # NULL when C-contiguous
    Py_ssize_t size


cdef struct Totals:
    double grad_squares, param_squares, update_squares


cdef struct Memo:
    # What Adafactor's last step left in the weights; see optimizers/adafactor_memo.pxi.
    double squares, probe
    bint trusted


cdef struct Job:
    Totals totals  # first, so that Python can exchange them as columns of the table
    Operand operands[<int>OPERANDS]
    const Settings* settings
    bint factored
    Py_ssize_t size, slices, rows, columns
    double step, grad_scale
    uint32_t noise_key
    int outcome
    Memo* memo
    double assumed_squares  # the weights' sum of squares that the step was taken with

    # For a shard: the whole parameter's extent, and where to leave the sums that other shards add to (else NULL).
    double whole_size, whole_rows, whole_columns
    float* row_sums
    float* column_sums
    float* slice_sums

    # Set by the scheduler.
    bint split, starts_run
    float* kept  # scratch that lasts from phase to phase
    Job* following  # in the same run


cdef inline double step_size(const Settings* settings, double step, double rms) noexcept nogil:
    """Adafactor's learning rate (Shazeer and Stern 2018, section 8)."""
    cdef double rate = settings.lr
    if settings.relative_step:
        rate = min(1e-6 * step if settings.warmup_init else 1e-2, 1 / sqrt(step))
    return rate * max(settings.min_scale, rms) if settings.scale_parameter else rate
