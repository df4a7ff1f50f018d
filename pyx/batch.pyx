"""Describes a step's arrays and tensors to the kernels. It declines what is not fit, and Python then says why."""

cimport numpy as cnp
from arrays cimport dtype_tag
from axes cimport MAX_AXES, Axes, append_axis, clear_axes
from cpython.pycapsule cimport PyCapsule_GetPointer
from dtype cimport BF16, F16, F32, F64, UNSUPPORTED, item_size
from job cimport (
    APPLY, COMBINE, CORRECT, EXP_AVG, EXP_AVG_SQ_COL, EXP_AVG_SQ_ROW, GATHER, GRAD, NORM, OPERANDS, PARAM, RMS, STEPPED,
    Job, Memo, Operand, Settings, step_size,
)
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t
from libc.stdlib cimport llabs, qsort
from libc.string cimport memset

cnp.import_array()

# In the order of job.pxd.
ALGORITHMS = ("Adafactor", "AdamW", "Lamb")
OPERAND_NAMES = ("param", "grad", "exp_avg", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "max_exp_avg_sq", "RMS")
PHASE_NORM, PHASE_GATHER, PHASE_COMBINE, PHASE_APPLY, PHASE_CORRECT = NORM, GATHER, COMBINE, APPLY, CORRECT

cdef tuple operand_names = OPERAND_NAMES

include "batch/views.pxi"
include "batch/overlap.pxi"


cdef class Recipe:
    """An optimizer's settings, and the state that it needs for a vector and for a matrix."""

    cdef Settings settings
    cdef int used[2]
    cdef bint float32_state
    cdef tuple arguments

    def __init__(self, dict settings, vector_state, matrix_state, bint float32_state):
        self.settings = settings
        self.float32_state = float32_state
        for factored, keys in enumerate((vector_state, matrix_state)):
            for key in keys:
                self.used[factored] |= 1 << <int>operand_names.index(key)
        self.arguments = settings, vector_state, matrix_state, float32_state

    def __reduce__(self):
        return Recipe, self.arguments

    def step_size(self, double step, double rms):
        return step_size(&self.settings, step, rms)


cdef class Slot:
    """A parameter's name for messages, its stream of rounding noise, and what is remembered of its weights."""

    cdef readonly str name
    cdef readonly uint64_t stream
    cdef Memo memo
    cdef int64_t version

    def __init__(self, str name, uint64_t stream, double squares=0, double probe=0, bint trusted=False):
        self.name, self.stream = name, stream
        self.memo = Memo(squares, probe, trusted)

    def __reduce__(self):
        return Slot, (self.name, self.stream, *self.remembered)

    @property
    def remembered(self):
        return self.memo.squares, self.memo.probe, self.memo.trusted


cdef uint64_t scramble(uint64_t x) noexcept:
    """The output function of SplitMix64."""
    x += 0x9e3779b97f4a7c15ULL
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL
    return x ^ x >> 31


cdef Py_ssize_t expected_size(const Job* job, int operand) noexcept:
    if operand == EXP_AVG_SQ_ROW:
        return job.slices * job.rows
    if operand == EXP_AVG_SQ_COL:
        return job.slices * job.columns
    return 1 if operand == RMS else job.size


cdef void fit_shape(Job* job, const View* view) noexcept:
    cdef int axis
    job.factored = view.rank >= 2
    job.rows = view.shape[view.rank - 2] if job.factored else 1
    job.columns = view.shape[view.rank - 1] if job.factored else 1
    job.slices = 1
    for axis in range(view.rank - 2 if job.factored else view.rank):
        job.slices *= view.shape[axis]
    job.size = job.slices * job.rows * job.columns
    job.whole_size, job.whole_rows, job.whole_columns = job.size, job.rows, job.columns


