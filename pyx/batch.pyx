"""The CPU backend: describes a step's arrays or tensors to the kernels, and takes them through its phases.

A fast check accepts the usual entries. For any other, Python converts it or raises an error that names the cause.
"""
cimport numpy as cnp
from axes cimport MAX_AXES
from cpython.pycapsule cimport PyCapsule_GetPointer
from dtype cimport BF16, F16, F32, F64, UNSUPPORTED
from libc.float cimport FLT_MAX
from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from slots cimport COEFFICIENTS, ONE_MINUS
from steps.job cimport APPLY, COMBINE, GATHER, NORM, Job, Kernel, Memo, Settings
from steps.names cimport (
    BAD_GRADIENT, BAD_NORM, EXP_AVG, EXP_AVG_SQ_COL, EXP_AVG_SQ_ROW, GRADIENT, OPERANDS, RMS, STEP, STEPPED, TAKEN_BACK,
    WEIGHTS,
)
from steps.operands cimport (
    DL_CPU, DL_CUDA, DL_PINNED, DLExchange, DLTensor, View, bind, describe_array, describe_tensor, indices_in,
    lies_within, take_shape,
)
from steps.orders cimport order_by_memory, order_factored, put_last
from steps.overlap cimport meeting_extents
from steps.sample cimport SAMPLE_SIZE, sampled_index
from steps.table cimport EXTENTS, SHARED_SUMS, list_addresses, list_extents, list_strides
from views cimport hold

import math

import numpy as np

from fastadafactor._native import constants, cpu

cnp.import_array()

cdef dict NUMBERS = {name.lower(): int(value) for name, value in vars(constants).items() if isinstance(value, int)}
NUMBERS |= {f"one_minus_{name}": ONE_MINUS + number for name, number in NUMBERS.items()}


def sampled_indices(Py_ssize_t size):
    return [sampled_index(position, size) for position in range(min(size, <Py_ssize_t>SAMPLE_SIZE))]


cdef class Coefficients:
    cdef double k[<int>COEFFICIENTS]

    cdef int update(self, dict values) except -1:
        for name, value in values.items():
            self.k[<int>NUMBERS[name]] = value
        return 0


cdef class Recipe:
    """An algorithm's settings and coefficients, as the kernels read them."""

    cdef Settings settings
    cdef Coefficients constant, latest
    cdef double latest_step
    cdef object schedule, state_kind

    def __init__(self, algorithm):
        options = algorithm.options
        self.settings = Settings(
            NUMBERS[algorithm.rule], algorithm.elementwise, algorithm.needs_weight_norm,
            options["rounding"] == "stochastic", options["state_dtype"] is not None, algorithm.grad_scale,
            options["max_grad_norm"] or 0, options["seed"],
        )
        self.schedule, self.state_kind = algorithm.schedule, algorithm.state_kind
        self.constant = Coefficients()
        self.constant.update(algorithm.constants)

    cdef Coefficients at(self, double step):
        cdef Coefficients coefficients
        if step != self.latest_step:
            coefficients = Coefficients.__new__(Coefficients)
            coefficients.k = self.constant.k
            coefficients.update(self.schedule(step, math))
            self.latest, self.latest_step = coefficients, step
        return self.latest


cdef enum:
    SMALL_STORAGE = 1 << 16  # bytes


cdef class Seen:
    """What takes torch longest to tell of a tensor. It holds while that tensor keeps its address."""

    cdef object tensor, storage
    cdef char* data
    cdef size_t offset


