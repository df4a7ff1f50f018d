"""A fused function does what the plain one does, whatever it is made of."""

import copy
import dataclasses
import gc
import math
import mmap
import pickle
import sys
import threading
import tracemalloc
import weakref
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import fastadafactor as fa

from .formulas import (
    adam,
    adam_in_place,
    assert_alike,
    check,
    gelu,
    lamb,
    layer,
    layer_norm,
    rules_in,
    state,
    with_a_rule,
)
from .support import bfloat16, normal, unaligned

pytestmark = pytest.mark.usefixtures("always_fused")

SIZES = [(4, 4), (300, 300)]  # on one thread and on several
Pair = namedtuple("Pair", "first second")
GLOBALS = {}


def program(body, parameters="x, y", **names):
    space = {"np": np, "math": math, "fa": fa, "copy": copy, "pickle": pickle, "deque": deque, "Pair": Pair, **names}
    exec(f"def function({parameters}):\n " + body.replace("; ", "\n "), space)
    return with_a_rule(space["function"])


def two(shape=(4, 4)):
    return normal(shape), normal(shape, seed=1)


BODIES = [
    # Updates in place.
    "a = x * 2; x += 1; return a, x * 2",
    "a = x * 2; x[0] = 5; x[:, 1] *= y[1]; return a, x + y",
    "a = x * y; x *= y; x *= x; return a, x",
    "a = x + y; b = x + y; a += 1; return a, b, x + y",
    "a = x * 2; b = a; b -= y; return a",
    "a = x - y; x[...] = y; y[:] = a; a += 1; return a",
    "a = x + 1; x[...] = a; x *= 2; y[...] = x; y += 1; return a",
    "np.multiply(x, y, out=y); np.sqrt(abs(y), x); np.add(x, 1, out=x, where=y > 0)",
    "out = np.empty(x.shape, 'f4'); np.add(x, y, out=out); out += x; x += 1; return out",
    "a = x + 1; x += y.astype(float); x **= 2; x //= 2; x @= np.eye(len(x), dtype='f4'); return a",
    "a = x + 1; x.fill(2); y.sort(); np.copyto(x, y); np.add.at(x, [0, 0], 1); return a, x * y",
    "a = x + 1; np.random.default_rng(0).shuffle(x); return a, x + 1",
    "a = x + 1; np.random.default_rng(0).random(dtype='f4', out=x); return a, x + 1",
    "r = np.random.default_rng(0); return r.permutation(x), r.choice(x * 2), r.normal(x, abs(y))",
    "a = x + 1; x.shape = (-1,); return a, x + 1, x.ndim",
    "s = x.sum(); t = s; t += 1; return s, t",
    # Views and aliases.
    "v = x[1:]; a = v * 2; x *= 3; b = v * 2; v += 1; return a, b, x * 1",
    "a = x * 2; v = a.T; a += 1; b = v + 0; v[0] = 9; return a + 1, b",
    "r = np.asarray(x); a = x * 2; r += 1; b = x * 2; x += 1; return a, b, r * 2",
    "r = x.view(np.int32); a = x * 2; r[0] = 0; return a, x * 2",
    "f = x.flat; a = x * 2; f[0] = 7; return a, x * 2",
    "v = x[:1]; r = np.asarray(v).base; a = x + 1; r[...] = 0; return a",
    "m = np.ma.masked_less(x, 0, copy=False); a = x + 1; m += 1; return a, (m * y).filled(0)",
    "a = x + 1; fill = x.fill; b = x + 2; fill(0); return a, b",
    "l, r = np.split(x, 2); a = l + r; l += r; return a, x * 1",
    "a = x * 1; [row.__imul__(2) for row in x]; return a, x",
    "a = x + 1; np.lib.stride_tricks.as_strided(x)[0] = 3; return a, x + 1",
    # Captured arrays.
    "c = np.ones(x.shape, 'f4'); a = x + c; c += 1; b = x + c; c[0] = 0; return a, b",
    "c = np.array(2, 'f4'); a = x * c; c[()] = 3; return a, x * c",
    "c = [1.0] * len(x); a = x * c; c[0] = 3.0; return a",
    "r = np.random.default_rng(0); return x + r.normal(size=x.shape), x * r.random(), x * r.random()",
    # Branches and conversions.
    "a = x * y; return a + 1 if a.sum() > 0 else a - 1",
    "return float(x.mean()), int(x.sum()), round(x.max(), 2), f'{x.mean():.2f}', str(x * 2), repr(y.std())",
    "return (x * 2).tolist(), x.sum().item(), {x.sum(): 1}[x.sum()], 0.5 in x, len(x), bytes(x) == x.tobytes()",
    "return np.array([x.sum(), y.mean()]), np.array([x, y]), max(x.sum(), y.sum()), sum(x), np.ones(2, 'f4') * x.sum()",
    "return isinstance(x + 1, np.ndarray), np.isscalar(x), np.isscalar(x.sum()), isinstance(x.sum(), np.float32)",
    "return isinstance(x.astype(float).sum(), float), np.iterable(x.sum()), np.iterable(x), hasattr(x, 'mask')",
    "return type(x), type(x.sum()), np.asarray(x) is x",
    "return x.shape, x.dtype, x.size, x.nbytes, (x.T * 2).strides, np.shape(x), np.ndim(x), np.result_type(x, 1)",
    "a = copy.copy(x); b = copy.deepcopy([x]); c = pickle.loads(pickle.dumps(x * 2)); x += 1; return a, b, c",
    # Types.
    "return x * np.float64(2), x * 2, x * True, x.astype('f2') * 0.1, x * 1j, x + np.arange(len(x)), 2 ** x, x % 2",
    "return x.astype(int) // 2, (x > 0) & (y > 0), x == y, x == None, divmod(x, 2), -x, +x, x * 2**70",
    "return x.sum(dtype=float), x.mean((0, 1), keepdims=True), x.var(0, ddof=1), x.sum(()), x.std(np.int64(1))",
    "return x.T + 1, x.T * y, x.T.astype('f2'), x[::2] * 2, x[:0] + 1, x[0, 0] * y, x.T.sum(0), x @ y, x[0] @ y",
    "a = x.astype('f4', copy=False); a += 1; b = x.astype('f4'); b += 1; return x.astype('f4', order='F')",
    # The rest of NumPy.
    "return np.where(x > 0, x, y * 2), np.clip(x * 2, 0, 1), np.concatenate([x + 1, y]), np.stack(deque([x, y]))",
    "return np.block([[x, y * 2]]), np.einsum('ij,jk', x, y), np.zeros_like(x), np.zeros(2, like=x), np.modf(x)",
    "return np.linalg.norm(x * 2), np.linalg.qr(x)[1], np.apply_along_axis(np.sum, 0, x), np.maximum.reduce(x)",
    "return np.ones(x.shape)[x > 0], np.matrix(np.eye(len(x))) * x, x * np.ma.ones(x.shape), np.add.outer(x[0], y[0])",
    "return {'a': [x + 1, (y * 2, None)], 'b': Pair(x * 2, x.sum())}",
    "a = x + 1; x.T[0] += 1; x.real *= 2; x.flat[1] = 3; np.fill_diagonal(y, 0); return a, x + y",
    "s = x.sum(); r = np.zeros(3, 'f4'); r[0] = s; r += s; return r, s.astype(int), s[None], np.full(3, s), s // 1",
    # The library's own functions.
    "a = x + 1; fa.ops.assign_sub(x, y * 2); return a, x + 1, fa.ops.gelu(x), fa.ops.reduce_sum(x * 2, 0)",
    "a = y + 1; fa.ops.relu(x, out=y); fa.ops.glu(x); fa.ops.prelu(x, y[0]); return a, fa.ops.relu_mask(x)",
    "g = y[0]; s = fa.ops.layer_norm(x, g, g, -1, -1, 0.1, x, True); return fa.ops.layer_norm_grad(y, x, g, *s[1:])",
    "a = x + 1; fa.Adafactor([x]).step([y * 2]); fa.AdamW({'x': x}).step({'x': y}); return a, x + 1",
]


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_programs(body, shape):
    check(program(body), lambda: two(shape))


