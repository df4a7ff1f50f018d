"""Real gloo processes on loopback. ranks.py holds the checks; each world size runs them all in one launch."""

import os
import subprocess
import sys

import pytest

CHECKS = [
    "placements",
    "edited_weights_and_zero_lines",
    "nan_on_one_rank",
    "plain_tensors_beside_shards",
    "refusals_and_partial_gradients",
    "traffic",
    "rounding_noise",
    "ddp",
    "fsdp",
    "cpu_shards_on_a_gpu_mesh",
    "whole_state_loads_into_shards",
]
IN_BACKWARD = ["fsdp_in_backward", "in_backward_beside_other_gradients", "wrappers_that_are_refused"]
# Saved on three ranks, and resumed on two.
LAUNCHES = {
    3: [*CHECKS, "save", "formulas", "other_factorings", "offloaded_formulas"],
    2: [*CHECKS, "resume", "portable_formulas", *IN_BACKWARD, "fsdp1_resumes"],
    4: [*CHECKS, "portable_formulas"],
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("ranks"), {}
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    for size, checks in LAUNCHES.items():
        commands = [
            [sys.executable, "-m", "tests.pytorch.ranks", str(rank), str(size), folder, *checks] for rank in range(size)
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        ranks = [subprocess.Popen(command, env=variables, text=True, **pipes) for command in commands]
        results[size] = [rank.communicate(timeout=600) for rank in ranks]
    return results


@pytest.mark.parametrize(("size", "check"), [(size, check) for size, checks in LAUNCHES.items() for check in checks])
def test_every_rank_passes(outputs, size, check):
    assert all(check in passed.split() for passed, _ in outputs[size]), "\n".join(errors for _, errors in outputs[size])