cdef class Slot:
    """What is known of a parameter between steps: its name for messages, its stream of rounding noise, and its state.

    A piece of a parameter names the `whole` one's slot, and its own first index there.
    """

    cdef public str name
    cdef public uint64_t stream
    cdef public object shard
    cdef public Slot whole
    cdef public object sample  # of the weights, which its pieces need for their noise
    cdef public Py_ssize_t first_index
    cdef public str backend  # the name of the one that it was last given to
    cdef readonly object direct  # makes the backends that reach it by address, or is None
    cdef int64_t device  # on which it was checked for those, or 0
    cdef readonly dict parts
    cdef readonly tuple axes
    cdef readonly list keys  # by operand
    cdef int dtypes[<int>OPERANDS]
    cdef tuple shape
    cdef list seen  # by operand, for small tensors, which cost little to keep alive
    cdef object state_kind
    cdef Memo memo
    cdef int64_t version

    def __init__(self, str name, uint64_t stream, double squares=0, double probe=0, bint trusted=False):
        self.name, self.stream, self.seen = name, stream, [None] * OPERANDS
        self.memo = Memo(squares, probe, trusted)

    def __reduce__(self):
        return Slot, (self.name, self.stream, *self.remembered)

    @property
    def remembered(self):
        return self.memo.squares, self.memo.probe, self.memo.trusted

    def fit(self, algorithm, tuple shape, str dtype, dict parts, tuple axes, direct=None):
        """Notes what Python has checked. The fast check then holds each entry to it."""
        self.state_kind, self.shape, self.parts, self.axes = algorithm.state_kind, shape, parts, axes
        self.direct, self.device = direct, 0
        self.seen = [None] * OPERANDS
        self.keys, self.dtypes[<int>WEIGHTS] = [None] * OPERANDS, DTYPES.get(dtype, UNSUPPORTED)
        for key, part in parts.items():
            self.keys[NUMBERS[part.role]] = key
            self.dtypes[<int>NUMBERS[part.role]] = DTYPES.get(part.dtype, UNSUPPORTED)

    def forget(self):
        """Makes the fast check decline the next entry."""
        self.state_kind = None


cdef dict DTYPES = {"float32": F32, "float16": F16, "bfloat16": BF16, "float64": F64}
DTYPE_CODES = dict(DTYPES)


cdef bint has_shape(const View* view, tuple shape) except -1:
    cdef int axis
    if view.rank != len(shape):
        return False
    for axis in range(view.rank):
        if view.shape[axis] != <Py_ssize_t>shape[axis]:
            return False
    return True


