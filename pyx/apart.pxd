# A .pxd file holds only inline functions, and vec.h forces those inline. `apart(function, a, b)` is `function(a, b)`
# compiled once, for a large function with several callers. For one with a result, declare the macro again:
#
#     cdef extern from "apart.h" nogil:
#         double double_apart "apart"(...)

cdef extern from "apart.h" nogil:
    void apart(...)
