"""The checks that every rank of test_distributed.py runs: `python -m tests.pytorch.ranks RANK SIZE FOLDER CHECK...`."""

import copy
import datetime
import itertools
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fastadafactor.torch as ft
from fastadafactor.torch import Adafactor, AdamW, Lamb, _backward, _offload, optim

from ..reference import LR, UPDATES, Follower
from .late_streams import LateDevice
from .support import assert_equal, clones, parameters, through_a_file, use_portable, wide

KINDS = [Adafactor, AdamW, Lamb]
# Even, uneven and empty shards, in every layout of the kernel.
SHAPES = [(12, 24), (601, 520), (1, 70), (70, 1), (2, 2), (900, 3), (3, 900), (5,), (1,), (7, 5, 3, 3), (9, 20, 20), ()]
SMALL_SHAPES = [(121, 90), (1, 70), (70, 1), (5,), (7, 5, 3, 3), ()]
RANK, SIZE, FOLDER = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]


def line():
    return init_device_mesh("cpu", (SIZE,))


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def spread(tensor, mesh, axes):
    """`axes` has, for each axis of the mesh, the tensor's axis to split, or None."""
    placements = [Shard(axis % tensor.ndim) if axis is not None and tensor.ndim else Replicate() for axis in axes]
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Pair:
    """An optimizer on shards, and its twin on the whole tensors."""

    def __init__(self, kind, mesh, axes, shapes=SHAPES, dtype=torch.float32, **options):
        self.mesh, self.axes, self.plain = mesh, axes, parameters(dtype, shapes)
        self.sharded = [nn.Parameter(spread(param, mesh, axes)) for param in self.plain]
        self.optimizer, self.twin = (kind(params, lr=0.1, **options) for params in (self.sharded, self.plain))

    def set_gradients(self, seed):
        torch.manual_seed(seed)
        for plain, sharded in zip(self.plain, self.sharded, strict=True):
            plain.grad = torch.randn_like(plain) * torch.randn_like(plain).exp()
            sharded.grad = spread(plain.grad, self.mesh, self.axes)

    def train(self, seeds):
        for seed in seeds:
            self.set_gradients(seed)
            self.optimizer.step()
            self.twin.step()

    def assert_agree(self):
        for plain, sharded in zip(self.plain, self.sharded, strict=True):
            torch.testing.assert_close(whole(sharded), plain, rtol=1e-5, atol=2e-6)
            for key, value in self.twin.state[plain].items():
                torch.testing.assert_close(whole(self.optimizer.state[sharded][key]), value, rtol=2e-5, atol=1e-6)


def placements():
    cuts = [(line(), [axis]) for axis in (0, -1, -2, None)]
    if SIZE == 4:
        mesh = grid()
        cuts += [(mesh, axes) for axes in ([None, 0], [0, -1], [-1, -2], [0, 0])]
    for (mesh, axes), kind in itertools.product(cuts, KINDS):
        options = {"clip_threshold": 0.5} if kind is Adafactor else {"max_grad_norm": 1.0}
        pair = Pair(kind, mesh, axes, weight_decay=0.1, **options)
        pair.train([1, 2, 3])
        pair.assert_agree()


def follow_the_formulas(dtypes, cuts, settle=lambda: None, **options):
    for name, dtype, (mesh, axes), limit in itertools.product(UPDATES, dtypes, cuts, (None, 30.0)):
        pair, follower = Pair(AdamW, mesh, axes, SMALL_SHAPES, dtype), Follower(name, limit)
        optimizer = getattr(ft, name)(pair.sharded, lr=LR, max_grad_norm=limit, **UPDATES[name][0], **options)
        for seed in (1, 2):
            before = wide(map(whole, pair.sharded))
            pair.set_gradients(seed)
            optimizer.step()
            settle()
            follower.check(
                before, wide(p.grad for p in pair.plain), wide(map(whole, pair.sharded)), torch.finfo(dtype).eps
            )
            assert optimizer.grad_norm == pytest.approx(follower.norm, rel=1e-5)


def formulas():
    follow_the_formulas([torch.bfloat16, torch.float16, torch.float64], [(line(), [0])])


def portable_formulas():
    with pytest.MonkeyPatch.context() as patches:
        use_portable(patches.setattr, strip=4096)
        follow_the_formulas([torch.bfloat16], [(grid(), [0, -1])] if SIZE == 4 else [(line(), [-1])])


def offloaded_formulas():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(_offload, "LEAST_PIECE", 3000)
        follow_the_formulas([torch.bfloat16], [(line(), [0])], LateDevice(patches.setattr).catch_up, offload=True)


