"""What the NumPy classes share: the forms of their input, skipping, clipping, and their checks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastadafactor as fa

from .reference import adafactor_update, step_error
from .support import DTYPES, assert_same_bits, bfloat16, normal, unaligned

CLASSES = [fa.Adafactor, fa.AdamW, fa.Lamb, fa.Lion, fa.SGD]
every_class = pytest.mark.parametrize("kind", CLASSES)


def trained(kind, params, *grad_lists, **options):
    optimizer = kind(params, lr=0.01, **options)
    for grads in grad_lists:
        optimizer.step(grads)
    return optimizer


def assert_same_state(optimizer, state):
    assert optimizer.state_dict().keys() == state.keys()
    for key, value in optimizer.state_dict().items():
        assert_same_bits(value, state[key])


def assert_first_adafactor_step(before, after, grad):
    """Dense weights are summed in their own order of axes, which changes the rounding."""
    update = adafactor_update(before, grad, {}, lr=0.01, beta2=0, scale_parameter=True)
    if after.dtype == np.float32:
        assert step_error(before, after, update) < 2e-5
        return
    exact, slack = np.float64(before) - update, 2e-5 * abs(update)
    below, above = (np.float64(np.nextafter(after, np.array(end, after.dtype))) for end in (-np.inf, np.inf))
    assert np.all((below - slack < exact) & (exact < above + slack))


@st.composite
def layouts(draw):
    """A function that copies an array to a view with permuted, stepped and reversed axes."""
    shape = draw(
        st.lists(st.sampled_from([1, 2, 3, 5, 17, 40]), min_size=1, max_size=4).filter(lambda s: np.prod(s) < 3e4)
    )
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]

    def strided(array):
        memory = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], array.dtype)
        view = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
        view[...] = array
        return view

    return tuple(shape), strided


@every_class
@given(layouts(), st.sampled_from(DTYPES), st.sampled_from([*DTYPES, np.float64]))
def test_any_strides_give_the_same_bits(isa, kind, layout, dtype, grad_dtype):
    shape, strided = layout
    clean, grad = normal(shape, dtype), normal(shape, grad_dtype, seed=1)
    param = strided(clean)
    before = clean.copy()
    trained(kind, [clean], [grad], max_grad_norm=1.0)
    trained(kind, [param], [strided(grad)], max_grad_norm=1.0)
    if kind is fa.Adafactor and len(shape) > 1 and shape[-2] * shape[-1] >= 1024 and param.size == param.base.size:
        assert_first_adafactor_step(before, param, np.float64(grad) / max(np.linalg.norm(np.float64(grad)), 1))
    else:
        assert_same_bits(param.copy(), clean)
    assert np.count_nonzero(param.base) == np.count_nonzero(param)


@every_class
def test_large_transposed_arrays(isa, kind):
    clean, grad = normal((1100, 1030)), normal((1100, 1030), seed=1)
    param = np.asfortranarray(clean)
    trained(kind, [param], [np.asfortranarray(grad)])
    if kind is fa.Adafactor:
        assert_first_adafactor_step(clean, param, grad)
    else:
        trained(kind, [clean], [grad])
        assert_same_bits(param, clean)


@every_class
@pytest.mark.parametrize(
    "form",
    [
        unaligned,
        np.ndarray.tolist,
        lambda g: g.astype(">f4"),
        lambda g: g.astype(np.float16),
        lambda g: g.astype(bfloat16),
        lambda g: g.astype(np.float64),
        lambda g: g.astype(np.longdouble),
        lambda g: np.broadcast_to(g[0], g.shape),
        lambda g: np.frombuffer(g.tobytes(), g.dtype).reshape(g.shape),
    ],
)
def test_gradients_as_users_have_them(kind, form):
    grad = np.tile(np.arange(-9, 10, dtype=np.float32), (7, 1))
    clean, param = normal(grad.shape), unaligned(normal(grad.shape))
    trained(kind, [clean], [grad])
    trained(kind, [param], [form(grad)])
    assert_same_bits(param.copy(), clean)


@every_class
def test_memory_maps_scalars_generators_and_dicts(kind, tmp_path):
    clean, grads = [normal((5, 9)), normal(())], [normal((5, 9), seed=1), np.array(0.5, np.float32)]
    np.save(tmp_path / "param.npy", clean[0])
    np.save(tmp_path / "grad.npy", grads[0])
    params = {"w": np.load(tmp_path / "param.npy", "r+"), "b": clean[1].copy()}
    trained(kind, iter(clean), iter(grads))
    trained(kind, params, {"b": 0.5, "w": np.load(tmp_path / "grad.npy", "r")})
    assert_same_bits(np.load(tmp_path / "param.npy"), clean[0])
    assert_same_bits(params["b"], clean[1])


@every_class
def test_each_parameter_counts_its_own_steps(kind):
    grads = [normal((4, 6), seed=seed) for seed in range(6)]
    always, sometimes, alone = normal((4, 6)), normal((4, 6)), normal((4, 6))
    trained(kind, [always, sometimes], *([grad, grad if step % 2 else None] for step, grad in enumerate(grads)))
    trained(kind, [alone], *([grad] for grad in grads[1::2]))
    assert_same_bits(sometimes, alone)


@every_class
def test_empty_parameters_are_skipped(kind):
    params = [np.zeros(shape, np.float32) for shape in [(0,), (0, 4), (4, 0), (3,)]]
    optimizer = trained(kind, params, [np.ones_like(param) for param in params], [None] * 4, max_grad_norm=1.0)
    assert [optimizer.state_dict()[f"state/{index}/step"] for index in range(4)] == [0, 0, 0, 1]
    assert all(np.isfinite(value).all() for value in optimizer.state_dict().values())


@every_class
@pytest.mark.parametrize("shape", [(70001,), (300, 300), (9000, 3), (3, 9000), (90, 3, 3), (9, 20, 20)], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20, "sum"])
def test_a_bad_gradient_skips_its_parameter_alone(isa, kind, shape, value):
    params, good = {"bad": normal(shape), "good": normal(shape)}, normal(shape, seed=1)
    optimizer = trained(kind, params, {"bad": good, "good": good})
    before, state, bad = params["bad"].copy(), optimizer.state_dict(), good.copy()
    bad.flat[slice(None) if value == "sum" else -1] = 1e18 if value == "sum" else value
    with pytest.warns(RuntimeWarning, match=r"Skipped params\['bad'\]: the gradient") as caught:
        optimizer.step({"bad": bad, "good": good})
    assert caught[0].filename == __file__
    assert_same_bits(params["bad"], before)
    assert not np.array_equal(params["good"], before)
    assert_same_state(optimizer, optimizer.state_dict() | {key: state[key] for key in state if "bad" in key})


@every_class
@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_clipping_by_the_global_norm(isa, kind, limit):
    shapes = [(300, 300), (7,), (30, 3, 3)]
    steps = [[normal(shape, seed=seed, scale=seed**2) for shape in shapes] for seed in (1, 2)]
    norms = [np.sqrt(sum(np.sum(np.float64(grad) ** 2) for grad in grads)) for grads in steps]
    clipped = [[grad * min(1, limit / norm) for grad in grads] for grads, norm in zip(steps, norms, strict=True)]
    got = trained(kind, [normal(shape) for shape in shapes], *steps, max_grad_norm=limit).state_dict()
    for key, expected in trained(kind, [normal(shape) for shape in shapes], *clipped).state_dict().items():
        if "memo" not in key:
            np.testing.assert_allclose(got[key], expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())
    assert_same_bits(steps[0][0], normal(shapes[0], seed=1))


@every_class
def test_a_norm_that_is_not_finite_skips_the_whole_step(kind):
    params = [normal((4, 6)), normal((3,))]
    optimizer = trained(kind, params, max_grad_norm=1.0)
    state = optimizer.state_dict()
    with pytest.warns(RuntimeWarning, match=r"whole step.*params\[1\]"):
        optimizer.step([normal((4, 6)), np.float32([1, np.nan, 1])])
    assert_same_bits(params[0], normal((4, 6)))
    assert_same_state(optimizer, state)


@every_class
@pytest.mark.parametrize(
    ("second", "error", "pattern"),
    [
        (np.ones((6, 4), np.float32), ValueError, r"'grads\[1\]' must have shape \(4, 6\), but got \(6, 4\)"),
        (np.ones(6, np.float32), ValueError, "shape"),
        (np.ones((4, 6), np.int32), TypeError, "int32"),
        (np.ones((4, 6), np.complex64), TypeError, "complex64"),
        (np.ma.masked_all((4, 6), np.float32), TypeError, "mask"),
        ([[1.0], [1.0, 2.0]], ValueError, r"grads\[1\]"),
        ("text", TypeError, "str"),
    ],
)
def test_a_refused_gradient_changes_nothing(kind, second, error, pattern):
    params = [normal((4, 6)), normal((4, 6))]
    optimizer = trained(kind, params)
    state = optimizer.state_dict()
    with pytest.raises(error, match=pattern):
        optimizer.step([normal((4, 6)), second])
    assert_same_bits(params[0], normal((4, 6)))
    assert_same_state(optimizer, state)


def test_gradients_must_have_the_form_of_the_parameters():
    param, grad = normal((3,)), normal((3,))
    for params, grads, error in [
        ([param], [grad, grad], ValueError),
        ([param], {0: grad}, TypeError),
        ([param], grad[None], TypeError),
        ({"a": param}, [grad], TypeError),
        ({"a": param}, {}, ValueError),
        ({"a": param}, {"a": grad, "b": grad}, ValueError),
    ]:
        with pytest.raises(error, match="'grads' must"):
            fa.Adafactor(params).step(grads)


@every_class
def test_unfit_parameters(kind):
    base = normal((6, 6))
    for params, error, pattern in [
        ([np.ones(3, np.int32)], TypeError, r"int32.*\.astype\(np\.float32\)"),
        ([[1.0, 2.0]], TypeError, "list"),
        (base, TypeError, "list or a dict"),
        ([], ValueError, "empty"),
        ([np.broadcast_to(base, base.shape)], ValueError, "read-only"),
        ([base, base], ValueError, "share memory"),
        ({"a": base, "b": base.T}, ValueError, r"params\['a'\] and params\['b'\]"),
        ([base[:4], base[3:]], ValueError, "share memory"),
        ([np.lib.stride_tricks.as_strided(base, (4, 4), (4, 8))], ValueError, "overlap one another"),
        ({1: base, "1": base.copy()}, ValueError, "differ as strings"),
    ]:
        with pytest.raises(error, match=pattern):
            kind(params)


def test_views_that_only_interleave_are_stepped():
    base, grad = normal((6, 8)), normal((6, 4), seed=1)
    halves = [base[:, ::2].copy(), base[:, 1::2].copy()]
    trained(fa.Adafactor, [base[:, ::2], base[:, 1::2]], [grad, grad])
    trained(fa.Adafactor, halves, [grad, grad])
    assert_same_bits(base[:, 1::2], halves[1])


def test_parameters_are_checked_again_at_each_step():
    params = [normal((4, 6)), normal((4, 6))]
    optimizer = fa.Adafactor(params)
    with pytest.raises(ValueError, match=r"the gradient of params\[0\]"):
        optimizer.step([params[1], normal((4, 6))])
    params[0].resize((6, 4), refcheck=False)
    with pytest.raises(ValueError, match="no longer fits"):
        optimizer.step([normal((6, 4)), None])
    params[1].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step([None, normal((4, 6))])


BAD_OPTIONS = [
    *(
        (kind, {name: value})
        for kind in CLASSES
        for name in ("lr", "weight_decay", "max_grad_norm")
        for value in (np.nan, -1)
    ),
    *((fa.Adafactor, {name: np.nan}) for name in ("clip_threshold", "decay_rate", "beta1")),
    *((fa.Adafactor, {"eps": eps}) for eps in [(np.nan, 0), (0, -1), (0, 0, 0)]),
    *((kind, {"betas": betas}) for kind in CLASSES[1:3] for betas in [(1, 0.9), (0.9, np.nan), (-0.1, 0.9)]),
    (fa.Adafactor, {"clip_threshold": 0}),
    (fa.Adafactor, {"beta1": 1.5}),
    (fa.Adafactor, {"rounding": "up"}),
    (fa.Adafactor, {"seed": -1}),
    (fa.Adafactor, {"lr": 0.1, "relative_step": True}),
    (fa.Adafactor, {"warmup_init": True, "lr": 0.1}),
    (fa.Adafactor, {"relative_step": False}),
    (fa.AdamW, {"eps": np.inf}),
]


@pytest.mark.parametrize(("kind", "options"), BAD_OPTIONS, ids=str)
def test_bad_options(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind([normal((3,))], **options)


def test_setting_the_learning_rate():
    param = np.zeros(3, np.float32)
    optimizer = fa.Adafactor([param], lr=0.1, scale_parameter=False)
    optimizer.lr = np.float64(0.25)
    for bad in (np.nan, None):
        with pytest.raises(ValueError, match="lr"):
            optimizer.lr = bad
    optimizer.step([np.ones(3)])
    assert optimizer.lr == 0.25
    np.testing.assert_allclose(param, -0.25, rtol=1e-6)
    with pytest.raises(ValueError, match="relative"):
        fa.Adafactor([param]).lr = 0.1
