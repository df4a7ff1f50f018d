"""torch's own table of optimizer tests, its schedulers, and the ways in which other libraries treat an optimizer."""

import copy
import pickle

import pytest
import torch
import transformers.optimization
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db
from torch.utils.dlpack import to_dlpack

from fastadafactor import _native
from fastadafactor.torch import Adafactor, AdamW, Lamb, _front, optim

from .support import (
    KINDS,
    assert_close,
    assert_equal,
    clones,
    every_class,
    on_cpu,
    parameters,
    set_gradients,
    settle,
    through_a_file,
    train,
)

settings.load_profile("seeded")  # importing torch's tests has loaded theirs
TORCHS = {info.optim_cls.__name__: info for info in optim_db if info.optim_cls.__name__ in optim.__all__}
INPUTS = [
    pytest.param(name, each.kwargs, id=f"{name}-{each.desc}")
    for name, info in TORCHS.items()
    for each in info.optim_inputs_func(device="cpu")
]
every_input = pytest.mark.parametrize(("name", "options"), INPUTS)


def both(name):
    return getattr(optim, name), getattr(torch.optim, name)


@every_input
def test_torchs_inputs_give_torchs_run(device, name, options):
    """Groups, names, a closure, a missing gradient, an empty parameter, zeroed gradients and a reload."""

    def run(kind, device):
        weight, bias, unused, empty = params = parameters(shapes=[(10, 5), (10,), (3,), (0, 5)], device=device)
        groups = [{"params": [("weight", weight), ("unused", unused)]}, {"params": [("bias", bias)], "lr": 0.05}]
        optimizer, x = kind(groups, **options), torch.linspace(-1, 2, 5).to(device)
        if name != "Adafactor":  # torch's divides by its size
            optimizer.add_param_group({"params": [("empty", empty)]})

        def closure():
            optimizer.zero_grad(set_to_none=False)
            loss = (weight.mv(x) + bias).square().sum() + empty.sum()
            loss.backward()
            return loss

        losses = []
        for _ in range(4):
            losses.append(optimizer.step(closure))
            optimizer.load_state_dict(optimizer.state_dict())
            settle(params)
        assert unused not in optimizer.state
        saved = optimizer.state_dict()
        return (losses, params, saved["state"]), [group.keys() for group in saved["param_groups"]]

    (got, keys), (expected, expected_keys) = run(both(name)[0], device), run(both(name)[1], "cpu")
    assert_close(got, expected, rtol=2e-5, atol=1e-5)
    assert keys == expected_keys


@every_input
def test_copies_hooks_and_repr(name, options):
    optimizer, calls = both(name)[0](parameters(), **options), []
    train(optimizer, [1])
    for other in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_equal(other.state_dict()["state"], optimizer.state_dict()["state"])
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("pre"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"replaced": len(saved["param_groups"])})
    assert (optimizer.state_dict(), calls) == ({"replaced": 1}, ["pre"])
    assert repr(optimizer).startswith(f"{name} (\nParameter Group 0")


@pytest.mark.parametrize("name", TORCHS)
def test_what_torch_refuses_is_refused(name):
    # torch's implementations cannot take every mix of tensors and floats. Ours can.
    cases = [
        case
        for case in TORCHS[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
        if "as a Tensor is not supported" not in case.error_regex and "both floats" not in case.error_regex
    ]
    assert len(cases) > 5
    for case in cases:
        given = case.optimizer_error_input
        arguments = parameters() if given.params is None else given.params
        if issubclass(case.error_type, Warning):
            with pytest.warns(case.error_type, match=case.error_regex):
                both(name)[0](arguments, **given.kwargs)
        elif case.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with pytest.raises(case.error_type):
                both(name)[0](arguments, **given.kwargs)
        else:
            with pytest.raises(TypeError, match="complex"):
                both(name)[0](arguments, **given.kwargs).step()


def test_optim_stands_in_for_torchs_module():
    assert optim.lr_scheduler is lr_scheduler
    assert optim.RMSprop is torch.optim.RMSprop
    assert isinstance(optim.AdamW(parameters()), optim.Optimizer)


END = 10
SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / END),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.5),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 3),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, END]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, total_iters=END),
    "LinearLR": lambda o: lr_scheduler.LinearLR(o, start_factor=0.3, end_factor=0.0, total_iters=END),
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.5),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [SCHEDULERS[n](o) for n in ("StepLR", "LinearLR")], [1]),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, END),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([SCHEDULERS[n](o) for n in ("StepLR", "LinearLR")]),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.0, 0.1, END // 2, cycle_momentum="betas" in o.defaults),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, END),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(
        o, 0.1, END + 1, anneal_strategy="linear", cycle_momentum="betas" in o.defaults
    ),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, END),
}


