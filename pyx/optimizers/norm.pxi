# The gradient's sum of squares, for clipping and for finding values that are not finite.

cdef struct Norm:
    const Operand* grad
    Totals* totals  # for each block


cdef inline Py_ssize_t totals_scratch(const Job* job) noexcept nogil:
    return round_up(ceil_div(job.size, BLOCK) * sizeof(Totals) // 4, CACHE_LINE)


cdef void measure_block(const void* context, Py_ssize_t block) noexcept nogil:
    cdef const Norm* norm = <Norm*>context
    cdef Py_ssize_t count = min(norm.grad.size - block * BLOCK, <Py_ssize_t>BLOCK)
    norm.totals[block] = Totals(sum_squares(norm.grad, block * BLOCK, count), 0, 0)


cdef void measure_gradient(Job* job, float* scratch, int threads) noexcept nogil:
    cdef Norm norm = Norm(&job.operands[<int>GRAD], <Totals*>scratch)
    run_tasks(measure_block, &norm, ceil_div(job.size, BLOCK), threads)
    job.totals = add_totals(norm.totals, ceil_div(job.size, BLOCK))