def other_factorings():
    shapes = [(12, 24), (10, 9, 3, 3), (3, 3, 9, 10), (9, 2, 11), (20, 3), (5,)]
    kinds = [(Adafactor, {"factor": "largest", "min_dim_size_to_factor": 4}), (optim.Adafactor, {})]
    for (kind, options), axis, dtype in itertools.product(kinds, (0, 1, -1), (torch.float32, torch.float64)):
        pair = Pair(kind, line(), [axis], shapes, dtype, **options)
        pair.train([1])
        pair.optimizer.load_state_dict(through_a_file(pair.twin.state_dict()))
        pair.train([2])
        pair.assert_agree()


def edited_weights_and_zero_lines():
    pair = Pair(Adafactor, line(), [0], [(1200, 300)])
    pair.train([1, 2, 3])
    pair.plain[0].data[-50:] *= 10
    if RANK == SIZE - 1:
        pair.sharded[0]._local_tensor.data[-50:] *= 10
    pair.set_gradients(4)
    grad = pair.plain[0].grad.mul_(1e8)
    grad[5], grad[:, 7] = 0, 0
    pair.sharded[0].grad = spread(grad, pair.mesh, [0])
    pair.optimizer.step()
    pair.twin.step()
    pair.assert_agree()


def nan_on_one_rank():
    for kind, axes, limit in itertools.product(KINDS, ([0], [-1], [None]), (None, 1.0)):
        pair = Pair(kind, line(), axes, [(12, 24), (12, 24), (8,)], max_grad_norm=limit)
        pair.train([1])
        pair.set_gradients(2)
        pair.plain[1].grad[0, 0] = torch.nan
        if RANK == SIZE - 1:
            pair.sharded[1].grad._local_tensor[0, 0] = torch.nan
        for optimizer in (pair.optimizer, pair.twin):
            with pytest.warns(RuntimeWarning, match="whole step" if limit else r"\['params'\]\[1\]"):
                optimizer.step()
        pair.assert_agree()


def plain_tensors_beside_shards():
    pair = Pair(AdamW, line(), [0], [(12, 24)], max_grad_norm=1.0)
    extras = parameters(shapes=[(30,)]) + parameters(shapes=[(30,)])
    for optimizer, extra in zip((pair.optimizer, pair.twin), extras, strict=True):
        extra.grad = torch.full((30,), 9.0)
        optimizer.add_param_group({"params": [extra]})
    pair.train([1, 2])
    pair.assert_agree()
    torch.testing.assert_close(*extras)


def refusals_and_partial_gradients():
    mesh = line()
    param = nn.Parameter(DTensor.from_local(torch.ones(4), mesh, [Partial()]))
    param.grad = param.detach().clone()
    with pytest.raises(ValueError, match="placement Partial"):
        Adafactor([param]).step()

    pair = Pair(Adafactor, mesh, [0], [(12, 24)])
    if RANK == 0:
        pair.set_gradients(1)
    with pytest.raises(RuntimeError, match="on some ranks only"):
        pair.optimizer.step()
    assert_equal(whole(pair.sharded[0]), pair.plain[0])

    pair = Pair(AdamW, mesh, [None], [(12, 24)])
    pair.sharded[0].grad = DTensor.from_local(torch.full((12, 24), float(RANK)), mesh, [Partial()])
    pair.plain[0].grad = torch.full((12, 24), float(sum(range(SIZE))))
    pair.optimizer.step()
    pair.twin.step()
    pair.assert_agree()


def traffic():
    def sent(shapes):
        pair = Pair(Adafactor, line(), [0], shapes)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            pair.train([1])
        return [call.args[0].nbytes for call in spy.call_args_list]

    assert len(sent([(64, 100)])) == len(sent([(64, 100)] * 20)) == 2
    assert sent([(64, 100)]) == sent([(6400, 100)])
    assert sum(sent([(64, 1100)])) - sum(sent([(64, 100)])) == 4 * 1000


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(SIZE)]
    dist.all_gather(parts, tensor.contiguous())
    return parts


def rounding_noise():
    for axis in (0, None):
        param = nn.Parameter(spread(torch.ones(SIZE * 50, 40, dtype=torch.bfloat16), line(), [axis]))
        param.grad = torch.ones_like(param)
        Adafactor([param], lr=2**-9).step()
        parts = gathered(param.detach().to_local())
        assert all(torch.equal(parts[0], part) == (axis is None) for part in parts[1:])


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 28), nn.Tanh(), nn.Linear(28, 7), nn.Tanh(), nn.Linear(7, 1))


