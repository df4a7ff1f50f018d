# Copies an operand that is not C-contiguous to scratch and back, so that the steps only ever see dense arrays.

cdef enum:
    STAGE_ROWS = 32
    STAGE_COLUMNS = 1024


cdef struct Copy:
    # The last axis gives the columns. The rows are the other axis of smallest stride; the rest number the planes.
    Operand source
    char* dense
    bint back
    int row_axis
    Py_ssize_t rows, row_stride, dense_row_stride, columns, column_stride
    Py_ssize_t row_blocks, column_blocks


cdef inline void copy_items(
    char* to, Py_ssize_t to_stride, const char* source, Py_ssize_t stride, Py_ssize_t count, int size
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        memcpy(to + j * to_stride, source + j * stride, size)


cdef void copy_row(
    char* to, Py_ssize_t to_stride, const char* source, Py_ssize_t stride, Py_ssize_t count, int size
) noexcept nogil:
    if to_stride == stride == size:
        memcpy(to, source, count * size)
    elif size == 2:
        copy_items(to, to_stride, source, stride, count, 2)
    elif size == 4:
        copy_items(to, to_stride, source, stride, count, 4)
    else:
        copy_items(to, to_stride, source, stride, count, 8)


cdef void copy_square(
    char* to, Py_ssize_t to_stride, const char* source, Py_ssize_t stride, int dtype, Py_ssize_t lines, Py_ssize_t width
) noexcept nogil:
    """At most LANES lines of at most LANES elements. Widening and narrowing again is exact."""
    cdef vec tile[LANES]
    cdef vec spare[LANES]
    cdef Py_ssize_t i
    for i in range(LANES):
        tile[i] = load(source + i * stride, dtype, 0, width) if i < lines else splat(0)
    cdef const vec* result = transpose(tile, spare, LANES, True)
    for i in range(LANES):
        if i < width:
            store(to + i * to_stride, dtype, 0, lines, result[i])


cdef void copy_rectangle(
    const Copy* copy, char* strided, char* dense, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    cdef int dtype = copy.source.dtype, size = item_size(dtype)
    cdef Py_ssize_t i, j
    cdef char* there
    cdef char* here
    if copy.row_stride == size and dtype != F64 and rows >= 4 and columns >= 4:
        for j from 0 <= j < columns by LANES:
            for i from 0 <= i < rows by LANES:
                there, here = strided + j * copy.column_stride + i * size, dense + i * copy.dense_row_stride + j * size
                if copy.back:
                    copy_square(there, copy.column_stride, here, copy.dense_row_stride, dtype, rows - i, columns - j)
                else:
                    copy_square(here, copy.dense_row_stride, there, copy.column_stride, dtype, columns - j, rows - i)
        return
    for i in range(rows):
        there, here = strided + i * copy.row_stride, dense + i * copy.dense_row_stride
        if copy.back:
            copy_row(there, copy.column_stride, here, size, columns, size)
        else:
            copy_row(here, size, there, copy.column_stride, columns, size)


cdef void copy_block(void* context, Py_ssize_t block) noexcept nogil:
    cdef const Copy* copy = <Copy*>context
    cdef const int64_t* axes = copy.source.axes
    cdef Py_ssize_t column = block % copy.column_blocks * STAGE_COLUMNS
    cdef Py_ssize_t row = block // copy.column_blocks % copy.row_blocks * STAGE_ROWS
    cdef Py_ssize_t plane = block // copy.column_blocks // copy.row_blocks
    cdef Py_ssize_t dense_stride = item_size(copy.source.dtype)
    cdef char* strided = copy.source.data + row * copy.row_stride + column * copy.column_stride
    cdef char* dense = copy.dense + row * copy.dense_row_stride + column * dense_stride
    cdef int axis
    for axis in reversed(range(copy.source.rank - 1)):
        dense_stride *= axes[2 * axis + 2]
        if axis != copy.row_axis:
            strided += plane % axes[2 * axis] * axes[2 * axis + 1]
            dense += plane % axes[2 * axis] * dense_stride
            plane //= axes[2 * axis]
    copy_rectangle(
        copy, strided, dense, min(copy.rows - row, <Py_ssize_t>STAGE_ROWS),
        min(copy.columns - column, <Py_ssize_t>STAGE_COLUMNS),
    )


cdef void copy_operand(const Operand* source, char* dense, bint back, int threads) noexcept nogil:
    cdef const int64_t* axes = source.axes
    cdef int last = source.rank - 1, axis
    cdef Py_ssize_t dense_stride = item_size(source.dtype)
    cdef Copy copy = Copy(source[0], dense, back, -1, 1, 0, 0, axes[2 * last], axes[2 * last + 1], 0, 0)
    for axis in reversed(range(last)):
        dense_stride *= axes[2 * axis + 2]
        if copy.row_axis < 0 or llabs(axes[2 * axis + 1]) < llabs(copy.row_stride):
            copy.row_axis, copy.dense_row_stride = axis, dense_stride
            copy.rows, copy.row_stride = axes[2 * axis], axes[2 * axis + 1]
    copy.row_blocks, copy.column_blocks = pieces(copy.rows, STAGE_ROWS), pieces(copy.columns, STAGE_COLUMNS)
    cdef Py_ssize_t planes = source.size // (copy.rows * copy.columns)
    for_blocks(copy_block, &copy, planes * copy.row_blocks * copy.column_blocks, threads, False)


cdef inline bint is_staged(const Job* job, int operand, int phases) noexcept nogil:
    return job.operands[operand].rank and (operand == GRAD or phases != NORM)


cdef inline Py_ssize_t staged_floats(const Operand* operand) noexcept nogil:
    return pieces(operand.size * item_size(operand.dtype), 4)