FORMULAS = [
    "a = x * 2; b = x * 2; b += 1; x[...] = b; y[:] = x; x -= a; return a, b, x, y",
    "np.multiply(x, y, out=y); x **= 2; x @= y; return -x",
    "a = x + y; b = x + y; return a.T, b.reshape(-1), a[1:, ::2], x[0], np.expand_dims(y, 0), y[0, 0], x.T @ y",
    "return np.where(x > 0, x, y), np.clip(x, 0, None), np.linalg.norm(x), np.zeros_like(y), x.max(0), y.var(ddof=1)",
    "return x.astype('f2'), np.asarray(x), np.float64(y), x.astype(y.dtype, copy=False), x.ndim, x.size, len(x)",
    "for i, a in enumerate([x, y]): a *= i + 2; return [a * k for a, k in zip((x, y), range(2))], {'x': x, 1: None}",
    "k = max(x.shape) / 3; return (lambda a, *, b=2: a * k + b)(x) * math.sqrt(k), +y, [*x.shape], f'{len(x):3}'",
    "assert x.shape == y.shape, f'{x.shape}'; z = None; return x if z is None else z, y is not None",
]


@pytest.mark.parametrize("body", FORMULAS)
def test_what_is_documented_as_a_formula_is_traced(body):
    assert check(program(body), two) == "RaiseReductionPrecision"


