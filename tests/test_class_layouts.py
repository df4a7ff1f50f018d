"""Every class over every layout, against the contiguous copy; and on a small stack."""

import numpy as np
import pytest

import fastadafactor as fa

from .layouts import LAYOUTS
from .support import assert_same_bits, bfloat16, normal, run_python
from .test_factored_layouts import assert_follows_formula

KINDS = [
    (fa.Adafactor, {}),
    (fa.Adafactor, {"factor": "largest", "min_dim_size_to_factor": 4, "beta1": 0.9, "state_dtype": bfloat16}),
    (fa.AdamW, {"max_grad_norm": 1.0}),
    (fa.Adam, {"amsgrad": True, "weight_decay": 0.1, "state_dtype": bfloat16}),
    (fa.Lamb, {}),
    (fa.Lion, {}),
    (fa.SGD, {"momentum": 0.9}),
]
# On both sides of a vector, a copy's tile, a narrow matrix, a small slice, the hashed weights, and a block.
SHAPES = [
    *[(2, width) for width in (15, 17, 63, 64, 65, 1023, 1025)],
    *[(70, width) for width in (1, 31, 32, 255, 257)],
    *[(2047,), (4097,), (33, 1000), (257, 257), (5, 8, 8), (5, 45, 46), (8, 6, 3, 3), (40, 33, 1, 1), ()],
]
# Adafactor's matrices of 1,024 elements or more, whose own order of axes changes the rounding.
SUMMED_IN_MEMORY_ORDER = [
    *[(2, 1023), (2, 1025), (70, 31), (70, 32), (70, 255), (70, 257)],
    *[(33, 1000), (257, 257), (5, 45, 46), (40, 33, 1, 1)],
]


def stepped(kind, options, params, grads):
    optimizer = kind(params, lr=0.01, **options)
    for _ in range(2):
        optimizer.step(grads)
    return {key: value for key, value in optimizer.state_dict().items() if "memo" not in key} | dict(enumerate(params))


@pytest.mark.parametrize(("kind", "options"), KINDS, ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("laid_out", ["gradients", "weights", "both"])
def test_any_layout_gives_the_bits_of_the_contiguous_copy(kind, options, name, dtype, laid_out):
    layout = LAYOUTS[name]
    params, grads = ([normal(shape, dtype, seed) for shape in SHAPES] for seed in (0, 1))
    if laid_out != "weights":
        grads = [layout.copy(grad) for grad in grads]
    copies = [param.copy() for param in params]
    if kind is fa.Adafactor and laid_out != "gradients" and name in ("fortran", "channels_last"):
        copies = [layout.copy(copy) if copy.shape in SUMMED_IN_MEMORY_ORDER else copy for copy in copies]
    expected = stepped(kind, options, copies, [np.array(grad, order="C") for grad in grads])
    if laid_out != "gradients":
        params = [layout.copy(param) for param in params]
        if not layout.writable:
            with pytest.raises(ValueError, match="read-only"):
                kind(params)
            return
    for key, value in stepped(kind, options, params, grads).items():
        assert_same_bits(np.array(value, order="C"), expected[key])


@pytest.mark.parametrize("shape", SUMMED_IN_MEMORY_ORDER, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("factor", ["last", "largest"])
def test_adafactor_follows_the_formula_in_memory_order(shape, dtype, factor):
    axes = list(range(len(shape)))
    for order in axes[::-1], [0, *axes[2:], 1]:
        assert_follows_formula(normal(shape, dtype), [normal(shape, dtype, seed) for seed in (1, 2)], order, factor)


def test_every_class_steps_on_a_stack_of_128_kib(isa):
    result = run_python(
        """
        import threading, numpy as np, fastadafactor as fa
        shapes = [(5,), (70001,), (300, 300), (9000, 3), (9000, 20), (3, 9000), (90, 1, 1), (90, 3, 3), (90, 1, 250),
                  (9, 20, 20), (64, 40, 3, 3)]
        def step_all():
            kinds = [fa.Adafactor, fa.AdamW, fa.Lamb, fa.Lion, fa.SGD, lambda p: fa.Adafactor(p, factor="largest")]
            for kind, order in ((kind, order) for kind in kinds for order in "CF"):
                params = [np.ones(shape, np.float16, order) for shape in shapes]
                kind(params).step([np.ones(shape, np.float16) for shape in shapes])
            print("stepped")
        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=step_all)
        thread.start()
        thread.join()
        """,
        FASTADAFACTOR_ISA=isa,
        OMP_STACKSIZE="128K",
    )
    assert result.stdout == "stepped\n"
