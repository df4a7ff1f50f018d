"""The elementwise driver and its rules: the optimizer primitives and the activations.

A rule is arithmetic on one vector of elements. `sweep` makes a loop of it, a traversal runs that loop over arrays or
rows on threads, and a `Plan` binds a Python call's arguments to a traversal. It accepts plainly clean arguments
and declines all else; fa.ops then names the fault.
"""
cimport numpy as cnp
from arrays cimport dtype_tag, extent_of, is_plain, overlap
from axes cimport MAX_AXES
from cpython.long cimport PyLong_AsLongLongAndOverflow
from drivers.kinds cimport CHANNELS, DENSE, FLAG, INDICES, INPUT, NUMBER, RESULT, UPDATED
from drivers.spans cimport PIECE, Traversal
from drivers.traversals cimport bind, fit_rows, start_traversal, traverse
from dtype cimport BF16, F32
from libc.math cimport NAN
from libc.stdint cimport INT64_MAX, int32_t, int64_t
from new_arrays cimport new_like
from rules.activations cimport activation_loops
from rules.optimizers cimport derive, optimizer_loops
from rules.vocabulary cimport SCALARS, Constants, Loop
from slots cimport GATE, GATE_OUT, GRAD, MASK, ONE_MINUS, OUT, W
from vec cimport splat
from views cimport hold

import numpy as np

from . import constants as enums

cnp.import_array()

cdef enum:
    MAX_ARGUMENTS = 20

ctypedef fused index:
    int32_t
    int64_t

cdef float[<int>PIECE] ZEROS
cdef frozenset REAL_TYPES = frozenset({float, np.float16, np.float32, np.float64, np.int32, np.int64})


cdef struct Parameter:
    int kind
    int slot  # or, for a number or flag, its place in k
    bint float32
    int like  # the position of the argument whose dtype a result has
    double low, high, excluded


cdef dict LOOPS = optimizer_loops() | activation_loops()
cdef dict CONSTANTS = {name.lower(): value for name, value in vars(enums).items()}


cdef int constant(str name) except -1:
    """A `cpdef` constant, by the name that fa.ops gives it."""
    return CONSTANTS[name]


cdef Loop find_loop(str rule) except NULL:
    return <Loop><size_t>LOOPS[rule]


cpdef bint is_clean(value) noexcept:
    """Whether a kernel can read its elements, wherever they lie."""
    if not cnp.PyArray_CheckExact(value):
        return False
    return F32 <= dtype_tag(<cnp.ndarray>value) <= BF16 and cnp.PyArray_CHKFLAGS(value, cnp.NPY_ARRAY_ALIGNED)


cdef char* first_element(list views, cnp.ndarray array) except? NULL:
    return hold(views, array) + (<size_t>cnp.PyArray_DATA(array) - extent_of(array).low)


cdef double as_number(value) except? -1:
    """NaN for anything unusual."""
    cdef int overflow
    cdef long long integer
    if cnp.PyArray_CheckExact(value) and cnp.PyArray_SIZE(<cnp.ndarray>value) == 1:
        value = value.item()
    if type(value) is int:
        integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        return NAN if overflow else integer
    return value if type(value) in REAL_TYPES else NAN


cdef bint has_rows(cnp.ndarray gradient, cnp.ndarray table, Py_ssize_t count) noexcept:
    cdef int rank = cnp.PyArray_NDIM(table)
    if rank == 0 or cnp.PyArray_NDIM(gradient) != rank or cnp.PyArray_DIM(gradient, 0) != count:
        return False
    return cnp.PyArray_CompareLists(cnp.PyArray_DIMS(gradient) + 1, cnp.PyArray_DIMS(table) + 1, rank - 1)


cdef bint sort_keys(Traversal* job, const index[::1] indices, Py_ssize_t rows, list views) except -1:
    """Fills job.keys, unless an index is out of range."""
    cdef cnp.npy_intp count = indices.shape[0], position
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, False)
    cdef int64_t* keys = <int64_t*>cnp.PyArray_DATA(array)
    cdef int64_t row
    cdef int shift = 0
    while <int64_t>1 << shift < count:
        shift += 1
    rows = min(rows, INT64_MAX >> shift)
    for position in range(count):
        row = indices[position]
        if not 0 <= row < rows:
            return False
        keys[position] = row << shift | position
    cnp.PyArray_Sort(array, 0, cnp.NPY_QUICKSORT)
    views.append(array)
    job.keys, job.key_count, job.key_shift, job.zeros = keys, count, shift, ZEROS
    return True


