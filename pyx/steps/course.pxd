# Takes one job through its phases. The steps see only dense arrays, so any other is copied to scratch and back.
from apart cimport apart
from dtype cimport item_size
from factored.step cimport adafactor_scratch, step_adafactor
from steps.blocks cimport CACHE_LINE, round_up
from steps.board cimport Board, share_tasks
from steps.elementwise cimport step_elementwise
from steps.job cimport APPLY, NORM, Job, Operand
from steps.names cimport ADAFACTOR, GRADIENT, OPERANDS, STEPPED
from steps.noise cimport key_noise
from steps.norm cimport measure_gradient, totals_scratch
from strided cimport Copy, copy_task, copy_tasks, plan_copy
from tasks cimport ceil_div


cdef inline Py_ssize_t algorithm_scratch(Job* job) noexcept nogil:
    return max(totals_scratch(job), adafactor_scratch(job) if job.settings.rule == ADAFACTOR else 0)


cdef inline Py_ssize_t staged_floats(const Operand* operand) noexcept nogil:
    return round_up(ceil_div(operand.size * item_size(operand.dtype), 4), CACHE_LINE) if operand.axes else 0


cdef inline void copy_operand(const Operand* dense, char* strided, bint back, Board* board) noexcept nogil:
    cdef Copy copy
    plan_copy(&copy, strided, dense.axes, dense.data, item_size(dense.dtype), back)
    share_tasks(board, copy_task, &copy, copy_tasks(&copy), dense.size)


cdef inline float* stage(Operand* operand, float* scratch, Board* board) noexcept nogil:
    """Returns the scratch that is left."""
    cdef char* strided = operand.data
    if operand.axes:
        operand.data = <char*>scratch
        apart(copy_operand, operand, strided, False, board)
    return scratch + staged_floats(operand)


cdef inline Py_ssize_t job_scratch(Job* job, int phases) noexcept nogil:
    if phases == NORM:
        return totals_scratch(job) + staged_floats(&job.given_gradient)
    cdef Py_ssize_t used = 0 if job.kept else algorithm_scratch(job)
    cdef int operand
    for operand in range(OPERANDS):
        used += staged_floats(&job.operands[operand])
    return used


cdef inline void run_job(Job* job, int phases, float* scratch, Board* board) noexcept nogil:
    cdef Operand gradient = job.given_gradient
    cdef Operand* operand
    cdef char* originals[<int>OPERANDS]
    cdef bint wrote
    cdef int index
    if job.whole_size == 0 or job.outcome != STEPPED:
        return
    if phases == NORM:
        scratch = stage(&gradient, scratch, board)
        job.totals = measure_gradient(&gradient, scratch, board)
        return
    if phases & APPLY:
        key_noise(job)
    for index in range(OPERANDS):
        originals[index] = job.operands[index].data
        scratch = stage(&job.operands[index], scratch, board)
    if job.settings.rule == ADAFACTOR:
        wrote = step_adafactor(job, phases, job.kept if job.kept else scratch, board)
    else:
        wrote = step_elementwise(job, phases, job.kept if job.kept else scratch, board)
    for index in range(OPERANDS):
        operand = &job.operands[index]
        if operand.axes:
            if wrote and index != GRADIENT:
                apart(copy_operand, operand, originals[index], True, board)
            operand.data = originals[index]