def test_every_scheduler_is_listed():
    assert {*SCHEDULERS, "LRScheduler"} == set(lr_scheduler.__all__)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("kind", "peer", "options"),
    [(AdamW, torch.optim.AdamW, {}), (Adafactor, transformers.optimization.Adafactor, {"relative_step": False})],
)
def test_schedulers_run_to_their_end_and_past_it(name, kind, peer, options):
    def run(each):
        optimizer = each(parameters(shapes=[(9, 7), (7,)]), lr=0.1, **options)
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(END + 2):
            if each is peer:  # which would climb, and we stand still
                optimizer.param_groups[0]["lr"] = max(optimizer.param_groups[0]["lr"], 0.0)
            params = train(optimizer, [step])
            if step <= END:
                scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            optimizer.load_state_dict(optimizer.state_dict())
        return params

    assert_close(run(kind), run(peer))


@every_class
def test_a_rate_below_0_counts_as_0_except_in_the_constructor(kind):
    optimizer = kind(parameters(), lr=0.1, weight_decay=0.1)
    optimizer.param_groups[0]["lr"] = -1e-5
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal(train(optimizer, [1]), parameters())
    assert optimizer.param_groups[0]["lr"] == -1e-5
    with pytest.raises(ValueError, match="lr"):
        kind(parameters(), lr=-1e-5)


@pytest.mark.parametrize("warmup_init", [False, True])
def test_a_relative_group_stops_at_a_rate_of_0_also_after_a_resume(warmup_init):
    optimizer, resumed = (Adafactor(parameters(), weight_decay=0.1, warmup_init=warmup_init) for _ in range(2))
    optimizer.param_groups[0]["lr"] = 0
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, resumed, copy.deepcopy(optimizer)):
        assert_equal(train(each, [1]), parameters())
        each.param_groups[0]["lr"] = None
        assert not torch.equal(train(each, [2])[0], parameters()[0])
        assert each.param_groups[0]["warmup_init"] == warmup_init


def test_the_rate_of_0_that_adafactor_schedule_reports_stops_nothing():
    def run(kind):
        optimizer = kind(parameters())
        scheduler = transformers.optimization.AdafactorSchedule(optimizer)
        for seed in (1, 2):
            params = train(optimizer, [seed])
            optimizer.zero_grad()
            scheduler.step()
            assert optimizer.param_groups[0]["lr"] == 0
        resumed = kind(params)
        resumed.load_state_dict(optimizer.state_dict())
        return train(resumed, [3])

    assert_close(run(Adafactor), run(transformers.optimization.Adafactor))


def test_the_callers_own_group_is_honoured():
    def run(kind):
        group = {"params": parameters()}
        optimizer = kind([group])
        train(optimizer, [1])
        group["weight_decay"] = 0.5
        assert optimizer.state_dict()["param_groups"][0]["weight_decay"] == 0.5
        train(optimizer, [2])
        optimizer.param_groups[0]["weight_decay"] = 0.25
        assert group["weight_decay"] == 0.25
        return train(optimizer, [3])

    assert_close(run(Adafactor), run(transformers.optimization.Adafactor))


def test_a_groups_own_rate_is_used():
    got = train(Adafactor([{"params": parameters(), "lr": 1e-2}]), [1])
    assert_close(got, train(transformers.optimization.Adafactor(parameters(), lr=1e-2, relative_step=False), [1]))


@pytest.mark.parametrize("form", ["tensors", "list"])
def test_options_edited_in_place(form):
    def run(kind):
        betas = (torch.tensor(0.9), torch.tensor(0.99))
        optimizer = kind(parameters(), lr=torch.tensor(0.1), betas=betas)
        group = optimizer.param_groups[0]
        group["betas"] = [0.9, 0.99] if form == "list" else group["betas"]
        train(optimizer, [1])
        group["lr"].fill_(0.2)
        group["betas"].__setitem__(0, 0.5) if form == "list" else betas[0].fill_(0.5)
        return train(optimizer, [2])

    assert_close(run(AdamW), run(torch.optim.AdamW))


def swap_for_a_flat_tensor(optimizer):
    """As DeepSpeed's ZeRO does."""
    group = optimizer.param_groups[0]
    group["params"] = [torch.cat([param.detach().flatten() for param in group["params"]]).requires_grad_()]


