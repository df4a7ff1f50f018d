# The gradient's sum of squares, for clipping and for finding values that are not finite.
from steps.blocks cimport BLOCK, CACHE_LINE, add_totals, round_up
from steps.board cimport Board, share_tasks
from steps.job cimport Job, Operand, Totals
from steps.squares cimport sum_squares
from tasks cimport Range, ceil_div, nth_range

cdef struct Norm:
    const Operand* grad
    Totals* totals  # for each block


cdef inline Py_ssize_t flat_block(Py_ssize_t size) noexcept nogil:
    """Few large blocks would load the threads unevenly."""
    return BLOCK if size > 16 * BLOCK else BLOCK // 4


cdef inline Py_ssize_t flat_blocks(Py_ssize_t size) noexcept nogil:
    return ceil_div(size, flat_block(size))


cdef inline Py_ssize_t totals_scratch(const Job* job) noexcept nogil:
    return round_up(flat_blocks(job.size) * sizeof(Totals) // 4, CACHE_LINE)


cdef inline void sum_block(const void* context, Py_ssize_t block) noexcept nogil:
    cdef const Norm* norm = <Norm*>context
    cdef Range part = nth_range(block, flat_block(norm.grad.size), norm.grad.size)
    norm.totals[block] = Totals(sum_squares(norm.grad, part.start, part.stop - part.start), 0, 0)


cdef inline Totals measure_gradient(const Operand* grad, float* scratch, Board* board) noexcept nogil:
    cdef Norm norm = Norm(grad, <Totals*>scratch)
    share_tasks(board, sum_block, &norm, flat_blocks(grad.size), grad.size)
    return add_totals(norm.totals, flat_blocks(grad.size))
