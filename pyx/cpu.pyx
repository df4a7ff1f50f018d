"""CPU features and the thread count. Built once, with baseline flags."""

cdef extern from "cpu.h" nogil:
    bint HAS_OPENMP
    bint has_avx2()
    bint has_avx512()
    int pool_size()
    int processor_count()
    void stop_pool()

OPENMP = HAS_OPENMP

cdef int processors = processor_count()
cdef int default_threads = processors
cdef int chosen_threads = 0


def supported_isas():
    return ["baseline"] + ["avx2"] * has_avx2() + ["avx512"] * has_avx512()


def limit_default_threads(int limit):
    global default_threads
    default_threads = min(processors, limit)


def choose_threads(int count):
    global chosen_threads
    chosen_threads = count if HAS_OPENMP else 0


def thread_count():
    if chosen_threads:
        return chosen_threads
    # Any other size was asked for, through torch or threadpoolctl.
    return default_threads if pool_size() == processors else pool_size()


def before_fork():
    stop_pool()