@pytest.mark.parametrize(
    "line",
    [
        "x is y",
        "x is (y if len(x) else None)",
        "id(x) == id(y)",
        "type(x).__name__",
        "x.__class__",
        "'{0.__class__}'.format(x)",
        "'%s' % x",
        "f'{k}'",
        "k in (1, k)",
        "(k,) == (math.nan,)",
        "x.base",
        "x.flags.c_contiguous",
        "isinstance(k, float)",
        "(lambda: 0).__globals__['np']",
        "[a.gi_frame for a in [(x for _ in 'a')]][0].f_locals['x']",
        "x.sum.__name__",
    ],
)
def test_code_that_could_tell_a_stand_in_runs_as_it_is(line):
    x = normal(4)
    assert check(program(f"return {line}", "x, y, k"), lambda: (x, x), k=math.nan) == "none"


def test_a_16_bit_maximum_less_its_mean():
    result = fa.fuse(lambda x: x.max() - x.mean())(np.array([1, 2, 3], bfloat16))
    assert (type(result), result) == (bfloat16, 1)


def test_a_call_of_layer_norm_leaves_its_input_alone():
    x, gamma, beta = layer()
    result = fa.fuse(lambda x: fa.ops.layer_norm(x, gamma, beta, epsilon=1e-5))(x)
    assert_alike((result, x), (layer_norm(*layer()), layer()[0]))


@pytest.mark.parametrize("path", ["self.helper", "module.helper"])
def test_state_keyed_by_id_stays_with_its_parameter(path):
    class Optimizer:
        def helper(self, p):
            return momenta.setdefault(id(p), np.zeros_like(p))

    momenta, module = {}, ModuleType("module")
    module.helper = Optimizer().helper
    step = fa.fuse(program(f"m = {path}(p); m *= 0.5; m += g; p -= m", "self, p, g", module=module))
    params = [np.zeros(3, np.float32) for _ in range(3)]
    for _ in range(2):
        for gradient, p in enumerate(params):
            step(Optimizer(), p, np.full_like(p, gradient))
    assert [p[0] for p in params] == [0, -2.5, -5]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("return p + np.ones(7)", ValueError),
        ("return p / 0", RuntimeWarning),
        ("p / 0", RuntimeWarning),
        ("return p * (1 / k)", ZeroDivisionError),
        ("return p.astype(int) ** (k - 1)", ValueError),
        ("raise KeyError", KeyError),
    ],
)
def test_an_update_before_a_step_that_raises_lands_once(line, error):
    fused, p = fa.fuse(program(f"p[...] = p - 0.5; {line}", "p, k")), np.full(3, 4, np.float32)
    for expected in (3.5, 3):
        with pytest.raises(error) as caught:
            fused(p, 0)
        assert p.tolist() == [expected] * 3 and caught.value.__context__ is None


