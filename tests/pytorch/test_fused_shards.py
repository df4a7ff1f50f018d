"""DTensor shards on the fused backend, in two gloo processes on loopback. fused_ranks.py holds the checks."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

CHECKS = ["shards", "nan_on_one_rank", "a_launch_fails_on_one_rank", "rounding_noise"]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder, variables = (
        tmp_path_factory.mktemp("ranks"),
        os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    commands = [[sys.executable, "-m", "tests.pytorch.fused_ranks", rank, folder, *CHECKS] for rank in "01"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen(command, env=variables, text=True, **pipes) for command in commands]
    return [rank.communicate(timeout=600) for rank in ranks]


@pytest.mark.parametrize("check", CHECKS)
def test_every_rank_passes(outputs, check):
    assert all(check in passed.split() for passed, _ in outputs), "\n".join(errors for _, errors in outputs)
