# The weights that key a step's rounding noise: short runs from all over a parameter, since a part of it may never move.

cdef enum:
    SAMPLE_RUNS = 32
    SAMPLE_RUN = 64
    SAMPLE_SIZE = SAMPLE_RUNS * SAMPLE_RUN


cdef inline Py_ssize_t sampled_index(Py_ssize_t position, Py_ssize_t size) noexcept nogil:
    """Where a position in the sample lies. The first run starts the parameter, and the last nearly ends it."""
    if size <= SAMPLE_SIZE:
        return position
    return position + position // SAMPLE_RUN * ((size - SAMPLE_SIZE) // (SAMPLE_RUNS - 1))
