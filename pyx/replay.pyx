"""What `fa.fuse` does on every call to pick a plan. None of the checks runs a user's code. Built once."""
cimport numpy as cnp
from cpython.object cimport PyObject, PyObject_GenericGetAttr, PyTypeObject
from extents cimport Extent, strided_extent
from libc.math cimport fabs
from libc.stdlib cimport llabs

from collections import namedtuple
from mmap import mmap
from threading import Lock
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace

cnp.import_array()

cdef extern from "Python.h":
    PyObject* _PyType_Lookup(PyTypeObject* kind, object name)
    object PyObject_Vectorcall(object function, PyObject** operands, size_t count, PyObject* keywords)

cdef enum:
    MOST_PLANS = 128
    SMALL_CALL = 1 << 18  # elements below which a trace takes longer than plain NumPy
    TURNOVER = 256  # small calls that find the cache full, for each one that is traced

MOST_VARIANTS = 32  # for one set of shapes; a function that needs more would spend its time on tracing
cdef double LARGEST_SCALAR = 1e9


class Unknown:
    """The result of a read that would run code, or that finds nothing."""


cdef object UNKNOWN = Unknown()
cdef tuple PLAIN_LOOKUPS = tuple(kind.__getattribute__ for kind in (object, tuple, ModuleType, SimpleNamespace))
cdef tuple PLAIN_DESCRIPTORS = (FunctionType, MemberDescriptorType, type(namedtuple("Named", "field").field))


cdef object find(object kind, str name):
    cdef PyObject* found = _PyType_Lookup(<PyTypeObject*>kind, name)
    return UNKNOWN if found == NULL else <object>found


cdef bint is_among(object value, tuple choices):
    for choice in choices:
        if value is choice:
            return True
    return False


def class_attribute(value, str name):
    """What `value`'s class or one of its bases holds under that name, unbound."""
    return find(type(value), name)


def plain_attribute(value, str name, wrapper):
    """`value.name`, if it is stored data or a method. The class `wrapper` binds as a function does."""
    cdef bint is_class = type(value) is type
    if not is_class and not is_among(find(type(value), "__getattribute__"), PLAIN_LOOKUPS):
        return UNKNOWN
    held = find(value if is_class else type(value), name)
    if type(held) is classmethod:  # before Python 3.13, it binds what it wraps
        held = held.__func__
    kind = type(held)
    if not (find(kind, "__get__") is UNKNOWN or is_among(kind, PLAIN_DESCRIPTORS) or kind is staticmethod
            or kind is wrapper):
        return UNKNOWN
    try:
        return getattr(value, name) if is_class else PyObject_GenericGetAttr(value, name)
    except AttributeError:
        return UNKNOWN


def plain_global(function, str name):
    for space in (function.__globals__, function.__builtins__):
        if type(space) is not dict:
            break
        if name in <dict>space:
            return (<dict>space)[name]
    return UNKNOWN


def closure_variable(function, Py_ssize_t index):
    return function.__closure__[index].cell_contents


cpdef bint is_c_order(cnp.ndarray array):
    """Whether each axis strides over all of the later ones. Then no elements overlap, and results are C-contiguous."""
    cdef Py_ssize_t extent = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in reversed(range(array.ndim)):
        if array.shape[axis] > 1:
            if llabs(array.strides[axis]) < extent:
                return False
            extent += (array.shape[axis] - 1) * llabs(array.strides[axis])
    return True


cdef bint has_type(object value, tuple wanted):
    if type(value) is not cnp.ndarray:
        return False
    cdef cnp.ndarray array = value
    cdef tuple shape = <tuple>wanted[0]
    cdef cnp.dtype dtype = <cnp.dtype>wanted[1]
    cdef int axis
    if array.ndim != len(shape) or cnp.PyArray_TYPE(array) != dtype.type_num or is_c_order(array) != <bint>wanted[2]:
        return False
    for axis in range(array.ndim):
        if array.shape[axis] != <Py_ssize_t>shape[axis]:
            return False
    return array.descr is dtype or array.descr == dtype


cdef object shapes_hash(tuple args, dict kwargs):
    """A hash of the shapes and dtypes of the arrays among a call's arguments."""
    cdef size_t result = len(args)
    cdef int axis
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is cnp.ndarray:
            result = result * 1000003 + cnp.PyArray_TYPE(value)
            for axis in range((<cnp.ndarray>value).ndim):
                result = result * 1000003 + (<cnp.ndarray>value).shape[axis]
    return result


cdef object call(object function, tuple slots, list values):
    cdef PyObject* operands[3]
    cdef Py_ssize_t count = len(slots), i
    if count > 3:
        return function(*[values[<Py_ssize_t>slot] for slot in slots])
    for i in range(count):
        operands[i] = <PyObject*>values[<Py_ssize_t>slots[i]]
    return PyObject_Vectorcall(function, operands, count, NULL)


cpdef list run(list steps, list slots, tuple args, dict kwargs):
    """A copy of the slots, filled by the steps, or None at the first result that is not as expected.

    The first two slots take the call's arguments. A step is a function, its operands' slots, its result's slot and what
    is expected: a class, an array's type, True for the result True, or False for an exception, which ends the steps.
    """
    cdef list values = slots[:]
    cdef tuple step
    values[0], values[1] = args, kwargs
    for step in steps:
        function, operands, target, expected = step
        try:
            result = call(function, operands, values)
        except Exception:
            return values if expected is False else None
        if expected is True:
            if result is not True:
                return None
        elif not (type(result) is expected or (isinstance(expected, tuple) and has_type(result, <tuple>expected))):
            return None
        values[<Py_ssize_t>target] = result
    return values