cdef bint read_indices(Traversal* job, cnp.ndarray indices, Py_ssize_t rows, list views) except -1:
    job.width = job.size // max(rows, 1)
    if not (cnp.PyArray_ISSIGNED(indices) and cnp.PyArray_ISCARRAY_RO(indices)):
        return False
    if cnp.PyArray_ITEMSIZE(indices) == 4:
        return sort_keys[int32_t](job, indices, rows, views)
    return cnp.PyArray_ITEMSIZE(indices) == 8 and sort_keys[int64_t](job, indices, rows, views)


cdef bint in_same_place(cnp.ndarray a, cnp.ndarray b) noexcept:
    return cnp.PyArray_BYTES(a) == cnp.PyArray_BYTES(b) and dtype_tag(a) == dtype_tag(b) and is_plain(b, True)


cdef class Plan:
    """An operation's description, in the form that a call can be checked against within a microsecond."""
    cdef Loop loop
    cdef int traversal
    cdef Parameter[MAX_ARGUMENTS] parameters
    cdef int count, lead, indices
    cdef list absent, results

    def __init__(self, operation):
        names = [parameter.name for parameter in operation.parameters]
        self.loop = find_loop(operation.rule)
        self.traversal = constant(operation.traversal)
        self.count = len(names)
        self.lead = names.index(operation.lead)
        self.indices = names.index("indices") if "indices" in names else -1
        self.absent = [None] * (len(names) - operation.argument_count)
        self.results = list(operation.results)
        assert self.count <= MAX_ARGUMENTS
        for position, parameter in enumerate(operation.parameters):
            role, name = parameter.role, parameter.slot.removeprefix("one_minus_")
            slot = constant(name) + (0 if name == parameter.slot else ONE_MINUS)
            self.parameters[position] = Parameter(
                constant(role.kind), slot, role.float32, parameter.like, role.low, role.high, role.excluded
            )

    cdef bint read_scalars(self, list values, Constants* constants) except -1:
        cdef double[SCALARS] k
        cdef const Parameter* parameter
        cdef double number
        cdef int i
        for i in range(ONE_MINUS):
            k[i], k[ONE_MINUS + i] = 0, 1
        for i in range(self.count):
            parameter = &self.parameters[i]
            if parameter.kind == FLAG:
                number = 1 if values[i] is True else 0 if values[i] is False else NAN
            elif parameter.kind == NUMBER:
                number = as_number(values[i])
            else:
                continue
            if not parameter.low <= number <= parameter.high or <float>number == parameter.excluded:
                return False
            k[parameter.slot] = number
            if parameter.slot < ONE_MINUS:
                k[ONE_MINUS + parameter.slot] = 1 - number
        derive(k)
        for i in range(SCALARS):
            constants.k[i] = splat(k[i])
            constants.positive[i] = k[i] > 0
        return True

    cdef bint arrays_fit(self, list values, bint checked) except -1:
        cdef const Parameter* parameter
        cdef int i
        cdef cnp.ndarray lead = <cnp.ndarray>values[self.lead], value, indices
        if not cnp.PyArray_Check(lead):
            return False
        for i in range(self.count):
            parameter, value = &self.parameters[i], <cnp.ndarray>values[i]
            if parameter.kind > RESULT or parameter.kind == RESULT and value is None:
                continue
            if not (is_plain(value, checked) or parameter.kind == INPUT and self.indices < 0 and is_clean(value)):
                return False
            if parameter.float32 and dtype_tag(value) != F32:
                return False
            if parameter.kind != INPUT and not cnp.PyArray_ISWRITEABLE(value):
                return False
            if parameter.kind == RESULT and dtype_tag(value) != dtype_tag(<cnp.ndarray>values[parameter.like]):
                return False
            if self.indices >= 0 and parameter.slot == GRAD:
                indices = <cnp.ndarray>values[self.indices]
                if not cnp.PyArray_CheckExact(indices) or cnp.PyArray_NDIM(indices) != 1:
                    return False
                if not has_rows(value, lead, cnp.PyArray_SIZE(indices)):
                    return False
            elif not cnp.PyArray_SAMESHAPE(value, lead):
                return False
        return True

    cdef bint arrays_overlap(self, list values) except -1:
        cdef cnp.ndarray written, other
        cdef int i, j
        for i in range(self.count):
            written = <cnp.ndarray>values[i]
            if not UPDATED <= self.parameters[i].kind <= RESULT or written is None:
                continue
            for j in range(self.count):
                other = <cnp.ndarray>values[j]
                if j == i or self.parameters[j].kind > INDICES or other is None or not overlap(written, other):
                    continue
                if self.parameters[i].kind == UPDATED or not in_same_place(written, other):
                    return True
        return False

    def run(self, tuple arguments, int threads, bint checked=False):
        """The results, or None with nothing changed. Subclasses of ndarray pass only once fa.ops has `checked` them."""
        cdef Traversal job
        cdef Constants constants
        cdef const Parameter* parameter
        cdef list values = [*arguments, *self.absent], views = []
        cdef Py_ssize_t[MAX_ARGUMENTS] gaps
        cdef int i
        assert len(values) == self.count
        if not (self.read_scalars(values, &constants) and self.arrays_fit(values, checked)):
            return None
        if self.arrays_overlap(values):
            return None
        cdef cnp.ndarray lead = <cnp.ndarray>values[self.lead], array
        start_traversal(&job, self.loop, self.traversal, cnp.PyArray_SIZE(lead))
        job.frame.constants = &constants
        if self.indices >= 0 and not read_indices(&job, values[self.indices], cnp.PyArray_DIM(lead, 0), views):
            return None
        for i in range(self.count):
            gaps[i], array = 0, <cnp.ndarray>values[i]
            if self.parameters[i].kind == INPUT and not cnp.PyArray_IS_C_CONTIGUOUS(array):
                if not fit_rows(&job, array, array.shape, &gaps[i]):
                    return None
        for i in range(self.count):
            parameter = &self.parameters[i]
            if parameter.kind == RESULT and values[i] is None:
                values[i] = new_like(<cnp.ndarray>values[parameter.like])
            if parameter.kind <= RESULT:
                array = <cnp.ndarray>values[i]
                bind(&job, parameter.slot, parameter.kind, first_element(views, array), dtype_tag(array), gaps[i])
        with nogil:
            traverse(&job, threads)
        return values[self.results[0]] if len(self.results) == 1 else tuple([values[i] for i in self.results])


