"""Which optimizer a Trainer's arguments ask for, and which runs are left to transformers."""

from typing import Any

import torch
import transformers
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ..torch import SGD, Adafactor, AdamW, Lion

Choice = tuple[type[torch.optim.Optimizer], dict[str, Any]]

OPTIMS = ("adafactor", "adamw_torch", "adamw_torch_fused", "sgd", "lion_32bit")
REPLACEMENTS: dict[Any, type[torch.optim.Optimizer]] = {
    transformers.optimization.Adafactor: Adafactor,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}
OUR_OPTIONS = ("in_backward", "offload", "state_dtype", "rounding", "seed", "factor", "min_dim_size_to_factor")
READ_BY_TRANSFORMERS = {"sgd": ("momentum", "dampening", "weight_decay", "nesterov")}
TRAINING_ARGUMENTS = {"max_grad_norm": "max_grad_norm", "accumulation_steps": "gradient_accumulation_steps"}


def optim_name(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def parsed(text: str) -> object:
    return int(text) if text.isdecimal() else {"true": True, "false": False, "none": None}.get(text.lower(), text)


def optim_args(args: Any) -> dict[str, object]:
    pairs = [item.split("=") for item in args.optim_args.replace(" ", "").split(",")] if args.optim_args else []
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"'optim_args' must look like 'in_backward=True,offload=True', but got {args.optim_args!r}")
    return {name: parsed(value) for name, value in pairs}


def our_options(args: Any) -> dict[str, object]:
    """The part of `optim_args` that transformers knows nothing of."""
    return {name: value for name, value in optim_args(args).items() if name in OUR_OPTIONS}


def check_optim_args(args: Any) -> None:
    """transformers ignores unknown names. To obey them would change a run, and to ignore them would hide a typo."""
    known = OUR_OPTIONS + READ_BY_TRANSFORMERS.get(optim_name(args), ())
    for name in optim_args(args):
        if name in TRAINING_ARGUMENTS:
            raise ValueError(f"'optim_args' cannot set {name!r}; use TrainingArguments({TRAINING_ARGUMENTS[name]}=...)")
        if name not in known:
            raise ValueError(
                f"'optim_args' for optim={optim_name(args)!r} may set {', '.join(known)}, but got {name!r}. "
                "For the optimizer's other arguments, pass optimizer_cls_and_kwargs to the Trainer"
            )


def from_bitsandbytes(_: object, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of transformers' "lion_32bit", with the momentum under our name for it."""

    def renamed(state: dict[str, Any]) -> dict[str, Any]:
        momentum = state.get("__bnb_optimizer_quant_state__", state).get("state1")
        is_32_bit = momentum is not None and momentum.dtype == torch.float32
        return {"step": state["step"], "exp_avg": momentum} if is_32_bit else state

    return saved | {"state": {key: renamed(state) for key, state in saved["state"].items()}}


def other_engine(trainer: Any) -> str | None:
    """What wraps this run, unless that is DDP, FSDP2 or nothing. The rest reshape, split or clip in their own ways."""
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_xla_enabled:
        return "XLA"
    if is_sagemaker_mp_enabled():
        return "SageMaker's model parallelism"
    if trainer.is_fsdp_enabled and not accelerator.is_fsdp2:
        return "FSDP1"
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        return kind
    layouts = (
        accelerator.parallelism_config,
        getattr(getattr(trainer.model, "config", None), "distributed_config", None),
    )
    for axis, name in {"tp": "tensor", "pp": "pipeline", "ep": "expert", "cp": "context", "sp": "sequence"}.items():
        if any((getattr(layout, f"{axis}_size", None) or 1) > 1 for layout in layouts):
            return f"{name} parallelism"
    return None


def choose(trainer: Any, model: Any) -> Choice | str:
    """Our class and its arguments, or else the reason why transformers builds the optimizer."""
    args = trainer.args
    if engine := other_engine(trainer):
        return f"the run uses {engine}"
    if (name := optim_name(args)) not in OPTIMS:
        return f"optim={name!r} is none of {', '.join(OPTIMS)}"
    check_optim_args(args)
    if name == "lion_32bit":  # transformers would need bitsandbytes even to name its arguments
        if trainer.get_optimizer_cls_and_kwargs is not transformers.Trainer.get_optimizer_cls_and_kwargs:
            return "get_optimizer_cls_and_kwargs is overridden"
        return Lion, {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)} | our_options(args)
    kind, options = trainer.get_optimizer_cls_and_kwargs(args, model)
    if kind not in REPLACEMENTS:
        return f"get_optimizer_cls_and_kwargs chose {kind.__name__}"
    return REPLACEMENTS[kind], options | our_options(args)
