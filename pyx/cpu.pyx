"""CPU features and the thread count. It does not link OpenMP, so importing the package leaves that to `pool`."""

import sys
from ctypes import CDLL
from importlib import import_module
from threading import get_ident


cdef extern from "cpu.h" nogil:
    bint has_avx2()
    bint has_avx512()

cpdef enum:
    MAX_THREADS = 1024  # OpenMP aborts the process when it cannot start a thread

cdef object pool = None, torch_openmp = None
cdef dict modules = sys.modules
cdef dict limits = {}  # threadpoolctl's, by the thread that set each
cdef int quota = MAX_THREADS, chosen_threads = 0, most_threads = MAX_THREADS
cdef bint known_to_threadpoolctl = False, set_in_torch = False


def supported_isas():
    return ["baseline"] + ["avx2"] * has_avx2() + ["avx512"] * has_avx512()


def limit_default_threads(int limit):
    global quota
    quota = limit


def choose_threads(int count):
    global chosen_threads
    chosen_threads = count


def forbid_threads():
    global most_threads
    most_threads = 1


cpdef int thread_count(int share_of_cores=0) except -1:
    """A share of the cores replaces a count of 1 that only the environment has set."""
    global pool
    if pool is None:
        pool = import_module("fastadafactor._native").pool
        if not pool.OPENMP:
            forbid_threads()
    if not known_to_threadpoolctl and "threadpoolctl" in modules:
        register_with(modules["threadpoolctl"])
    cdef int count = chosen_threads or inherited_count()
    if count == 1 and share_of_cores and not (chosen_threads or limits):
        count = share_of_cores
    return min(count, most_threads)


cdef int inherited_count() except -1:
    if limits:
        return limits.get(get_ident()) or min(limits.values())
    # OpenMP keeps a count for each thread. Asked in a new one, torch gives it the count that was set in any other.
    torch_count = getattr(modules["torch"], "get_num_threads", None) if "torch" in modules else None
    cdef int size = pool.size() if torch_count is None else torch_count()
    if size > quota and size == (pool.PROCESSORS if torch_count is None else torch_default(modules["torch"])):
        return quota
    return size


cdef int torch_default(torch) except -1:
    """The count that torch picks by itself, or 0 if one was set. Only a count that was set outgrows a pool of one."""
    global set_in_torch, torch_openmp
    if torch_openmp is None:
        torch_openmp = CDLL(torch._C.__file__)  # not always the kernels' runtime, as after a build with Clang
    if not hasattr(torch_openmp, "omp_set_num_threads"):
        return 0
    cdef int size = torch_openmp.omp_get_max_threads()
    set_in_torch = set_in_torch or torch_pick(torch, 1) > 1
    cdef int default = 0 if set_in_torch else torch_pick(torch, pool.PROCESSORS)
    torch_openmp.omp_set_num_threads(size)
    return default


cdef int torch_pick(torch, int pool_size) except -1:
    torch_openmp.omp_set_num_threads(pool_size)
    torch.init_num_threads()
    return torch.get_num_threads()


class Unlimited(int):
    """A count that no limit made. threadpoolctl hands it back when a limit ends."""


cdef register_with(threadpoolctl):
    """Its own limit on OpenMP reaches no other thread, and one equal to the default cannot be told from none."""
    global known_to_threadpoolctl
    if not hasattr(threadpoolctl, "threadpool_limits") or not hasattr(threadpoolctl, "register"):
        return
    known_to_threadpoolctl = True

    class Controller(threadpoolctl.LibController):
        user_api = internal_api = "fastadafactor"
        filename_prefixes = ("pool.",)  # no-cython-lint
        check_symbols = ("PyInit_pool",)  # no-cython-lint

        def get_version(self):
            return None

        def get_num_threads(self):
            return limits.get(get_ident()) or Unlimited(thread_count())

        def set_num_threads(self, count):
            limits.pop(get_ident(), None)
            if not isinstance(count, Unlimited):
                limits[get_ident()] = max(1, min(count, MAX_THREADS))

    threadpoolctl.register(Controller)
