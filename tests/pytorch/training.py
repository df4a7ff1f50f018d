"""A small model, and the usual training loop."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .support import settle


class Model(nn.Module):
    """It has tied weights, a layer that runs twice, one that only some batches use, and one that none does."""

    def __init__(self, checkpointing=None, width=48):
        super().__init__()
        torch.manual_seed(0)
        self.checkpointing = checkpointing
        self.table, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.out.weight = self.table.weight
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))
        self.twice, self.sometimes, self.never = (nn.Linear(width, width) for _ in range(3))

    def forward(self, seed):
        weight = self.table.weight
        x = (
            torch.randn(5, len(weight), generator=torch.Generator().manual_seed(seed))
            .to(weight.dtype)
            .to(weight.device)
        )
        hidden = self.twice(self.table(x))
        for layer in self.layers:
            plain = self.checkpointing is None
            hidden = layer(hidden) if plain else checkpoint(layer, hidden, use_reentrant=self.checkpointing)
        hidden = self.sometimes(hidden) if seed % 3 == 0 else hidden
        return (self.out(self.twice(hidden)) - x).square().sum()


def fit(model, optimizer, seeds, passes=1, scheduler=None):
    """The last update is short if `passes` does not divide the batches."""
    seeds = list(seeds)
    for start in range(0, len(seeds), passes):
        optimizer.zero_grad()
        for seed in seeds[start : start + passes]:
            model(seed).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        settle(model.parameters())
    return list(model.parameters())
