# Formulas that both the primitives and the optimizer classes use.
from vec cimport madd, vec


cdef inline vec moving_average(vec average, vec sample, vec keep, vec take) noexcept nogil:
    """`take` is 1 - keep, computed in float64 by the caller: in float32, 1 - 0.999 is off by 5e-5."""
    return madd(keep, average, take * sample)