def fit(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        x = torch.randn(16, 10, generator=torch.Generator().manual_seed(seed)).to(next(model.parameters()).dtype)
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()


def assert_trains_like_one_process(model, kind, seeds):
    plain = small_model()
    fit(plain, kind(plain.parameters(), lr=0.01), seeds)
    torch.testing.assert_close([whole(p) for p in model.parameters()], list(plain.parameters()), rtol=1e-4, atol=1e-5)


def ddp():
    for kind in KINDS:
        model = nn.parallel.DistributedDataParallel(small_model().bfloat16())
        fit(model, kind(model.parameters(), lr=1e-3), range(10 * RANK, 10 * RANK + 5))
        for param in model.parameters():
            assert_equal(gathered(param.detach()), [param.detach()] * SIZE)


def fsdp():
    def with_tensor_parallelism():
        mesh = grid()
        model = parallelize_module(small_model(), mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["outer"])

    builders = [
        lambda: fully_shard(small_model(), mesh=line()),
        lambda: fully_shard(small_model(), mesh=line(), offload_policy=CPUOffloadPolicy(pin_memory=False)),
    ]
    if SIZE == 4:
        builders += [lambda: fully_shard(small_model(), mesh=grid()), with_tensor_parallelism]
    for build, kind in itertools.product(builders, KINDS):
        model = build()
        fit(model, kind(model.parameters(), lr=0.01), range(3))
        assert_trains_like_one_process(model, kind, range(3))


def fsdp_in_backward():
    def run(kind, syncs, in_backward, offload):
        model = small_model()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=line())
        passes = {"in_backward": True, "accumulation_steps": 2} if in_backward else {}
        optimizer = kind(model.parameters(), lr=0.01, offload=offload, **passes)
        for seed in range(5):
            model.set_requires_gradient_sync(syncs or seed % 2 == 1 or seed == 4)
            model(torch.randn(16, 10, generator=torch.Generator().manual_seed(seed + RANK))).square().mean().backward()
            if seed % 2 or seed == 4:
                assert all(param.grad is None for param in model.parameters()) == (
                    in_backward and (offload or (syncs and seed < 4))
                )
                optimizer.step()
                optimizer.zero_grad()
            late.catch_up()
        return [whole(param) for param in model.parameters()], optimizer.grad_norm

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(_backward, "LEAST_BUCKET", 800)
        late = LateDevice(patches.setattr)
        for kind, syncs in itertools.product([Adafactor, AdamW], (True, False)):
            expected = run(kind, syncs, False, False)
            for offload in (False, True):
                torch.testing.assert_close(run(kind, syncs, True, offload), expected, rtol=1e-5, atol=1e-7)


def in_backward_beside_other_gradients():
    """Only one rank's plain tensor has a gradient."""

    def run(**options):
        model, extra = small_model(), nn.Parameter(torch.ones(190))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=line())
        optimizer = Adafactor([*model.parameters(), extra], lr=0.01, **options)
        for seed in range(2):
            x = torch.randn(16, 10, generator=torch.Generator().manual_seed(seed + RANK))
            loss = model(x).square().mean()
            (loss + extra.sum() if RANK == 0 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [whole(param) for param in model.parameters()], extra

    with mock.patch.object(_backward, "LEAST_BUCKET", 800):
        assert_equal(run(in_backward=True), run())


def wrappers_that_are_refused():
    for options in ({}, {"offload": True, "max_grad_norm": 1.0}):
        model = small_model()
        optimizer = Adafactor(model.parameters(), in_backward=True, **options)
        fit(model, optimizer, [1])
        with pytest.raises(RuntimeError, match="DDP"):
            fit(nn.parallel.DistributedDataParallel(model), optimizer, [2])
    model = nn.parallel.DistributedDataParallel(small_model())
    with pytest.raises(RuntimeError, match=r"DDP.*No weight has moved"):
        fit(model, Adafactor(model.parameters(), in_backward=True), [1])
    assert_equal(list(model.parameters()), list(small_model().parameters()))
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(small_model().parameters(), AdamW, lr=0.01, max_grad_norm=1.0)
    model = small_model()
    fit(model, ZeroRedundancyOptimizer(model.parameters(), Adafactor, lr=0.01), range(3))
    assert_trains_like_one_process(model, Adafactor, range(3))


def fsdp1_resumes():
    def build(use_orig_params, kind=AdamW):
        model = FSDP1(small_model(), use_orig_params=use_orig_params, device_id=torch.device("cpu"))
        return model, kind(model.parameters(), lr=0.01)

    def through_rank_0(model, optimizer, other, resumed):
        configs = FullStateDictConfig(rank0_only=False), FullOptimStateDictConfig(rank0_only=True)
        with FSDP1.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs):
            saved = FSDP1.optim_state_dict(model, optimizer)
        with FSDP1.state_dict_type(other, StateDictType.FULL_STATE_DICT, *configs):
            resumed.load_state_dict(FSDP1.optim_state_dict_to_load(other, resumed, saved))

    def through_state_dicts(model, optimizer, other, resumed, **options):
        options = StateDictOptions(full_state_dict=True, **options)
        weights, saved = get_state_dict(model, optimizer, options=options)
        set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=saved, options=options)

    def flattened(*runs):
        through_state_dicts(*runs, flatten_optimizer_state_dict=True)

    for use_orig_params, carry in [
        (False, through_rank_0),
        (True, through_state_dicts),
        (True, flattened),
    ]:
        results = []
        for kind in (AdamW, torch.optim.AdamW):
            (model, optimizer), (other, resumed) = build(use_orig_params, kind), build(use_orig_params, kind)
            fit(model, optimizer, range(3))
            carry(model, optimizer, other, resumed)
            other._flat_param.data.copy_(model._flat_param)
            fit(other, resumed, range(3, 6))
            fit(model, optimizer, range(3, 6))
            torch.testing.assert_close(other._flat_param.data, model._flat_param.data)
            results.append(other._flat_param.data)
        torch.testing.assert_close(*results)