def test_many_borrowed_arguments_take_linear_work():
    def step(*arrays):
        for start in range(0, len(arrays), 4):
            adam_in_place(*arrays[start : start + 4])

    def borrowed(count):  # as from `tensor.numpy()`, each has a base that is no array
        return [np.frombuffer(bytearray(array), np.float32) for _ in range(count // 4) for array in state(3)]

    def work(count):
        fused, ours, theirs = fa.fuse(step), borrowed(count), borrowed(count)
        calls = [calls_made(partial(fused, *ours)) for _ in range(2)]
        step(*theirs), step(*theirs)
        assert_alike(ours[-8:], theirs[-8:])
        return np.array(calls)

    assert rules_in(fa.fuse(step).explain(*borrowed(8))) == "AdamApplyOne"
    assert (work(1600) < 11 * work(160)).all()


def test_a_file_that_is_mapped_twice(tmp_path):
    (tmp_path / "ones").write_bytes(np.ones(4, np.float32))
    with open(tmp_path / "ones", "r+b") as file:
        x, y = (np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32) for _ in range(2))
    assert fa.fuse(program("x += 1; return y * 2"))(x, y).tolist() == [4] * 4


class Rates:
    b1, decays = 0.9, False

    def __init__(self):
        self.lr, self.options = 0.1, {"b2": [0.99]}

    def update(self, g, m, v, p):
        if self.decays:
            g = g + 0.1 * p
        return adam(g, m, v, p, self.lr, self.b1, self.options["b2"][0])

    fused = fa.fuse(update)


def test_a_method_reads_its_rates_from_self_on_every_call(monkeypatch):
    rates = Rates()
    Rates.fused.cache_clear()
    for step in range(1, 6):
        rates.lr, rates.options["b2"][0] = 0.1 / step, 1 - 0.1 / step
        monkeypatch.setattr(Rates, "b1", 1 / step)
        assert_alike(rates.fused(*state()), rates.update(*state()))
    assert Rates.fused.cache_info() == (4, 1, 1)
    for name, value in [("decays", True), ("lr", np.float32(0.5)), ("lr", 1)]:
        setattr(rates, name, value)
        assert_alike(rates.fused(*state()), rates.update(*state()))
        assert rules_in(rates.fused.explain(*state())) == "AdamApplyOne"
    assert check(lambda *arrays: rates.fused(*arrays), state) == "AdamApplyOne"


@pytest.mark.parametrize("hook", ["lr", "__getattribute__"])
def test_an_attribute_that_runs_code_runs_it_once_a_call(hook):
    class Counting(Rates):
        pass

    def read(self, name="lr"):
        return next(lrs) if name == "lr" else object.__getattribute__(self, name)

    rates, lrs = Counting(), iter([0.5, 0.25])
    rates.fused(*state())
    setattr(Counting, hook, property(read) if hook == "lr" else read)
    for lr in (0.5, 0.25):
        assert_alike(rates.fused(*state()), adam(*state(), lr=lr))


def test_helpers_defaults_and_modules_may_change():
    def helper(x, k=2.0, *, shift=0.0):
        return x * k + shift

    module = ModuleType("module")
    module.helper, module.finish = helper, np.tanh
    function = program("return module.finish(module.helper(x))", "x", module=module)
    fused = fa.fuse(function)
    changes = [(helper, "__defaults__", (3.0,)), (helper, "__kwdefaults__", {"shift": 1}), (module, "finish", np.sin)]
    changes += [(helper, "__code__", (lambda x, k, *, shift: x - k).__code__), (module, "helper", partial(helper, k=7))]
    for change in [(module, "unused", 0), *changes]:
        setattr(*change)
        assert_alike(fused(normal(4)), function(normal(4)))
    assert rules_in(fused.explain(normal(4))) != "none"


def test_numbers_that_steer_the_code_are_checked_on_every_call():
    function = program(
        "for _ in range(n + (n == 2)): x = x * 2; return x.max(n % 2) if n > 3 else x[n], n == 1", "x, n"
    )
    fused = fa.fuse(function)
    for n in [*range(40), *range(40)]:
        assert_alike(fused(two()[0], n), function(two()[0], n))
    assert fused.cache_info().plans == 32
    assert "32 plans" in fused.explain(two()[0], 39)


def test_a_number_that_was_compared_is_still_checked_as_an_axis():
    fused = fa.fuse(program("return n == 0, x.max(n)", "x, n"))
    for n in (0, 1):
        assert_alike(fused(two()[0], n), (n == 0, two()[0].max(n)))


def test_a_view_of_a_formula_s_step_shares_its_memory():
    def update(g, m, v, p):
        m = 0.9 * m + 0.1 * g
        view = m.T
        return view, m, p - 0.1 * m / (np.sqrt(0.9 * v + 0.1 * g * g) + 0.1)

    view, m, _ = fa.fuse(update)(*state())
    assert view.base is m


def aliased(kind, shape):
    x = normal(shape)
    views = {"same": x, "view": x[:], "transposed": x.T, "reversed": x[::-1], "bits": x.view(np.int32), "list": [x]}
    return x, np.frombuffer(x.data, "f4").reshape(shape) if kind == "buffer" else views[kind]


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("kind", ["same", "view", "transposed", "reversed", "bits", "list", "buffer"])
def test_aliased_arguments(kind, shape):
    function = program("a = x * 2; y[0] *= 0; b = x * 2; x += 1; return a, b, y[0] * 1, np.multiply(y, 2)")
    check(function, lambda: aliased(kind, shape))


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


ROUTES = {
    "global": lambda array: (array, "route"),
    "base": lambda array: (array[:1], "route.base"),
    "dict": lambda array: ({"a": [array]}, "route['a'][0]"),
    "attribute": lambda array: (SimpleNamespace(inner=Slotted(array)), "route.inner.value"),
    "class": lambda array: (type("Holder", (), {"array": array})(), "route.array"),
    "helper": lambda array: (lambda: array, "route()"),
    "weak": lambda array: (weakref.ref(array), "route()"),
    "context": lambda array: (variable := ContextVar("array"), variable.set(array) and "route.get()"),
    "memoryview": lambda array: (array.data, "np.asarray(route)"),
    "far": lambda array: ([array, *([] for _ in range(9999))], "route[0]"),
    "by name": lambda array: (array, "globals()['route']"),
    "import": lambda array: (GLOBALS.update(a=array), f"__import__('sys').modules['{__name__}'].GLOBALS['a']"),
    "module": lambda array: (GLOBALS.update(a=array) or sys.modules[__name__], "route.GLOBALS['a']"),
}


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("route", ROUTES)
def test_an_argument_that_is_also_reached_another_way(route, shape):
    x, before = normal(shape), normal(shape)
    holder, path = ROUTES[route](x)
    function = program(f"a = x * 2; {path}[...] = 1; b = x * 2; x += 2; return a, b, {path} * 2", "x", route=holder)
    assert_alike(fa.fuse(function)(x), (before * 2, np.full_like(x, 2), np.full_like(x, 6)))


def test_an_argument_whose_buffer_is_written():
    buffer = bytearray(np.ones(4, np.float32))
    function = program("a = x * 2; buffer[:] = bytes(16); return a, x * 2", "x", buffer=buffer)
    assert_alike(fa.fuse(function)(np.frombuffer(buffer, np.float32)), (np.full(4, 2, "f4"), np.zeros(4, "f4")))


def test_changing_scalars_are_neither_baked_in_nor_planned_again():
    fused, fused_lamb = fa.fuse(adam), fa.fuse(lamb)
    for step in range(1, 30):
        assert_alike(fused(*state(), lr=0.9 / step), adam(*state(), lr=0.9 / step))
        assert_alike(fused_lamb(*state(), t=step, eps=step % 2 / 10), lamb(*state(), t=step, eps=step % 2 / 10))
    assert fused.cache_info() == fused_lamb.cache_info() == (28, 1, 1)


def test_closures_and_globals_may_change():
    scale, offset = 2.0, np.zeros(4, np.float32)
    fused = fa.fuse(lambda x: np.add(x * scale, offset) + GLOBALS["shift"])
    for scale in (2.0, 3.0, np.float64(4), normal(4)):
        GLOBALS["shift"], offset = float(offset[0]), offset + 1
        assert_alike(fused(normal(4)), normal(4) * scale + offset + GLOBALS["shift"])


def test_the_cache_is_bounded_and_keeps_no_array():
    fused = fa.fuse(gelu)
    for size in range(1, 200):
        x = normal(size)
        references = weakref.ref(x), weakref.ref(fused(x))
    assert fused.cache_info().plans == 128
    gc.disable()
    del x
    freed = [reference() is None for reference in references]
    gc.enable()
    assert all(freed)


def test_results_have_the_identity_that_they_would_have():
    x, y = two()
    same, updated, a, also_a, b, view = fa.fuse(program("y += 1; a = x + y; return x, y, a, a, x + y, x[1:]"))(x, y)
    assert same is x and updated is y and a is also_a and view.base is x
    assert not np.shares_memory(a, b)


def test_values_that_escape_become_real_arrays():
    history, box, slotted, table, cell = [0] * 5000, SimpleNamespace(), Slotted(None), {}, None

    @fa.fuse
    def step(x, more):
        nonlocal cell
        box.a = slotted.value = table["a"] = GLOBALS["a"] = cell = more["a"] = x + 1
        history.append({"loss": ((x * 0).sum(), x + 1)})
        return Slotted([x + 1]), lambda: x

    x, more = normal(4), {}
    result, closure = step(x, more)
    for value in (box.a, slotted.value, table["a"], GLOBALS["a"], cell, more["a"], result.value[0]):
        assert_alike(value, x + 1)
    assert_alike(history[-1], {"loss": (np.float32(0), x + 1)})
    assert closure() is x


def test_a_result_kept_in_a_class_is_an_array():
    class Holder:
        pass

    def keep(x):
        Holder.kept = np.add(x, 1)

    x = normal(4)
    fa.fuse(keep)(x)
    expected = x + 1
    x[...] = 0
    assert_alike(Holder.kept * 2, expected * 2)
    assert_alike(fa.fuse(lambda a: np.add(a, Holder.kept))(Holder.kept), expected * 2)


def test_updates_before_an_exception_land():
    x, y = two()
    with pytest.raises(KeyError):
        fa.fuse(program("x *= 2; raise KeyError"))(x, y)
    assert_alike(x, two()[0] * 2)


@pytest.mark.parametrize(
    "line",
    [
        "x + np.ones(3)",
        "x.sum(2)",
        "x.sum((0, 0))",
        "x & y",
        "x + 'a'",
        "x * 10**400",
        "x @ np.ones((3, 3))",
        "bool(x)",
        "hash(x)",
        "x.nothing",
        "x.astype('nothing')",
        "x.__iadd__(1j)",
        "x[0].__iadd__(y)",
        "np.broadcast_to(x, x.shape).__iadd__(1)",
        "np.add(x, y, out=x.astype(int))",
    ],
)
def test_errors_are_raised_where_numpy_raises_them(line):
    function = program(f"x += 1; try: {line}; except Exception as error: return error.__class__, x * 2")
    assert function(*two()) is not None
    check(function, two)


def test_a_read_only_argument_is_not_updated():
    x = normal(4)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fa.fuse(program("x += 1"))(x, None)


def test_errstate_applies_to_the_operations_within_it():
    check(program("with np.errstate(all='ignore'): a = x / 0; return a"), two)
    catching = "try:;  with np.errstate(divide='raise'): a = x / 0; except FloatingPointError: a = y * 2; return a"
    check(program(catching), two)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        fa.fuse(program("a = x / 0; with np.errstate(all='ignore'): return a + 1"))(*two())


def test_errstate_around_the_call_applies_to_a_formula():
    g, m, v, p = state()
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        fa.fuse(adam)(np.full_like(g, 1e-30), m, v, p)


def test_a_warning_that_is_an_error_comes_from_its_own_line():
    with pytest.raises(RuntimeWarning, match="divide by zero"):
        fa.fuse(program("a = x / 0; try: a.max(); except RuntimeWarning: pass; return a"))(*two())


def test_code_that_needs_a_real_array_gets_one():
    check(program("return np.ndarray.sum(x)"), two)


@pytest.mark.parametrize(
    "convert", [unaligned, np.asfortranarray, lambda a: a.astype(">f4"), np.ma.array, np.ndarray.tolist]
)
def test_inputs_as_users_have_them(convert):
    check(adam, lambda: [*state()[:3], convert(state()[3])])
    check(layer_norm, lambda: [layer()[0], *map(convert, layer()[1:])])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_empty_and_0d_arguments(shape):
    check(adam_in_place, lambda: [np.array(array) for array in state(shape)])


def test_tuples_keywords_methods_and_pickles():
    class Layer:
        gamma, beta = layer()[1:]

        @fa.fuse
        def forward(self, x):
            """Normalises."""
            return layer_norm(x, self.gamma, self.beta)

    assert_alike(Layer().forward(x=layer()[0]), layer_norm(*layer()))
    assert rules_in(Layer().forward.explain(layer()[0])) == "LayerNorm"
    assert (Layer.forward.__name__, Layer.forward.__doc__) == ("forward", "Normalises.")
    assert (
        check(lambda g, rest: adam(g, *rest[0], rest[1]), lambda: (state()[0], (Pair(*state()[1:3]), state()[3])))
        == "AdamApplyOne"
    )
    assert pickle.loads(pickle.dumps(double)) is double


@fa.fuse
def double(x):
    return np.add(x, x)


def test_nested_calls():
    inner = fa.fuse(gelu)
    assert check(lambda x, y: inner(double(x)), two) == "Gelu"

    def outer(x, y):
        a = x + 1

        def update(z):
            b = z * a
            np.add(a, z, out=a)
            return b

        return fa.fuse(update)(np.asarray(a)), a * 2

    check(outer, two)


def test_a_function_to_which_no_rule_applies_is_traced_once():
    fused = fa.fuse(lambda x, y: 2 * x + y)
    for _ in range(3):
        assert_alike(fused(*two()), 2 * two()[0] + two()[1])
    assert fused.cache_info() == (2, 1, 1)
    fused.cache_clear()
    assert fused.cache_info() == (0, 0, 0)


def test_generators_run_as_they_are():
    fused = fa.fuse(program("yield x + y"))
    assert_alike(list(fused(*two())), [sum(two())])
    assert "runs as it is" in fused.explain(*two())


def test_threads_may_share_a_function_or_its_values():
    fused, barrier = fa.fuse(adam), threading.Barrier(4)

    def work(size):
        barrier.wait()
        for _ in range(50):
            assert_alike(fused(*state(size)), adam(*state(size)))

    def fan_out(x, y):
        return list(pool.map(lambda k: (x * k + y).max() + x, range(200)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 3, 4, 5000]))
        check(fan_out, two)


