"""Which thread count wins, the floating-point mode of the workers, and forks beside another libgomp."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastadafactor as fa

from .support import assert_same_bits, run_python

threadpoolctl = pytest.importorskip("threadpoolctl")
pytestmark = pytest.mark.skipif(not fa.info()["openmp"], reason="built without OpenMP")
# As if the cgroup allowed one CPU.
UNDER_A_QUOTA = """
        import os; os.environ.pop("OMP_NUM_THREADS", None); os.environ.pop("MKL_NUM_THREADS", None)
        from concurrent.futures import ThreadPoolExecutor
        import threadpoolctl, fastadafactor as fa
        fa._native.cpu.limit_default_threads(1)
        cpus = len(os.sched_getaffinity(0))
        def here_and_in_a_new_thread():
            return {fa.get_num_threads(), ThreadPoolExecutor(1).submit(fa.get_num_threads).result()}
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity and loader")


@on_linux
def test_each_setting_outranks_the_next_in_every_thread():
    pytest.importorskip("torch")
    code = """
        assert here_and_in_a_new_thread() == {1}
        import torch
        default = torch.get_num_threads()
        assert here_and_in_a_new_thread() == {1 if torch.backends.mkl.is_available() else default}
        assert torch.get_num_threads() == default
        for count in cpus, 1, 3:
            torch.set_num_threads(count)
            assert here_and_in_a_new_thread() == {count} == {torch.get_num_threads()}
        with threadpoolctl.threadpool_limits(cpus):
            assert here_and_in_a_new_thread() == {cpus}
            fa.set_num_threads(5)
            assert here_and_in_a_new_thread() == {5}
            fa.set_num_threads(None)
        assert here_and_in_a_new_thread() == {3}
    """
    run_python(UNDER_A_QUOTA + code)


@on_linux
def test_a_count_given_to_torch_before_the_first_call_outranks_the_quota():
    pytest.importorskip("torch")
    code = """
        import torch
        torch.set_num_threads(cpus)
        assert here_and_in_a_new_thread() == {cpus}
    """
    run_python(UNDER_A_QUOTA + code)


@on_linux
def test_a_limit_outranks_the_quota_until_it_ends():
    code = """
        fa.info()
        with threadpoolctl.threadpool_limits(cpus):
            with threadpoolctl.threadpool_limits(3):
                assert here_and_in_a_new_thread() == {3}
            assert here_and_in_a_new_thread() == {cpus}
        assert here_and_in_a_new_thread() == {1}
    """
    run_python(UNDER_A_QUOTA + code)


def test_limits_that_interleave_in_two_threads_leave_nothing_behind():
    before = fa.get_num_threads()
    with ThreadPoolExecutor(1) as other:
        here = threadpoolctl.threadpool_limits(3, "fastadafactor")
        there = other.submit(threadpoolctl.threadpool_limits, 5, "fastadafactor").result()
        counts = fa.get_num_threads(), other.submit(fa.get_num_threads).result()
        here.restore_original_limits()
        other.submit(there.restore_original_limits).result()
    assert (*counts, fa.get_num_threads()) == (3, 5, before)


def test_workers_take_the_callers_floating_point_mode_and_give_it_back():
    torch = pytest.importorskip("torch")
    grad = np.full(1 << 22, 1e-19, np.float32)

    def second_moment(threads):
        fa.set_num_threads(threads)
        var, m, v = np.zeros((3, grad.size), np.float32)
        return fa.ops.adam(var, m, v, 0.9, 0.999, 0.1, 0.9, 0.999, 1e-8, grad)[2]

    np.testing.assert_allclose(second_moment(2), 1e-41, rtol=1e-3)  # the pool exists before the mode changes
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        flushed = [second_moment(threads) for threads in (1, 2)]
    finally:
        torch.set_flush_denormal(False)
    for v in flushed:
        assert_same_bits(v, np.zeros_like(v))
    assert (torch.from_numpy(grad) * 1e-21).numpy().all()


@pytest.mark.parametrize("earlier", ["", "fa.set_num_threads(2); step()"], ids=["new pool", "pool that grows"])
def test_threads_that_a_step_starts_do_not_go_on_flushing_subnormals(earlier):
    pytest.importorskip("torch")
    code = f"""
        import numpy as np, torch, fastadafactor as fa
        weights, grad = np.ones((2, 1 << 22), np.float32)
        step = lambda: fa.SGD([weights]).step([grad])
        {earlier}
        fa.set_num_threads(4); step()
        torch.set_num_threads(4)
        print(np.count_nonzero((torch.from_numpy(grad) * 1e-40).numpy()))
    """
    assert run_python(code).stdout == f"{1 << 22}\n"


@on_linux
@pytest.mark.parametrize("can_pause", [True, False])
def test_a_fork_beside_a_renamed_libgomp(tmp_path, can_pause):
    """Some torch wheels load their libgomp globally under another name. A patched copy of ours plays that part."""
    loaded = [pool["filepath"] for pool in threadpoolctl.threadpool_info() if pool["prefix"] == "libgomp"]
    if not loaded:
        pytest.skip("built with another OpenMP runtime")
    library = Path(loaded[0]).read_bytes().replace(b"libgomp.so.1\0", b"libgomq.so.1\0")
    renamed = tmp_path / "libgomq.so.1"
    renamed.write_bytes(library if can_pause else library.replace(b"omp_pause_resource", b"omp_pause_nothings"))
    code = f"""
        import ctypes, os, signal, numpy as np, fastadafactor as fa
        fa.set_num_threads(2), fa.info()
        ctypes.CDLL({str(renamed)!r}, os.RTLD_GLOBAL)
        x = np.ones(1 << 22, np.float32)
        fa.ops.reduce_sum(x)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(fa.get_num_threads() if fa.ops.reduce_sum(x) == x.size else 0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code).stdout == ("2\n" if can_pause else "1\n")
