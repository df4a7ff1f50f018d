"""What the fused backend asks of a GPU: its code, its launches, its memory, and the addresses that it touches."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastadafactor.torch import Adafactor, AdamW, _triton

from ..reference import adafactor_update, adam_update, step_error
from .fused_support import DEVICE, backends, fused
from .support import parameters, set_gradients, train, wide

pytest.importorskip("triton")

from fastadafactor.torch._triton import fused as backend
from fastadafactor.torch._triton import plans, trial

both_rules = pytest.mark.parametrize("kind", [Adafactor, AdamW])
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="it needs the interpreter")
KERNELS = {
    *("begin", "add_totals", "gather_matrices", "update_matrices", "add_lines", "add_means", "finish_lines"),
    *("update_slices", "update_vectors", "measure_gradients", "apply_adam"),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command, pipes = [sys.executable, "-m", "tests.pytorch.compile_kernels"], {"stdout": subprocess.PIPE, "text": True}
    compilers = {target: subprocess.Popen([*command, target], env=variables, **pipes) for target in ("80", "90")}
    outputs = {target: compiler.communicate(timeout=600)[0] for target, compiler in compilers.items()}
    assert not any(compiler.returncode for compiler in compilers.values())
    return {target: list(map(json.loads, output.splitlines())) for target, output in outputs.items()}


@pytest.mark.parametrize("target", ["80", "90"])
def test_every_kernel_compiles_with_wide_accesses_and_no_atomics(compiled, target):
    assert {name for name, *_ in compiled[target]} == KERNELS
    widened = set()
    for name, constants, accesses in compiled[target]:
        assert all(access.startswith(("ld.", "st.")) for access in accesses)
        if constants.get("ALIGNED") == "True":
            widened.add(name)
            writes = name == "apply_adam" or constants.get("APPLY") == "True"
            assert "ld.global.v4.b32" in accesses and ("st.global.v4.b32" in accesses) == writes
            assert not any(access.endswith("16") for access in accesses)
        elif constants:
            assert not any(".v" in access for access in accesses), "a wide access needs an aligned address"
    assert widened == {"gather_matrices", "update_matrices", "update_vectors", "measure_gradients", "apply_adam"}


@pytest.fixture
def launches(monkeypatch):
    """Lists the launches, and makes none."""
    names = []
    monkeypatch.setattr(backend, "launch", lambda kernel, *_, **__: names.append(kernel.__name__))
    monkeypatch.setattr(trial, "try_out", lambda *_: None)
    monkeypatch.setattr(_triton, "gpu_for", cache(_triton.Gpu))
    monkeypatch.setattr(plans, "kept", {})
    return names


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.names.append(str(operation))
        self.results.append(operation(*arguments, **named or {}))
        return self.results[-1]


class Reads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"):
            self.sizes.append(arguments[0].numel())
        return function(*arguments, **named or {})


@both_rules
@pytest.mark.parametrize("limit", [None, 1.0])
def test_launches_do_not_grow_with_the_tensors_and_nothing_waits(launches, kind, limit):
    def step(copies):
        shapes = [each for n in range(copies) for each in [(8, 40 + 8 * n), (40 + n, 8), (n + 1, 3, 3), (8 + 8 * n,)]]
        with fused() as device:
            params = parameters(torch.bfloat16, [*shapes, (9,)], device)
            optimizer = kind(params, lr=0.1, max_grad_norm=limit)
            train(optimizer, [1])
            optimizer.param_groups[0]["lr"] = 0.2
            launches.clear()
            with Operations() as operations, Reads() as reads:
                optimizer.step()
        # The last step's outcomes, if they have arrived.
        assert reads.sizes in ([], [len(params)])
        assert "aten._local_scalar_dense.default" not in operations.names
        return list(launches), operations.names

    assert step(1) == step(50)
    assert 0 < len(launches) <= 25


@pytest.mark.skipif(DEVICE != "cuda", reason="there is no GPU")
@both_rules
def test_cuda_sees_no_wait(kind):
    optimizer = kind(parameters(torch.bfloat16, device="cuda"), lr=0.1, max_grad_norm=1.0)
    train(optimizer, [1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert set(backends(optimizer)) == {"triton"}


def untouched(folder, shape, dtype):
    """Zeros that take memory only where they are used."""
    path, size = folder / str(len(list(folder.iterdir()))), int(np.prod(shape))
    return torch.from_file(str(path), shared=True, size=size, dtype=dtype).view(shape)


@interpreted
def test_a_model_of_1240_million_weights_needs_under_100_mb(launches, tmp_path):
    layer = [(2048, 2048), (512, 2048), (8192, 2048), (2048,)] * 2 + [(2048, 8192)]
    shapes = [(128256, 2048), *layer * 16, (2048,)]
    params = [torch.nn.Parameter(untouched(tmp_path, shape, torch.bfloat16)) for shape in shapes]
    assert sum(param.numel() for param in params) == pytest.approx(1.24e9, rel=0.01)
    for param in params:
        param.grad = untouched(tmp_path, param.shape, param.dtype)
    with fused(), Operations() as operations:
        Adafactor(params, max_grad_norm=1.0).step()
    storages = [result.untyped_storage() for result in operations.results if isinstance(result, torch.Tensor)]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert launches and sum(sizes.values()) < 100e6  # with the state


def test_plans_are_reused_and_few_are_kept(launches, monkeypatch):
    monkeypatch.setattr(plans, "MOST_BYTES", 2000)
    with fused() as device:
        for length in range(8, 200, 8):
            optimizer = AdamW(parameters(shapes=[(length,)], device=device))
            train(optimizer, [1])
            kept = list(plans.kept.values())
            train(optimizer, [2])
            assert list(plans.kept.values()) == kept and len(kept) < 8


@interpreted
@pytest.mark.parametrize(
    ("kind", "shape"), [(Adafactor, (2**17 + 1, 128, 128)), (Adafactor, (2**23 + 1, 16, 16)), (AdamW, (2**31 + 8,))]
)
def test_elements_past_2_to_the_31(monkeypatch, tmp_path, kind, shape):
    """Only the last slice has a gradient, and only its programs are run."""
    launch, last = backend.launch, slice(-8 if kind is AdamW else -1, None)

    def launch_the_last(kernel, programs, arguments, warps):
        if (work := arguments.get("work")) is not None:
            place = work[:, work.shape[1] // 2]  # the slice, or the tile
            arguments = arguments | {"work": work[place == place.max()]}
        if kernel.__name__ == "begin":
            arguments["totals"].zero_()
        launch(kernel, programs if work is None else len(arguments["work"]), arguments, warps)

    monkeypatch.setattr(trial, "try_out", lambda *_: None)
    monkeypatch.setattr(_triton, "gpu_for", cache(_triton.Gpu))
    monkeypatch.setattr(backend, "launch", launch_the_last)
    monkeypatch.setattr("fastadafactor.torch._triton.kernels.totals.BLOCK", backend.column.tl.constexpr(2**16))
    param = torch.nn.Parameter(untouched(tmp_path, shape, torch.float32))
    param.grad = untouched(tmp_path, shape, torch.float32)
    grad = param.grad[last].normal_(generator=torch.Generator().manual_seed(0)).double().numpy()
    if kind is AdamW:
        optimizer, shapes = AdamW([param], lr=0.1), {"exp_avg": shape, "exp_avg_sq": shape}
        update = adam_update(0, grad, expected := {}, lr=0.1, step=1)
    else:
        optimizer = Adafactor([param], lr=0.1, scale_parameter=False)
        shapes = {"exp_avg_sq_row": shape[:2], "exp_avg_sq_col": shape[:2], "RMS": ()}
        update = adafactor_update(0, grad, expected := {}, lr=0.1, beta2=0, clip=np.inf)
    state = optimizer.state[param] = {key: untouched(tmp_path, own, torch.float32) for key, own in shapes.items()}
    state["step"] = torch.tensor(0.0)
    with fused():
        optimizer.step()
    assert backends(optimizer) == ["triton"]
    assert step_error(0, *wide([param[last]]), update) < 2e-5
    for key, values in expected.items():
        np.testing.assert_allclose(state[key][last], values, rtol=1e-5)


class Accesses:
    """The interpreter runs programs in turn, so it shows no race. But it does show what each one touches."""

    def __init__(self, patch):
        from triton.runtime.interpreter import interpreter_builder

        self.builder, self.launch = interpreter_builder, backend.launch
        self.allowed, self.kernels = [], set()
        self.watch(patch, "create_masked_load", "read", mask_at=0)
        self.watch(patch, "create_masked_store", "written", mask_at=1)
        patch(backend, "launch", self.checked_launch)

    def watch(self, patch, method, use, mask_at):
        original = getattr(type(self.builder), method)

        def watched(builder, pointers, *others):
            addresses = pointers.data[np.broadcast_to(others[mask_at].data, pointers.data.shape).astype(bool)]
            self.touched[use][builder.grid_idx].update(addresses.tolist())
            return original(builder, pointers, *others)

        patch(type(self.builder), method, watched)

    def checked_launch(self, kernel, programs, arguments, warps):
        self.touched = {"read": defaultdict(set), "written": defaultdict(set)}
        self.launch(kernel, programs, arguments, warps)
        self.kernels.add(kernel.__name__)
        read, written = self.touched.values()
        for program, own in written.items():
            assert all(own.isdisjoint(read[other] | written.get(other, set())) for other in read if other != program)
        user = sys._getframe(1).f_locals["self"]
        operands = [tensor for param, grad, state, *_ in user.entries for tensor in (param, grad, *state.values())]
        scratch = [user.scratch, *(value for value in arguments.values() if isinstance(value, torch.Tensor))]
        applies = arguments.get("APPLY")
        for addresses, tensors in ((read, operands + scratch), (written, operands if applies else scratch)):
            touched = np.array(list(set().union(*addresses.values())))
            inside = [(touched >= each.data_ptr()) & (touched < each.data_ptr() + each.nbytes) for each in tensors]
            assert np.any(inside, axis=0).all(), kernel.__name__


@interpreted
def test_programs_stay_in_bounds_and_apart_and_only_the_last_launches_write(monkeypatch):
    monkeypatch.setattr(trial, "try_out", lambda *_: None)
    monkeypatch.setattr(_triton, "gpu_for", cache(_triton.Gpu))
    accesses = Accesses(monkeypatch.setattr)
    with fused():
        params = parameters(shapes=[(130, 131), (2, 1030, 3), (130, 3, 3), (16_390,)])
        set_gradients(params, 1)
        Adafactor(params, beta1=0.9, max_grad_norm=1.0).step()
        AdamW(params[2:], amsgrad=True).step()
    assert accesses.kernels == KERNELS