cdef class Batch:
    """The jobs of one step. Operands are NumPy arrays, unless `tensors` says how to read torch's."""

    cdef cnp.ndarray storage
    cdef Job* jobs
    cdef Py_ssize_t capacity, count
    cdef Kernel kernel
    cdef int threads
    cdef object tensor_type, parameter_type, unwrap, export
    cdef const DLExchange* exchange
    cdef list owners, states, watched
    cdef Coefficients coefficients  # the last job's
    cdef bint watches
    cdef int64_t wanted_device, last_device
    cdef readonly list slots

    def __cinit__(self, kernel, Py_ssize_t capacity, tuple tensors=None, int share_of_cores=0, bint watches=False):
        """A batch that `watches` is never run. It takes CUDA tensors and float64 too, to find their overlaps.

        Unless Python has just checked an entry, such a batch takes it only if its slot is `direct`.
        """
        cdef cnp.npy_intp size = capacity * sizeof(Job)
        self.storage = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
        self.jobs, self.capacity, self.watches = <Job*>cnp.PyArray_DATA(self.storage), capacity, watches
        self.kernel = <Kernel>PyCapsule_GetPointer(kernel, "kernel")
        self.threads = cpu.thread_count(share_of_cores)
        self.owners, self.states, self.slots, self.watched = [], [], [], []
        if tensors is not None:
            self.tensor_type, self.parameter_type, self.unwrap, self.export = tensors
            if not callable(self.export):
                self.exchange = <DLExchange*>PyCapsule_GetPointer(self.export, "dlpack_exchange_api")

    def extend(self, list entries, Py_ssize_t start):
        """Adds entries from `start` on, and returns the position of the first that it declines."""
        while start < len(entries) and self.append(entries[start], False):
            start += 1
        return start

    def add(self, tuple entry):
        """Adds an entry that Python has checked, and returns whether it fits."""
        return self.append(entry, True)

    def add_viewed(self, tuple entry):
        """Adds C-contiguous arrays, whose data the kernel then takes from typed memoryviews."""
        cdef Job* job = &self.jobs[self.count]
        if not self.append(entry, True):
            raise RuntimeError("the arguments changed while they were being checked")
        if not self.count:
            return
        param, grad, state, _, slot = entry
        job.given_weights.data = job.operands[<int>WEIGHTS].data = hold(self.owners, param)
        job.given_gradient.data = job.operands[<int>GRADIENT].data = hold(self.owners, grad)
        for operand in range(EXP_AVG, STEP):
            if job.operands[operand].size:
                job.operands[operand].data = hold(self.owners, state[(<Slot>slot).keys[operand]])
        job.memo = NULL

    cdef bint describe(self, View* view, value, Slot slot, int operand) except -1:
        cdef DLTensor exported
        cdef Seen seen
        if self.export is None:
            self.owners.append(value)
            return describe_array(view, value, operand != GRADIENT) and view.dtype != UNSUPPORTED
        if type(value) is not self.tensor_type and type(value) is not self.parameter_type:
            value = self.unwrap(value)
            if value is None:
                return False
        try:
            if self.exchange:
                self.exchange.describe(value, &exported)
            else:
                capsule = self.export(value)
                exported = (<DLTensor*>PyCapsule_GetPointer(capsule, "dltensor"))[0]
        except (BufferError, RuntimeError, TypeError, ValueError):
            return False
        if not (exported.device_type in (DL_CPU, DL_PINNED) or self.watches and exported.device_type == DL_CUDA):
            return False
        self.last_device = <int64_t>exported.device_type << 32 | <uint32_t>exported.device_id
        if self.wanted_device and self.last_device != self.wanted_device:
            return False
        if not describe_tensor(view, &exported) or value.is_neg():  # DLPack hides a lazy negation
            return False
        seen = <Seen>slot.seen[operand]
        cdef bint is_known = seen is not None and seen.tensor is value and seen.data == view.data
        storage = seen.storage if is_known else value.untyped_storage()
        cdef size_t offset = seen.offset if is_known else value.storage_offset(), held = storage.nbytes()
        if not is_known and operand != GRADIENT:  # which is new at each step
            seen = slot.seen[operand] = Seen.__new__(Seen) if not self.watches and held <= SMALL_STORAGE else None
            if seen is not None:
                seen.tensor, seen.data, seen.storage, seen.offset = value, view.data, storage, offset
        self.owners.append(storage)
        return lies_within(view, offset, held)

    cdef bint append(self, tuple entry, bint checked) except -1:
        param, grad, state, algorithm, given_slot = entry
        if grad is None:
            return True
        if self.count == self.capacity:
            raise IndexError("the batch is full")
        cdef Slot slot = <Slot?>given_slot
        cdef Recipe recipe = <Recipe?>algorithm.recipe
        cdef Job* job = &self.jobs[self.count]
        cdef View weights, gradient, sample
        cdef int order[<int>MAX_AXES]
        cdef int64_t version = -1
        if slot.state_kind is not recipe.state_kind or (slot.dtypes[<int>WEIGHTS] == F64 and not self.watches):
            return False
        self.wanted_device = 0 if checked else slot.device
        if not checked and self.watches != (slot.device != 0):
            return False
        if self.export is not None:
            if not (self.watches or slot.seen[WEIGHTS] is not None or param.is_cpu):
                return False
            try:
                version = param._version
            except RuntimeError:  # it was made in inference mode
                if not checked:
                    return False
        if not (self.describe(&weights, param, slot, WEIGHTS) and self.describe(&gradient, grad, slot, GRADIENT)):
            return False
        if weights.dtype != slot.dtypes[<int>WEIGHTS] or not has_shape(&weights, slot.shape):
            return False
        if not take_shape(&gradient, &weights, -1):
            return False
        memset(job, 0, sizeof(Job))
        job.settings, job.grad_scale = &recipe.settings, recipe.settings.grad_scale
        job.sharded = slot.shard is not None
        bind(&job.given_weights, &weights, NULL, self.owners)
        bind(&job.given_gradient, &gradient, NULL, self.owners)
        job.operands[<int>WEIGHTS], job.operands[<int>GRADIENT] = job.given_weights, job.given_gradient
        cdef const int* reordered = order if self.lay_out(job, &weights, slot.axes, order) else NULL
        if reordered:
            bind(&job.operands[<int>WEIGHTS], &weights, order, self.owners)
            bind(&job.operands[<int>GRADIENT], &gradient, order, self.owners)
        if not self.bind_state(job, slot, state, &weights, reordered):
            return False
        if job.size == 0 and self.export is None:  # torch counts an empty parameter's steps
            return True
        if slot.shard is not None:
            self.bind_shard(job, slot)
        elif slot.whole is None:
            job.memo = &slot.memo
        if version >= 0:
            slot.memo.trusted &= slot.version == version
            slot.version = version + 1
        job.stream, job.first_index = slot.stream, slot.first_index
        if slot.whole is not None and slot.whole.sample is not None:
            if not self.describe(&sample, slot.whole.sample, slot, GRADIENT):
                return False
            bind(&job.sample, &sample, NULL, self.owners)
        cdef Coefficients coefficients = recipe.at(job.step)
        job.k = coefficients.k
        if coefficients is not self.coefficients:
            self.owners.append((recipe, coefficients))
            self.coefficients = coefficients
        self.states.append(state)
        self.slots.append(slot)
        if not self.watches:
            slot.backend = "cpu"
        else:
            self.watched.append(entry)
            slot.device = 0 if slot.direct is None else self.last_device
        self.count += 1
        return True

    cdef bint lay_out(self, Job* job, const View* weights, tuple axes, int* order) except -1:
        """Sets the job's extent. Returns whether its operands take their axes in another order."""
        job.whole_size = job.slices = job.size = job.given_weights.size
        job.whole_rows = job.whole_columns = job.rows = job.between = job.columns = job.inner = 1
        if axes:
            job.factored = True
            return order_factored(job, weights, axes[0], axes[1], order, job.sharded or self.watches)
        if job.settings.elementwise and job.given_weights.axes and order_by_memory(weights, order):
            job.given_indices = indices_in(weights, order, self.owners)
        return job.given_indices != NULL

    cdef bint bind_state(self, Job* job, Slot slot, state, const View* weights, const int* order) except -1:
        cdef View view
        cdef int operand, lost_axis
        cdef int by_slice[<int>MAX_AXES]
        cdef const int* own_order
        cdef float steps
        job.step = 1
        if job.abreast:  # the statistics still lie slice by slice
            put_last(order, weights.rank, slot.axes[0], slot.axes[1], by_slice)
        for operand in range(EXP_AVG, OPERANDS):
            key = slot.keys[operand]
            if key is None:
                continue
            if not isinstance(state, dict):
                return False
            value = (<dict>state).get(key) if type(state) is dict else state.get(key)
            if operand == STEP and slot.dtypes[operand] == UNSUPPORTED:
                if type(value) is not int or not 0 <= value < 9007199254740991:
                    return False
                job.step += <int64_t>value
                continue
            if not self.describe(&view, value, slot, operand) or view.dtype != slot.dtypes[operand]:
                return False
            lost_axis = slot.axes[1] if operand == EXP_AVG_SQ_ROW else slot.axes[0] if operand == EXP_AVG_SQ_COL else -1
            if view.rank != 0 if operand >= RMS else not take_shape(&view, weights, lost_axis):
                return False
            own_order = <const int*>by_slice if job.abreast and lost_axis >= 0 else order
            bind(&job.operands[operand], &view, own_order, self.owners)
            if operand == STEP and not self.watches:
                memcpy(&steps, view.data, sizeof(float))
                if not 0 <= steps < 9007199254740991:
                    return False
                job.step += <int64_t>steps
        return True

    cdef int bind_shard(self, Job* job, Slot slot) except -1:
        shape, row_sums, column_sums, slice_sums = slot.shard
        job.whole_size = math.prod(shape)
        if job.factored:
            job.whole_rows, job.whole_columns = shape[slot.axes[0]], shape[slot.axes[1]]
        job.row_sums, job.column_sums = floats_of(row_sums), floats_of(column_sums)
        job.slice_sums = floats_of(slice_sums)
        return 0

    def suspects(self):
        """Groups of operands whose address ranges meet, one or more of them written."""
        return meeting_extents(self.jobs, self.count)

    def table(self):
        """The fields of a `Table`, for the entries that it watches."""
        cdef cnp.ndarray addresses = np.empty((self.count, OPERANDS + SHARED_SUMS), np.int64)
        cdef cnp.ndarray streams = np.empty(self.count, np.int64), extents = np.empty((self.count, EXTENTS), np.int64)
        cdef Py_ssize_t index
        for index in range(self.count):
            list_addresses(&self.jobs[index], <int64_t*>cnp.PyArray_GETPTR1(addresses, index))
            list_extents(&self.jobs[index], <int64_t*>cnp.PyArray_GETPTR1(extents, index))
            (<uint64_t*>cnp.PyArray_DATA(streams))[index] = self.jobs[index].stream
        strided = [list_strides(&self.jobs[index]) for index in range(self.count)]
        return self.watched, addresses, streams, extents, strided

    @property
    def totals(self):
        """Each job's sums of squares, by name, as views that may be written."""
        cdef Job job
        names = ["grad", "param", "update"]
        addresses = [
            <size_t>&job.totals.grad_squares, <size_t>&job.totals.param_squares, <size_t>&job.totals.update_squares
        ]
        offsets = [address - <size_t>&job for address in addresses]
        fields = np.dtype({"names": names, "formats": ["f8"] * 3, "offsets": offsets, "itemsize": sizeof(Job)})
        table = self.storage.view(fields)[:self.count]
        return {name: table[name] for name in names}

    def set_totals(self, dict totals):
        columns = self.totals
        for name, values in totals.items():
            columns[name][:] = values

    def add_grad_squares(self, double total):
        cdef Py_ssize_t index
        for index in range(self.count):
            total += self.jobs[index].totals.grad_squares
        return total

    def measure(self):
        self.kernel(self.jobs, self.count, NORM, self.threads)

    def clip(self, double grad_squares):
        cdef double limit, norm = sqrt(grad_squares)
        cdef Job* job
        for job in self.jobs[:self.count]:
            limit = job.settings.max_grad_norm
            if not grad_squares <= FLT_MAX:
                job.outcome = BAD_NORM if job.totals.grad_squares <= FLT_MAX else BAD_GRADIENT
            elif 0 < limit < norm:
                job.grad_scale *= limit / norm

    def gather(self):
        self.owners.append(self.kernel(self.jobs, self.count, GATHER, self.threads))

    def combine(self):
        self.kernel(self.jobs, self.count, COMBINE, self.threads)

    def apply(self):
        return self.finish(APPLY)

    def run(self):
        return self.finish(GATHER | COMBINE | APPLY)

    cdef list finish(self, int phases):
        """Counts the steps, and returns (name, outcome) for each job that was skipped.

        No bytecode runs between the kernel and the counting, so Ctrl-C cannot part a parameter from its state.
        """
        cdef Py_ssize_t index
        cdef list skipped = []
        cdef Job* job
        cdef float steps
        self.kernel(self.jobs, self.count, phases, self.threads)
        for index in range(self.count):
            job, slot = &self.jobs[index], self.slots[index]
            if job.outcome != STEPPED:
                skipped.append(((<Slot>slot).name, job.outcome))
            if job.outcome not in (STEPPED, TAKEN_BACK):
                continue
            if job.operands[<int>STEP].data:
                steps = job.step
                memcpy(job.operands[<int>STEP].data, &steps, sizeof(float))
            elif (<Slot>slot).keys[STEP] is not None:
                self.states[index][(<Slot>slot).keys[STEP]] = <int64_t>job.step
        return skipped


cdef float* floats_of(tensor) except? NULL:
    return NULL if tensor is None else <float*><size_t>tensor.data_ptr()
