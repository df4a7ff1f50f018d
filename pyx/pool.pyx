"""The OpenMP thread pool, which is torch's too."""

cdef extern from "pool.h" nogil:
    bint HAS_OPENMP
    int pool_size()
    int processor_count()
    void stop_pool()

OPENMP = HAS_OPENMP
PROCESSORS = processor_count()


def size():
    return pool_size()


def stop():
    stop_pool()