@pytest.mark.parametrize(("kind", "options"), [(Adafactor, {}), (Lamb, {}), (AdamW, {"max_grad_norm": 1.0})])
@pytest.mark.parametrize("shapes", [[(4, 6), (7,)], [(4, 6)]])
def test_a_group_that_was_flattened_is_refused(kind, options, shapes):
    optimizer = kind(parameters(shapes=shapes), **options)
    swap_for_a_flat_tensor(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(TypeError, match="DeepSpeed ZeRO"):
        train(optimizer, [1])


def test_swaps_that_hide_nothing_are_stepped():
    def run(kind):
        optimizer = kind(parameters())
        swap_for_a_flat_tensor(optimizer)
        return train(optimizer, [1])

    assert_close(run(AdamW), run(torch.optim.AdamW))
    optimizer = Adafactor([{"params": [param]} for param in parameters(torch.bfloat16)])
    for group, master in zip(optimizer.param_groups, parameters(), strict=True):
        group["params"] = [master.detach()]
    assert_close(train(optimizer, [1]), train(transformers.optimization.Adafactor(parameters()), [1]))


def test_a_gradient_without_memory_and_a_parameter_added_to_a_named_group():
    def run(kind):
        first, second = parameters(shapes=[(4, 6), (7,)])
        optimizer = kind([("first", first)], lr=0.1)
        train(optimizer, [1])
        optimizer.param_groups[0]["params"].append(second)
        optimizer.zero_grad()
        (first.sgn().sum() + second.square().sum()).backward()
        assert first.grad._is_zerotensor()
        first.grad = first.grad if kind is AdamW else torch.zeros(4, 6)
        optimizer.step()
        return first, second

    assert_close(run(AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inference_mode_is_as_in_torch(dtype):
    def run(kind):
        with torch.inference_mode():
            optimizer = kind(parameters(dtype), lr=0.1)
            params = train(optimizer, [1, 2])
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            train(optimizer, [3])
        return params

    assert_close(run(AdamW), run(torch.optim.AdamW))
    optimizer = AdamW(parameters(dtype), lr=0.1)
    with torch.inference_mode():
        train(optimizer, [1])
    assert_close(train(optimizer, [2]), train(torch.optim.AdamW(parameters(dtype), lr=0.1), [1, 2]))


def test_flushing_subnormals_gives_the_same_bits_on_any_thread_count():
    def run(threads):
        torch.set_num_threads(threads)
        optimizer = AdamW(parameters(shapes=[(700, 700)]), eps=1e-30)
        return train(optimizer, [1], 1e-19), optimizer.state_dict()["state"]

    threads = torch.get_num_threads()
    run(3)  # starts the workers in the usual mode
    torch.set_flush_denormal(True)
    try:
        assert_equal(run(3), run(1))
    finally:
        torch.set_flush_denormal(False)
        _native.pool.stop()  # a thread that started meanwhile would go on flushing, in later tests
        torch.set_num_threads(threads)


def negated(tensor):
    return torch._neg_view(-tensor.detach())


def shrunk(tensor, size=16):
    tensor.untyped_storage().resize_(size)
    return tensor


def offset(tensor):
    return torch.cat([tensor.detach().flatten()] * 2)[tensor.numel() :].view(tensor.shape)


def first_array(optimizer, param):
    return next((value for value in optimizer.state[param].values() if getattr(value, "ndim", 0)), torch.ones(9))


def set_data(change):
    return lambda optimizer, param: setattr(param, "data", change(param.data))


def set_grad(change):
    return lambda optimizer, param: setattr(param, "grad", change(param.grad))


# What is done to a parameter between steps, and the error that must follow.
SPOILS = {
    "nothing": (lambda *_: None, None),
    "shrunk weights": (lambda _, param: shrunk(param), "freed or resized"),
    "shrunk behind an offset": (set_data(lambda data: shrunk(offset(data), data.nbytes)), "freed or resized"),
    "freed behind an offset": (set_data(lambda data: shrunk(offset(data), 0)), "freed or resized"),
    "shrunk gradient": (set_grad(shrunk), "gradient.*freed or resized"),
    "shrunk state": (lambda *given: shrunk(first_array(*given), 4), "freed or resized"),
    "negated weights": (set_data(negated), "lazily negated"),
    "weights negated in place": (set_data(torch._neg_view), "lazily negated"),
    "state negated in place": (
        lambda *given: setattr(first_array(*given), "data", torch._neg_view(first_array(*given))),
        "lazily negated",
    ),
    "freed and replaced": (set_data(lambda data: torch.ones_like(shrunk(data, 0))), None),
    "negated gradient": (set_grad(negated), None),
    "negated state": (lambda *given: setattr(first_array(*given), "data", negated(first_array(*given))), "negated"),
    "offset weights": (set_data(offset), None),
    "transposed weights": (set_data(lambda data: data.mT.contiguous().mT), None),
    "reshaped": (lambda _, p: (setattr(p, "data", p.data.view(6, 4)), setattr(p, "grad", torch.ones_like(p))), "shape"),
    "reshaped weights": (set_data(lambda data: data.view(6, 4)), "shape"),
    "float64": (set_data(torch.Tensor.double), None),
    "float16": (set_data(torch.Tensor.half), None),
    "broadcast gradient": (set_grad(lambda grad: grad[0].expand(4, 6)), None),
    "zero gradient": (set_grad(lambda grad: torch._efficientzerotensor(5, 6, dtype=grad.dtype)[1:]), None),
    "negative step": (lambda optimizer, param: optimizer.state[param].update(step=torch.tensor(-1.0)), "step"),
    "int step": (lambda optimizer, param: optimizer.state[param].update(step=5), None),
    "state in 16 bits": (lambda *given: setattr(first_array(*given), "data", first_array(*given).bfloat16()), None),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("export", ["table", "capsule"])
@settings(max_examples=12)
@given(st.sampled_from(KINDS), st.sampled_from([torch.float32, torch.bfloat16]), st.integers(0, 2))
def test_the_fast_check_and_pythons_agree(monkeypatch, spoil, export, kind, dtype, steps_before):
    if export == "capsule":  # as with torch before 2.10
        monkeypatch.setattr(_front.Tensors, "tensors", (*_front.READING[:3], to_dlpack))

    def verdict(forgets):
        good, param = parameters(dtype, [(3,), (4, 6)])
        optimizer = kind([good, param], lr=0.1)
        train(optimizer, range(steps_before))
        set_gradients([good, param], 5)
        SPOILS[spoil][0](optimizer, param)
        before = clones([good])
        if forgets:  # so that the fast check declines
            optimizer._stepper.forget()
        try:
            optimizer.step()
        except (TypeError, ValueError) as error:
            assert_equal([good], before)
            return str(error)
        return on_cpu(param).tolist()

    fast = verdict(False)
    assert fast == verdict(True)
    if steps_before and SPOILS[spoil][1]:
        with pytest.raises(ValueError, match=SPOILS[spoil][1]):
            raise ValueError(fast)
    elif steps_before:
        assert isinstance(fast, list)


def test_flat_slices_of_each_parameter_are_refused():
    optimizer = Adafactor(parameters(shapes=[(4, 6), (8,)]))
    group = optimizer.param_groups[0]
    group["params"] = [param.detach().flatten().chunk(2)[0] for param in group["params"]]
    with pytest.raises(TypeError, match="flat tensors"):
        train(optimizer, [1])


@pytest.mark.parametrize("edit", ["pop", "reverse", "replace"])
def test_groups_may_be_removed_and_reordered(edit):
    def run(kind):
        matrix, vector, other = parameters(shapes=[(4, 6), (7,), (5,)])
        optimizer = kind([{"params": [matrix]}, {"params": [vector]}])
        train(optimizer, [1])
        if edit == "pop":
            optimizer.param_groups.pop(0)
        elif edit == "reverse":
            optimizer.param_groups.reverse()
        else:
            optimizer.param_groups.clear()
            optimizer.add_param_group({"params": [other]})
        return train(optimizer, [2])

    assert_close(run(Adafactor), run(transformers.optimization.Adafactor))


@pytest.mark.parametrize("name", optim.__all__)
def test_lazy_modules_may_get_their_shapes_after_the_optimizer_is_made(name):
    def run(module):
        torch.manual_seed(0)
        used, unused = torch.nn.LazyLinear(3), torch.nn.LazyLinear(2)
        optimizer = getattr(module, name)([*used.parameters(), *unused.parameters()], lr=0.1)
        used(torch.ones(4)).square().sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        return list(used.parameters())

    assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize("keeps_original", [False, True])
def test_a_wrapper_that_copies_the_attributes_steps_its_own_groups(keeps_original):
    def run(kind):
        original, wrapper = kind(parameters()), kind.__new__(kind)
        vars(wrapper).update(vars(original))
        if not keeps_original:
            del original
        source = kind(parameters(), lr=0.1)
        train(source, [1])
        wrapper.load_state_dict(source.state_dict())
        return train(wrapper, [2])

    assert_close(run(AdamW), run(torch.optim.AdamW))
