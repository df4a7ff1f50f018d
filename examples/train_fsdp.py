"""Trains a model sharded by FSDP2: `torchrun --nproc-per-node 2 examples/train_fsdp.py --checkpoint run`.

Run it again, on any number of ranks, and it resumes.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from fastadafactor.torch import Adafactor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save to")
    options = parser.parse_args()

    # With GPUs, the model computes there, while its shards stay on the CPU and are stepped there.
    gpus = torch.cuda.device_count()
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    device = torch.device("cuda", dist.get_node_local_rank()) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)

    torch.manual_seed(0)
    teacher = nn.Linear(64, 10).requires_grad_(False).to(device)
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 10))
    for module in (model[0], model[2], model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(pin_memory=bool(gpus)))
    optimizer = Adafactor(model.parameters(), max_grad_norm=1.0)

    def state() -> dict[str, object]:
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))

    if options.checkpoint and options.checkpoint.exists():
        saved = state()
        dcp.load(saved, checkpoint_id=options.checkpoint)
        set_state_dict(model, optimizer, **saved)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(options.steps):
        x = torch.randn(64, 64, device=device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), teacher(x))
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")

    if options.checkpoint:
        dcp.save(state(), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