cdef class Batch:
    """The jobs of one step. `export` turns a tensor into a DLPack capsule; without it, operands are NumPy arrays."""

    cdef cnp.ndarray storage
    cdef Job* jobs
    cdef Py_ssize_t count
    cdef object export
    cdef list owners, states
    cdef readonly list slots

    def __cinit__(self, Py_ssize_t capacity, export=None):
        cdef cnp.npy_intp[2] shape = [capacity, sizeof(Job) // 8]
        self.storage = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
        self.jobs = <Job*>cnp.PyArray_DATA(self.storage)
        self.export = export
        self.owners, self.states, self.slots = [], [], []

    def add(self, param, grad, dict state, Recipe recipe not None, Slot slot not None, version=None, shard=None):
        """Appends a job and returns True, or returns False.

        `version` counts the writes to a tensor, each step among them. `shard` is the whole parameter's size, rows and
        columns, then the addresses of its row, column and slice sums.
        """
        cdef View param_view, view
        cdef Job* job = &self.jobs[self.count]
        cdef size_t row_sums, column_sums, slice_sums
        cdef int operand
        if self.count == cnp.PyArray_DIM(self.storage, 0):
            raise IndexError("the batch is full")
        memset(job, 0, sizeof(Job))
        if not describe(&param_view, param, True, self.export, self.owners):
            return False
        if not describe(&view, grad, False, self.export, self.owners) or not same_shape(&view, &param_view):
            return False
        fit_shape(job, &param_view)
        if job.size == 0 and shard is None:
            return True
        bind(&job.operands[<int>PARAM], &param_view, self.owners)
        bind(&job.operands[<int>GRAD], &view, self.owners)
        for operand in range(EXP_AVG, OPERANDS):
            if recipe.used[job.factored] >> operand & 1:
                if not describe(&view, state.get(operand_names[operand]), True, self.export, self.owners):
                    return False
                bind(&job.operands[operand], &view, self.owners)
                if view.size != expected_size(job, operand) or (recipe.float32_state and view.dtype != F32):
                    return False
        steps = state.get("step")
        if type(steps) is not int or not 0 <= steps < 9007199254740992:
            return False
        if shard is not None:
            job.whole_size, job.whole_rows, job.whole_columns, row_sums, column_sums, slice_sums = shard
            job.row_sums, job.column_sums, job.slice_sums = <float*>row_sums, <float*>column_sums, <float*>slice_sums
        if version is not None:
            slot.memo.trusted &= slot.version == <int64_t>version
            slot.version = <int64_t>version + 1
        job.memo = &slot.memo if recipe.float32_state else NULL  # a correction needs the statistics unrounded
        job.settings = &recipe.settings
        job.step = steps + 1
        job.grad_scale = recipe.settings.grad_scale
        job.noise_key = scramble(scramble(scramble(recipe.settings.seed) + slot.stream) + <uint64_t>job.step) >> 32
        self.owners.append(recipe)
        self.states.append(state)
        self.slots.append(slot)
        self.count += 1
        return True

    @property
    def table(self):
        """A row for each job. The first three columns are its sums of squares: of gradient, weights and update."""
        return self.storage if self.count == cnp.PyArray_DIM(self.storage, 0) else self.storage[:self.count]

    def suspects(self):
        """Groups of operands whose address ranges meet, one or more of them written. See `Extent`."""
        return meeting_extents(self.jobs, self.count)

    def clip(self, double grad_squares):
        cdef Py_ssize_t index
        cdef double limit, norm = sqrt(grad_squares)
        for index in range(self.count):
            limit = self.jobs[index].settings.max_grad_norm
            if 0 < limit < norm:
                self.jobs[index].grad_scale *= limit / norm

    def finish(self, kernel, int phases, int threads):
        """Runs the last phases, counts the steps, and returns (name, outcome) for each job that was left alone.

        No bytecode runs between the kernel and the counting, so Ctrl-C cannot part a parameter from its state.
        """
        cdef Py_ssize_t index
        cdef list skipped = []
        kernel(self.table, phases, threads)
        for index in range(self.count):
            if self.jobs[index].outcome == STEPPED:
                self.states[index]["step"] = <int64_t>self.jobs[index].step
            else:
                skipped.append((self.slots[index].name, self.jobs[index].outcome))
        return skipped