cdef bint is_small(tuple args, dict kwargs):
    """Whether the arrays among a call's arguments are small, and none has 16 bits, whose sums would need a plan."""
    cdef Py_ssize_t size = 0
    for value in (*args, *kwargs.values()):
        if type(value) is cnp.ndarray:
            size += SMALL_CALL if cnp.PyArray_ITEMSIZE(value) == 2 else cnp.PyArray_SIZE(value)
    return size < SMALL_CALL


cdef class Plans:
    """A function's plans, oldest first, by the shapes of its arguments."""

    cdef dict by_shapes
    cdef object lock
    cdef readonly Py_ssize_t hits, misses, count
    cdef Py_ssize_t turned_away
    cdef bint widens

    def __cinit__(self):
        self.by_shapes, self.lock = {}, Lock()

    cdef tuple variants(self, tuple args, dict kwargs):
        return self.by_shapes.get(shapes_hash(args, kwargs), ())

    def is_crowded(self, tuple args, dict kwargs):
        """Whether the call has no plan, and its shapes have no room for another."""
        variants = self.variants(args, kwargs)
        return len(variants) >= MOST_VARIANTS and not any(plan.match(args, kwargs) for plan in variants)

    cdef bint admits(self, tuple args, dict kwargs):
        """Whether to trace a call that has no plan. With more shapes than fit, every call would be such a one."""
        if len(self.variants(args, kwargs)) >= MOST_VARIANTS:
            return False
        if self.count < MOST_PLANS or self.widens or not is_small(args, kwargs):
            return True
        self.turned_away += 1
        return self.turned_away % TURNOVER == 0

    cdef add(self, plan, tuple args, dict kwargs):
        with self.lock:
            self.widens |= plan.widens
            self.by_shapes[shapes_hash(args, kwargs)] = self.variants(args, kwargs) + (plan,)
            self.misses, self.count = self.misses + 1, self.count + 1
            while self.count > MOST_PLANS:
                dropped = self.by_shapes.pop(next(iter(self.by_shapes)))
                self.count -= len(dropped)


cdef class Dispatcher:
    """The call of a fused function. In Python, it would add a tenth to a small formula. A subclass has `_trace`."""

    cdef public object _function
    cdef public Plans _plans

    def __call__(self, *args, **kwargs):
        cdef Plans plans = <Plans?>self._plans
        cdef list values = None
        for plan in plans.variants(args, kwargs):
            values = run(plan.reads, plan.slots, args, kwargs)
            if values is not None:
                plans.hits += 1
                break
        if values is None and plans.admits(args, kwargs):
            plan = self._trace(args, kwargs)
            plans.add(plan, args, kwargs)
            values = plan.match(args, kwargs)
        if values is not None and plan.is_fused:
            try:
                outputs = plan.compute(values)
            except Exception:  # nothing has changed yet, so the function itself can raise the error at its own line
                pass
            else:
                return plan.finish(values, *outputs) if plan.updated else outputs[0]
        return self._function(*args, **kwargs)


def symbol_values(tuple operands, list nodes, list scalars, match):
    """A formula's operands by its symbols, with the scalars as floats; or else why they do not suit its kernel."""
    cdef dict values = {nodes[i]: operands[i] for i in range(len(nodes))}
    cdef double number
    for index in scalars:
        values[index] = number = float(values[index])
        if not abs(number) <= LARGEST_SCALAR:
            return f"it has the scalar {values[index]}"
    for index, constant in match.constants:
        number = constant.value
        if fabs(<double>values[index] - number) > <double>constant.tolerance * fabs(number):
            return f"it has {values[index]:g} in place of {constant.value:g}"
    for first, second in match.equal:
        if values[first] != values[second]:
            return f"it has both {values[first]:g} and {values[second]:g} in place of one scalar"
    return {name: values[index] for name, index in (<dict>match.symbols).items()}


cdef bint is_mapped(object owner):
    while isinstance(owner, cnp.ndarray):
        owner = owner.base
    return isinstance(owner.obj if type(owner) is memoryview else owner, mmap)


def may_update(list values, list slots, list updated):
    """Whether each array in an updated slot is writable, and apart in memory from the arrays in all other slots."""
    cdef list extents = []
    cdef set targets = set(updated)
    cdef cnp.ndarray array
    cdef Extent extent
    cdef size_t low, high, any_end = 0, target_end = 0, mapped = 0
    cdef bint is_target, updates_mapped = False
    for slot in set(slots):
        if type(values[slot]) is cnp.ndarray:
            array, is_target = values[slot], slot in targets
            if is_target and not cnp.PyArray_ISWRITEABLE(array):
                return False
            if is_mapped(array):
                mapped += 1
                updates_mapped |= is_target
            extent = strided_extent(
                array.data, array.itemsize, array.ndim, <Py_ssize_t*>array.shape, <Py_ssize_t*>array.strides
            )
            extents.append((extent.low, extent.high, is_target))
    if updates_mapped and mapped > 1:  # a file can be mapped at two addresses
        return False
    for low, high, is_target in sorted(extents):
        if low < (any_end if is_target else target_end):
            return False
        any_end = max(any_end, high)
        if is_target:
            target_end = high
    return True
