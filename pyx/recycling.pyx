"""A NumPy allocator that keeps a few large blocks for reuse. Built once, with baseline flags.

The C library returns large blocks to the system, and the page faults of getting them back cost more than a kernel.
"""
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.string cimport memmove, strcpy

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* ctx, size_t size) noexcept
        void (*free)(void* ctx, void* memory, size_t size) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        PyDataMemAllocator allocator

    void* PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object handler)

cdef enum:
    LEAST_BYTES = 1 << 17
    MOST_BYTES = 1 << 28
    MOST_BLOCKS = 8

cdef struct Block:
    void* memory
    size_t size

# NumPy holds the GIL when it allocates and frees an array's data, and that guards these.
cdef Block kept[MOST_BLOCKS]  # oldest first
cdef int kept_count = 0
cdef size_t kept_bytes = 0

cdef object default_handler = <object>PyDataMem_DefaultHandler
cdef PyDataMem_Handler recycler = (<PyDataMem_Handler*>PyCapsule_GetPointer(default_handler, "mem_handler"))[0]
cdef PyDataMemAllocator usual = recycler.allocator


cdef void* take(int index) noexcept:
    global kept_count, kept_bytes
    cdef Block block = kept[index]
    kept_count -= 1
    kept_bytes -= block.size
    memmove(&kept[index], &kept[0] + index + 1, (kept_count - index) * sizeof(Block))
    return block.memory


cdef size_t release_oldest() noexcept:
    cdef size_t size = kept[0].size
    usual.free(usual.ctx, take(0), size)
    return size


cdef void* allocate(void* context, size_t size) noexcept:
    cdef size_t released = 0
    cdef int index
    if size >= LEAST_BYTES:
        for index in reversed(range(kept_count)):
            if kept[index].size == size:
                return take(index)
        while kept_count and released < size:  # so that what is kept does not raise the peak
            released += release_oldest()
    return usual.malloc(context, size)


cdef void keep(void* context, void* memory, size_t size) noexcept:
    global kept_count, kept_bytes
    if memory == NULL or not LEAST_BYTES <= size <= MOST_BYTES:
        usual.free(context, memory, size)
        return
    while kept_count == MOST_BLOCKS or kept_bytes + size > MOST_BYTES:
        release_oldest()
    kept[kept_count] = Block(memory, size)
    kept_count += 1
    kept_bytes += size


strcpy(recycler.name, "fastadafactor")
recycler.allocator.malloc, recycler.allocator.free = allocate, keep
cdef object recycling_handler = PyCapsule_New(&recycler, "mem_handler", NULL)


def call(function, argument):
    """`function(argument)`, whose arrays are recycled unless the caller has chosen an allocator."""
    if PyDataMem_GetHandler() is not default_handler:
        return function(argument)
    PyDataMem_SetHandler(recycling_handler)
    try:
        return function(argument)
    finally:
        PyDataMem_SetHandler(default_handler)


def release():
    """Frees the blocks that are kept, and returns their size in bytes."""
    cdef size_t released = 0
    while kept_count:
        released += release_oldest()
    return released
