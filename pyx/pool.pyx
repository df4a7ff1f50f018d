"""The OpenMP thread pool, which is torch's too."""

cdef extern from "pool.h" nogil:
    bint HAS_OPENMP
    int pool_size()
    void resize_pool(int size)
    int processor_count()
    void stop_pool()

OPENMP = HAS_OPENMP
PROCESSORS = processor_count()


def size():
    return pool_size()


def resize(int count):
    resize_pool(count)


def stop():
    stop_pool()
