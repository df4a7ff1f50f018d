"""Starts a large array on a huge page's boundary, if it needs new pages. It keeps no memory. Built once.

Where an array starts or ends inside a huge page, Linux maps 512 small pages, and their faults cost more than a kernel.
"""
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport calloc, free, malloc, realloc
from posix.stdlib cimport posix_memalign

import os

import numpy as np

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* ctx, size_t size) noexcept
        void* (*calloc)(void* ctx, size_t count, size_t size) noexcept
        void* (*realloc)(void* ctx, void* memory, size_t size) noexcept
        void (*free)(void* ctx, void* memory, size_t size) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    void* PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object handler)

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define ask_for_huge_pages(memory, size) madvise(memory, size, MADV_HUGEPAGE)
    static int is_resident(size_t page) {
        unsigned char state;
        return mincore((void *)page, 1, &state) == 0 && state & 1;
    }
    #else
    #define ask_for_huge_pages(memory, size)
    #define is_resident(page) 1
    #endif
    """
    void ask_for_huge_pages(void* memory, size_t size)
    bint is_resident(size_t page)

cdef enum:
    HUGE_PAGE = 1 << 21

cdef bint is_wanted = os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"


cdef void* allocate(void* context, size_t size) noexcept:
    cdef void* memory = malloc(size)
    cdef size_t middle = <size_t>memory + size // 2
    if memory == NULL or is_resident(middle - middle % HUGE_PAGE):
        return memory
    free(memory)
    if posix_memalign(&memory, HUGE_PAGE, size) != 0:
        return NULL
    ask_for_huge_pages(memory, size)
    return memory


cdef void* allocate_zeros(void* context, size_t count, size_t size) noexcept:
    return calloc(count, size)


cdef void* resize(void* context, void* memory, size_t size) noexcept:
    return realloc(memory, size)


cdef void release(void* context, void* memory, size_t size) noexcept:
    free(memory)


cdef PyDataMem_Handler aligned
aligned.name[:14] = b"fastadafactor\0"
aligned.version = 1
aligned.allocator = PyDataMemAllocator(NULL, allocate, allocate_zeros, resize, release)
cdef object aligned_handler = PyCapsule_New(&aligned, "mem_handler", NULL)


def empty(tuple shape):
    """A new float32 array, of 4 MB or more. An allocator that the caller has chosen takes precedence."""
    if not is_wanted or PyDataMem_GetHandler() is not <object>PyDataMem_DefaultHandler:
        return np.empty(shape, np.float32)
    usual = PyDataMem_SetHandler(aligned_handler)
    try:
        return np.empty(shape, np.float32)
    finally:
        PyDataMem_SetHandler(usual)