def cpu_shards_on_a_gpu_mesh():
    """What CPUOffloadPolicy hands to the optimizer. Only the mesh's name for its device stands for the GPU."""

    def offloaded(tensor, mesh):
        spec = DTensorSpec(mesh, tensor.placements, tensor._spec.tensor_meta)
        return DTensor(tensor._local_tensor.detach().clone(), spec, requires_grad=False)

    def step_on(backend):
        pair = Pair(Adafactor, line(), [0], [(12, 24)])
        pair.set_gradients(1)
        # Named, since torch's caches take meshes that differ only in their backend for the same.
        mesh = DeviceMesh.from_group(dist.new_group(backend=backend), "cuda", mesh_dim_names=(backend,))
        param = nn.Parameter(offloaded(pair.sharded[0], mesh))
        param.grad = offloaded(pair.sharded[0].grad, mesh)
        optimizer = Adafactor([param], lr=0.1)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        pair.optimizer.step()
        assert_equal(param._local_tensor, pair.sharded[0]._local_tensor)
        assert optimizer.state[param]["exp_avg_sq_row"]._local_tensor.is_cpu

        # Older FSDP2 calls the hooks while the gradient is on its way to the host.
        optimizer, grad = Adafactor([param], lr=0.1, in_backward=True), param.grad._local_tensor
        twin, arriving = Adafactor(pair.sharded, lr=0.1), grad.clone()
        grad.zero_()
        stream = mock.Mock(synchronize=lambda: grad.copy_(arriving))
        with mock.patch.object(torch.accelerator, "current_stream", lambda: stream):
            for hook in param._post_accumulate_grad_hooks.values():
                hook(param)
        twin.step()
        assert_equal(param._local_tensor, pair.sharded[0]._local_tensor)

    step_on("cpu:gloo,cuda:gloo")
    with pytest.raises(ValueError, match="cpu:gloo,cuda:nccl"):
        step_on("cuda:gloo")


def whole_state_loads_into_shards():
    pair = Pair(Adafactor, line(), [0], beta1=0.9)
    pair.train([1])
    pair.optimizer.load_state_dict(through_a_file(pair.twin.state_dict()))
    pair.twin = Adafactor(clones(pair.plain))
    pair.twin.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
    pair.plain = pair.twin.param_groups[0]["params"]
    pair.train([2])
    pair.assert_agree()


def checkpointed(kind):
    model = fully_shard(small_model(), mesh=line())
    return model, kind(model.parameters(), lr=0.01), f"{FOLDER}/{kind.__name__}"


def save():
    for model, optimizer, path in map(checkpointed, KINDS):
        fit(model, optimizer, range(3))
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)


def resume():
    for model, optimizer, path in map(checkpointed, KINDS):
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        fit(model, optimizer, range(3, 6))
        assert_trains_like_one_process(model, type(optimizer), range(6))


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    store, timeout = f"file://{FOLDER}/store{SIZE}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, SIZE, RANK)
    for name in sys.argv[4:]:
        globals()[name]()
        print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