def test_explain_leaves_its_arguments_alone_and_gives_reasons():
    arrays = state()
    assert "AdamApplyOne(" in fa.fuse(adam_in_place).explain(*arrays)
    assert_alike(arrays, state())
    assert "it calls `np.cumsum`" in fa.fuse(program("return np.cumsum(x + y)")).explain(*two())
    assert "`type`" in fa.fuse(program("return type(x)")).explain(*two())
    assert "`x`, of type MaskedArray" in fa.fuse(program("return x * 2")).explain(np.ma.ones(3), None)
    assert "STORE_ATTR(t)" in fa.fuse(program("x.t += 1")).explain(SimpleNamespace(t=0), None)
    assert "overlap" in fa.fuse(adam_in_place).explain(*arrays[:3], arrays[1])


def test_the_passes_on_their_own():
    graph = fa.graph.trace(lambda x: gelu(x).sum(0).astype(np.float32), normal((9, 4), np.float16))
    rewritten = fa.graph.raise_reduction_precision(fa.graph.fuse_patterns(graph))
    assert [node.op.name for node in rewritten.nodes if node.operands] == ["Gelu", "result", "reduce_sum"]
    np.testing.assert_allclose(fa.graph.execute(rewritten), fa.graph.execute(graph), atol=0.01)
    in_place = fa.graph.trace(lambda x, y: (np.add(x, y, out=x), y * 2)[1], *two())
    for _ in range(2):
        assert_alike(fa.graph.execute(in_place), [two()[1] * 2, sum(two())])
    with pytest.raises(ValueError, match="not one graph, since it branches"):
        fa.graph.trace(lambda x: x if x.sum() > 0 else -x, normal(3))


def chain(x, length):
    for _ in range(length // 2):
        x = np.sqrt(x) + 1
    return x


def calls_made(function):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_long_chain_takes_linear_work():
    def work(length):
        fused, x = fa.fuse(lambda x: gelu(chain(x, length))), np.ones(3, np.float32)
        calls = calls_made(partial(fused, x))
        assert_alike(fused(x), gelu(chain(x, length)))
        return calls

    assert work(3000) < 11 * work(300)


@pytest.mark.parametrize(
    "body", ["for _ in range(50): x = np.sin(x) * x + 1", "for _ in range(300): x = x + np.ones(y)"]
)
def test_memory_does_not_grow_with_the_chain(body):
    x, fused = np.ones(30_000 if "ones" in body else 3_000_000), fa.fuse(program(f"{body}; return x"))
    tracemalloc.start()
    fused(x, x.size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < max(2.2 * x.nbytes, 2e7)
