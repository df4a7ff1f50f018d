# Each thread's buffers. The last two are for work that ends before it calls anything else.
from vec cimport vec


cdef extern from "tiles.h" nogil:
    enum: TILE
    vec* thread_tile(int number)