def run_over_rows(str rule, dict operands, int threads, int halved):
    """Runs a rule without scalars on arrays named by slot, unless their rows do not fit. Nothing else is checked.

    It walks the first one's shape, or half of that along an axis `halved` other than -1. The gates' slots then take
    second halves. Slot W goes by axis 1.
    """
    cdef Traversal job
    cdef Constants constants
    cdef cnp.ndarray lead = next(iter(operands.values())), array
    cdef cnp.npy_intp[MAX_AXES] shape
    cdef Py_ssize_t[MAX_ARGUMENTS] gaps
    cdef int[MAX_ARGUMENTS] slots
    cdef int slot, kind, i
    cdef list views = []
    cdef char* data
    for i in range(lead.ndim):
        shape[i] = lead.shape[i] >> (i == halved)
    start_traversal(&job, find_loop(rule), DENSE, cnp.PyArray_MultiplyList(shape, lead.ndim))
    job.frame.constants = &constants
    for i, (name, array) in enumerate(operands.items()):
        slots[i], gaps[i] = constant(name), 0
        if slots[i] < W and not fit_rows(&job, array, shape, &gaps[i]):
            return False
    for i, array in enumerate(operands.values()):
        slot, data = slots[i], first_element(views, array)
        if slot in (GATE, GATE_OUT):
            data += shape[halved] * array.strides[halved]
        elif slot == W:
            job.kind, job.channels, job.channel_width = CHANNELS, cnp.PyArray_SIZE(array), job.size
            if job.channels > 1:
                job.channel_width = cnp.PyArray_MultiplyList(&shape[2], lead.ndim - 2)
        kind = RESULT if slot in (OUT, GATE_OUT) else UPDATED if slot == MASK else INPUT
        bind(&job, slot, kind, data, F32 if slot == MASK else dtype_tag(array), gaps[i])
    if "mask" in operands:  # vectors that start on a mask's bytes gain more than aligned stores
        job.aligned_slot = -1
    with nogil:
        traverse(&job, threads)
    return True
