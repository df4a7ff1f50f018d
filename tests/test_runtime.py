"""The library as a citizen of a process: instruction sets, threads, forks, signals and memory."""

import ast
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastadafactor as fa
from fastadafactor._runtime import MAX_THREADS, cgroup_cpu_limit

from .support import assert_same_bits, bfloat16, normal, run_python

needs_openmp = pytest.mark.skipif(not fa.info()["openmp"], reason="built without OpenMP")
THREADS = "import fastadafactor as fa; print(fa.get_num_threads())"


def test_info_is_printed():
    printed = subprocess.run([sys.executable, "-m", "fastadafactor"], capture_output=True, text=True, check=True).stdout
    assert ast.literal_eval(printed).keys() >= {"isa", "available_isas", "threads", "openmp"}


@pytest.mark.parametrize("name", ["", *fa.info()["available_isas"]])
def test_choosing_the_instruction_set(name):
    result = run_python("from fastadafactor import _native; print(_native.optimizers.__file__)", FASTADAFACTOR_ISA=name)
    assert f"optimizers_{name or fa.info()['available_isas'][-1]}." in result.stdout


def test_an_unavailable_instruction_set_fails_at_import():
    assert (
        "FASTADAFACTOR_ISA must be one of" in run_python("import fastadafactor", False, FASTADAFACTOR_ISA="sve").stderr
    )


def test_only_built_instruction_sets_are_offered(tmp_path):
    wider = shutil.ignore_patterns("*_avx*", "__pycache__")
    shutil.copytree(Path(fa.__file__).parent, tmp_path / "fastadafactor", ignore=wider)
    code = f"""
        import sys; sys.path.insert(0, {str(tmp_path)!r})
        import fastadafactor as fa
        print(fa.info()["available_isas"], fa.ops.relu([-1, 2]))
    """
    assert run_python(code, FASTADAFACTOR_ISA="").stdout == "['baseline'] [0. 2.]\n"


def test_import_is_light_and_keeps_subnormals():
    run_python("""
        import sys, numpy as np, fastadafactor as fa
        fa.Adafactor([np.ones((300, 300), np.float32)]).step([np.ones((300, 300))])
        assert not {"torch", "ml_dtypes"} & set(sys.modules)
        assert (np.float32(1e-40) * np.float32(1)).view(np.uint32) != 0
    """)


@needs_openmp
def test_setting_threads():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    with threadpoolctl.threadpool_limits(1):
        assert fa.get_num_threads() == 1
        fa.set_num_threads(5)
        assert fa.info()["threads"] == 5
    for bad, error in [(0, ValueError), (10**6, ValueError), (1.5, TypeError)]:
        with pytest.raises(error, match="'n'"):
            fa.set_num_threads(bad)


@needs_openmp
@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_default_threads():
    assert run_python(THREADS, OMP_NUM_THREADS="3").stdout == "3\n"
    pin = (
        f"import os; os.environ.pop('OMP_NUM_THREADS', 0); os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); "
    )
    assert run_python(pin + THREADS).stdout == "1\n"


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, MAX_THREADS),
        (
            "3:memory:/\n2:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        (
            "2:cpuacct,cpu:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "200", "cpu,cpuacct/job/cpu.cfs_period_us": "100"},
            2,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, MAX_THREADS),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, limit):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cpu_limit(tmp_path / "cgroup", tmp_path) == limit


@needs_openmp
def test_openmp_loads_on_first_use_with_short_spins(monkeypatch):
    pytest.importorskip("threadpoolctl")
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    code = """
        import os, sys, threadpoolctl, fastadafactor as fa
        print([pool["prefix"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "openmp"])
        before = dict(os.environ)
        fa.info()
        assert os.environ == before
    """
    result = run_python(code, OMP_DISPLAY_ENV="verbose")
    assert result.stdout == "[]\n"
    if "GOMP_SPINCOUNT" in result.stderr:  # LLVM's runtime has no such setting
        assert "GOMP_SPINCOUNT = '1000'" in result.stderr
        assert "GOMP_SPINCOUNT = '7'" in run_python(code, OMP_DISPLAY_ENV="verbose", GOMP_SPINCOUNT="7").stderr


def test_a_forked_child_can_step():
    run_python("""
        import os, signal, numpy as np, fastadafactor as fa
        fa.set_num_threads(2)
        optimizer, grads = fa.Adafactor([np.ones((1000, 1000), np.float32)]), [np.ones((1000, 1000), np.float32)]
        optimizer.step(grads)
        child = os.fork()
        signal.alarm(60)
        optimizer.step(grads)
        if child == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_python_threads_get_the_serial_results():
    def train(seed):
        params = [normal((400, 400), bfloat16, seed), normal((50,), seed=seed)]
        optimizer, grads = [fa.Adafactor, fa.AdamW, fa.Lamb][seed % 3](params), [param.copy() for param in params]
        for _ in range(20):
            optimizer.step(grads)
        return params[0]

    with ThreadPoolExecutor(6) as pool:
        for seed, result in enumerate(pool.map(train, range(6))):
            assert_same_bits(result, train(seed))


def test_ctrl_c_leaves_each_parameter_consistent_with_its_state():
    run_python("""
        import signal, numpy as np, fastadafactor as fa
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def start():
            params = [np.ones((300, 300), np.float32, order) for order in "CF"]
            return params, fa.Adafactor(params, lr=1e-3)
        (params, optimizer), (twins, unbroken) = start(), start()
        grads = [np.ones((300, 300), np.float32)] * 2
        for attempt in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-3 + 7e-6 * attempt)
                while True:
                    optimizer.step(grads)
            except KeyboardInterrupt:
                pass
        for _ in range(optimizer.state_dict()["state/0/step"]):
            unbroken.step(grads)
        assert np.array_equal(params, twins)
    """)


def test_100000_steps_leak_nothing():
    run_python("""
        import resource, sys, numpy as np, fastadafactor as fa
        params = [np.ones((8, 8), np.float32), np.ones((5, 9), np.float16).T]
        optimizer, grads = fa.Adafactor(params, lr=1e-6), [np.ones((8, 8)), np.ones((9, 5), ">f4")]
        def usage(steps):
            for _ in range(steps):
                optimizer.step(grads)
            kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
            return np.array([kilobytes, sys.getallocatedblocks(), *map(sys.getrefcount, (params[0], grads[0]))])
        before = usage(1000)
        growth = usage(100_000) - before
        assert (growth <= [1024, 100, 0, 0]).all(), growth
    """)


@pytest.mark.skipif("FASTADAFACTOR_TEST_HUGE" not in os.environ, reason="needs 9 GB; set FASTADAFACTOR_TEST_HUGE=1")
@pytest.mark.parametrize("shape", [(46400, 46400), (2150, 1000, 1000)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    param, grad = np.ones(shape, np.float16), np.ones(shape, np.float16)
    grad[-1] = -1
    optimizer = fa.Adafactor([param], lr=0.25, scale_parameter=False, rounding="nearest")
    optimizer.step([grad])
    assert all((part.view(np.uint16) == np.float16(0.75).view(np.uint16)).all() for part in param[:-1])
    assert (param[-1] == 1.25).all()
