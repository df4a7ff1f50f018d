cdef extern from "atomics.h" nogil:
    enum: PATIENCE
    int atomic_read(int* place)
    void atomic_write(int* place, int value)
    int atomic_add(int* place, int amount)
    bint take_one(int* count)
    void wait_a_turn(int* turns)
