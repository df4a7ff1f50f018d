"""Random programs give the same results, updates, aliasing and errors with and without `fa.fuse`."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastadafactor as fa

from .formulas import adam, adam_in_place, assert_alike, check, gelu, lamb, layer_norm, rules_in, state, with_a_rule
from .support import bfloat16, normal, unaligned

pytestmark = pytest.mark.usefixtures("always_fused")

DTYPES = [np.float32, np.float64, np.float16, bfloat16, np.int32, np.uint8, np.bool_, np.complex64, ">f4"]
LAYOUTS = {
    "dense": lambda x: x,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": unaligned,
    "row": lambda x: x[0],
    "0-d": lambda x: x.reshape(-1)[0, ...],
    "subclass": lambda x: x.view(np.recarray),
}
ALIASES = {"same": lambda x: x, "view": lambda x: x[...], "transposed": lambda x: x.T}


def one_of(*choices):
    return st.sampled_from(choices)


def texts(templates, *parts):
    return st.builds(str.format, st.sampled_from(templates), *parts)


NAMES = one_of(*"abcde")
NUMBERS = one_of("k", "n", "0.5", "2", "0", "(1 - k)", "np.float32(3)", "box.rate")
OPERANDS = st.one_of(NAMES, NAMES, NUMBERS, one_of("captured", "captured[0]", "box.array"))
ARITHMETIC = ["{0} = {1} + {2}", "{0} = {2} * {1}", "{0} = {1} - {2}", "{0} = {1} / {2}", "{0} = {1} * {1}"]
ARITHMETIC += ["{0} = np.maximum({1}, {2})", "{0} = np.where({1} > 0, {0}, {2})", "{0} = {1} ** n", "{0} = -{1}"]
UPDATES = ["{0} += {2}", "{0} *= {2}", "{0}[...] = {1}", "{0}[:] = {1} * {2}", "np.subtract({1}, {2}, out={0})"]
UPDATES += ["captured[...] = {1} + {2}", "{0} = {1}.T; {1} += {2}", "{0} = {1}[::-1]; {0} *= {2}"]
VIEWS = ["{0} = {1}", "{0} = {1}.T", "{0} = {1}[::-1]", "{0} = {1}[n]", "{0} = {1}.reshape(-1).reshape({1}.shape)"]
VIEWS += ["{0} = np.asarray({1})", "{0} = {1}.astype('f4', copy=False)", "{0} = np.float64({1})", "{0} = {1}[None][0]"]
OTHERS = ["{0} = {1} - {1}.max(0)", "{0} = {1}.min(keepdims=True)", "{0} = {1} @ {0}", "{0} = np.copy({1})"]
OTHERS += ["{0} = {1} if k > 1 else {0} * {2}", "for _ in range(n): {0} = {0} + {2}", "{0} = (lambda z: z * {1})({2})"]
RAISING = ["if n == 2: raise KeyError(n)", "{0} = {1} * (1 / n)", "{0}.reshape(7)", "assert k < 1"]
NO_FORMULAS = ["{0}[::-1] = {2}", "{0} = {1} if {1}.max() > 0 else {0}", "box.array = {1}", "{0} = {1} * ({0} is {1})"]
TEMPLATES = 3 * ARITHMETIC + 4 * UPDATES + 2 * VIEWS + 2 * OTHERS + RAISING + NO_FORMULAS
# The usual kinds come often, or hardly any program would be fused.
KINDS = st.tuples(one_of(*[None] * 30, *DTYPES), one_of(*["dense"] * 20, *LAYOUTS, *ALIASES))


class Box:
    rate = 0.25


def program(parameters, lines, returned, **closure):
    body = "".join(f"\n  {line}" for line in [*lines, f"return [{', '.join(returned)}]"])
    space = {"np": np}
    exec(f"def make({', '.join(closure)}):\n def function({parameters}):{body}\n return function", space)
    return space["make"](**closure)


def arrays(dtype, kinds, shape):
    made = []
    for seed, (own_dtype, layout) in enumerate(kinds):
        fresh = abs(normal(shape, seed=seed, scale=3)).astype(own_dtype or dtype)
        made.append(LAYOUTS[layout](fresh) if layout in LAYOUTS else ALIASES[layout](made[-1] if made else fresh))
    return made


def observe(function, arguments, reachable):
    """All that a caller can see after a call."""
    try:
        results, error = function(*arguments), None
    except Exception as caught:
        results, error = [], repr(caught)
    seen = [*results, *reachable()]
    pairs = itertools.combinations([each for each in seen if isinstance(each, np.ndarray)], 2)
    sharing = [(a is b, np.shares_memory(a, b)) for a, b in pairs]
    return error, sharing, [np.asarray(each).flags.f_contiguous for each in seen], [*map(type, seen)], seen


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_random_programs(action):
    fused_programs = []

    @settings(max_examples=400)
    @given(
        st.lists(texts(TEMPLATES, NAMES, NAMES, OPERANDS), min_size=2, max_size=8),
        st.lists(NAMES, max_size=4),
        one_of(*DTYPES[:4], *DTYPES),
        st.lists(KINDS, min_size=5, max_size=5),
        one_of((3, 3), (3, 3), (1, 1), (2, 2, 2), (270, 270)),
    )
    def compare(lines, returned, dtype, kinds, shape):
        def history(decorate):
            box, given = Box(), arrays(dtype, kinds, shape)
            captured, box.array = given[3:]
            plain = program("a, b, c, k, n", ["d = a * b", "e = a * b", *lines], returned, captured=captured, box=box)
            function = decorate(with_a_rule(plain))
            if decorate is fa.fuse:
                fused_programs.append(rules_in(function.explain(*given[:3], 0.5, 1)) != "none")
            for k, n in [(0.5, 1), (0.75, 1), (2.0, 2), (0.5, 0), (3, 1)]:
                yield observe(function, [*given[:3], k, n], lambda: [*given, box.array])

        with warnings.catch_warnings(action=action):
            for ours, theirs in zip(history(fa.fuse), history(lambda function: function), strict=True):
                with warnings.catch_warnings(action="ignore"):
                    assert_alike(ours, theirs)

    compare()
    assert sum(fused_programs) > len(fused_programs) / 5


CALLS = st.one_of(
    st.builds("{} = gelu({})".format, NAMES, NAMES),
    st.builds("{} = layer_norm({}, {}, {}, 0.1)".format, NAMES, NAMES, NAMES, NAMES),
    st.builds("{}, {}, {} = adam({}, {}, abs({}), {}, eps=0.1)".format, *[NAMES] * 7),
    st.builds("{}, {}, _, {} = lamb({}, {}, abs({}), {}, t=300, eps=0.5)".format, *[NAMES] * 7),
    st.builds("adam_in_place({}, {}, abs({}), {}, eps=0.1)".format, *[NAMES] * 4),
    st.builds("{} {}= {}".format, NAMES, st.sampled_from("+-"), NAMES),
)


@settings(max_examples=150)
@given(st.lists(CALLS, min_size=1, max_size=5), st.lists(NAMES, max_size=3))
def test_random_compositions_of_the_rules(calls, returned):
    formulas = {function.__name__: function for function in (gelu, layer_norm, adam, lamb, adam_in_place)}
    function = program("a, b, c, d", ["e = a * b", *calls], returned, **formulas)
    with np.errstate(all="ignore"):
        check(function, state)
