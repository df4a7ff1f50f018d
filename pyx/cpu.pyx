"""CPU features and the thread count. It does not link OpenMP, so importing the package leaves that to `pool`."""

from importlib import import_module


cdef extern from "cpu.h" nogil:
    bint has_avx2()
    bint has_avx512()

cdef object pool_size = None
cdef int processors = 0, default_limit = 0, chosen_threads = 0


def supported_isas():
    return ["baseline"] + ["avx2"] * has_avx2() + ["avx512"] * has_avx512()


def limit_default_threads(int limit):
    global default_limit
    default_limit = limit


def choose_threads(int count):
    global chosen_threads
    chosen_threads = count


def thread_count():
    global pool_size, processors
    if chosen_threads:
        return chosen_threads
    if pool_size is None:
        pool = import_module("fastadafactor._native").pool
        processors, pool_size = pool.PROCESSORS, pool.size
    cdef int size = pool_size()
    # Any other size was asked for, through torch or threadpoolctl.
    return default_limit if size == processors and 0 < default_limit < size else size
