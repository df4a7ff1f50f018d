cdef extern from "crowding.h" nogil:
    void team_starts()
    void member_starts()
    bint faster_alone(Py_ssize_t elements)
