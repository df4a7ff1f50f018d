"""Two ranks of one thread, on row shards, beside one process of two threads."""

import contextlib
import multiprocessing
import os
import tempfile

from .our_steps import Step, in_torch, on_tensors
from .tables import Table, main
from .workloads import tensors


def rank_step(rank: int, store: str, kind: str, workload: str, dtype: str) -> Step:
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    mesh, params = init_device_mesh("cpu", (2,), mesh_dim_names=(store,)), []
    for whole in tensors(workload, dtype):
        values, grad = (
            distribute_tensor(part, mesh, [Shard(0)], src_data_rank=None) for part in (whole.data, whole.grad)
        )
        params.append(torch.nn.Parameter(values))
        params[-1].grad = grad
    return on_tensors(kind, params)


def follow(store: str, *case: str) -> None:
    step = rank_step(1, store, *case)
    with contextlib.suppress(RuntimeError):  # the first rank has left
        while True:
            step()


def two_ranks(*case: str) -> Step:
    for follower in multiprocessing.active_children():
        follower.kill()
    store = f"{tempfile.mkdtemp()}/store"
    multiprocessing.get_context("spawn").Process(target=follow, args=(store, *case), daemon=True).start()
    return rank_step(0, store, *case)


def one_process(kind: str, workload: str, dtype: str) -> Step:
    import torch

    torch.set_num_threads(2)
    return in_torch(kind, workload, dtype)


CASES = [(kind, "T5-small", "float32") for kind in ("Adafactor", "AdamW", "Lamb")]
TABLES = {"ranks": Table({"two ranks": two_ranks, "one process": one_process}, {}, CASES, "one process")}

if __name__ == "__main__":
    main(TABLES, lambda *case: ", ".join(case), "benchmarks/sharded.md")
