# Describes jobs in arrays of numbers, for a backend that reaches tensors by their addresses.
from libc.stdint cimport int64_t
from steps.job cimport Job, Operand
from steps.names cimport GRADIENT, OPERANDS, WEIGHTS

cdef enum:
    SHARED_SUMS = 3
    EXTENTS = 9


cdef inline void list_addresses(const Job* job, int64_t* row) noexcept:
    cdef int operand
    for operand in range(OPERANDS):
        row[operand] = <size_t>job.operands[operand].data
    row += <int>OPERANDS
    row[0], row[1], row[2] = <size_t>job.row_sums, <size_t>job.column_sums, <size_t>job.slice_sums


cdef inline void list_extents(const Job* job, int64_t* row) noexcept:
    """In the order of `Extent`, in _core/table.py."""
    row[0], row[1], row[2] = job.operands[<int>WEIGHTS].dtype, job.operands[<int>GRADIENT].dtype, job.factored
    row[3], row[4], row[5] = job.slices, job.rows, job.columns
    row[6], row[7], row[8] = <int64_t>job.whole_size, <int64_t>job.whole_rows, <int64_t>job.whole_columns


cdef inline tuple list_strides(const Job* job):
    cdef tuple strided = ()
    cdef const Operand* operand
    cdef int index, axis
    for index in range(OPERANDS):
        operand = &job.operands[index]
        if operand.axes:
            axes = [(operand.axes.size[axis], operand.axes.stride[axis]) for axis in range(operand.axes.count)]
            strided += ((index, tuple(axes)),)
    return strided
