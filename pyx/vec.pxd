# Cython takes `vec` for a float, so + - * / work on it. Constants need `splat`; compare with `less`.

cdef extern from "storage.h" nogil:
    enum: LANES
    ctypedef float vec
    ctypedef int ivec

    vec splat(float x)
    ivec less(vec a, vec b)
    vec where(ivec mask, vec a, vec b)
    vec first_lanes(Py_ssize_t count, vec a, vec b)
    vec in_register(vec a)
    vec vabs(vec a)
    vec vmin(vec a, vec b)
    vec vmax(vec a, vec b)
    vec vsqrt(vec a)
    vec vrsqrt(vec a)
    vec unless_equal(vec fresh, vec old)
    void splat_each(vec* values, bint* nonzero, const double* source, int count)
    vec madd(vec a, vec b, vec c)
    float sum_lanes(vec a)
    float max_lanes(vec a)
    void prefetch(const void* address)
    void prefetch_far(const void* address)

    char* element(const void* base, int dtype, Py_ssize_t index)
    vec load(const void* base, int dtype, Py_ssize_t index, Py_ssize_t count)
    void store(void* base, int dtype, Py_ssize_t index, Py_ssize_t count, vec x)
    float largest_finite(int dtype)
