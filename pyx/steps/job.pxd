# One parameter's share of an optimizer step: what batch.pyx describes and optimizers.pyx carries out.
from axes cimport Axes
from libc.stdint cimport uint32_t, uint64_t
from steps.names cimport OPERANDS

# Phases, as bits. A parameter held by one process takes the last three at once; shards exchange sums between them.
cdef enum:
    NORM = 1
    GATHER = 2
    COMBINE = 4
    APPLY = 8

cdef enum:
    MAX_LINE = 256  # elements of a slice that takes one lane


cdef struct Settings:
    int rule
    bint elementwise  # no norm of the whole parameter enters its update
    bint needs_weight_norm
    bint stochastic, stochastic_state
    double grad_scale, max_grad_norm  # the latter is 0 when off
    uint64_t seed


cdef struct Operand:
    char* data  # NULL when unused
    int dtype
    const Axes* axes  # NULL when C-contiguous
    Py_ssize_t size
    bint stochastic
    uint32_t noise_key


cdef struct Totals:
    double grad_squares, param_squares, update_squares


cdef struct Memo:
    # What Adafactor's last step left in the weights; see factored/memo.pxd.
    double squares, probe
    bint trusted


cdef struct Job:
    # Their axes may have been reordered: see steps/orders.pxd.
    Operand operands[<int>OPERANDS]
    Operand given_weights, given_gradient  # in the caller's order of axes
    const Axes* given_indices  # for a rule that goes by memory, each element's index in that order; else NULL
    const Settings* settings
    const double* k  # the step's coefficients, named in slots.pxd
    bint factored
    bint transposed  # `rows` counts the algorithm's columns, and `columns` its rows
    Py_ssize_t size, slices, rows, between, columns, inner  # the last five are the operands' shape
    Py_ssize_t abreast  # unless 0, small slices lie in groups of so many, with the slice as the innermost axis
    double step, grad_scale
    Totals totals
    int outcome
    Memo* memo  # NULL where nothing may be remembered

    uint64_t stream
    Py_ssize_t first_index  # of a piece, in its parameter
    Operand sample  # of a piece's whole parameter, as in sample.pxd; else unused

    # For a shard: the whole parameter's extent, and where to leave the sums that other shards add to (else NULL).
    bint sharded
    double whole_size, whole_rows, whole_columns
    float* row_sums
    float* column_sums
    float* slice_sums

    # Set by the scheduler.
    Py_ssize_t scratch_floats
    float* kept  # scratch that lasts from phase to phase
    Job* following  # in the same run


# Takes jobs through phases. After GATHER alone, the result holds scratch that the later phases need.
ctypedef object (*Kernel)(Job* jobs, Py_ssize_t count, int phases, int threads)
