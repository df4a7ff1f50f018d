"""Every elementwise primitive: its inputs, the settings to try, and its formula in plain NumPy.

The tests, the recorder of golden cases and the benchmarks all work from this table.
"""

# ruff: noqa: E501
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

SQUARES = {"v", "vhat", "accum", "accum_update", "mean_square"}
STATE = SQUARES | {"m", "velocity", "norm", "grad_accum", "linear", "stat", "mean_gradient", "moment"}
ARRAYS = STATE | {"var", "grad", "grad_squared", "value", "update", "x", "y", "dy", "w"}
# beta is exact in binary: where the average cancels to 0, its sign must not be that of a rounding error.
SCALARS = {
    **{"lr": 0.1, "alpha": 0.3, "beta": 0.75, "rho": 0.85, "momentum": 0.7, "epsilon": 1e-2, "weight_decay": 0.05},
    **{"beta1": 0.9, "beta2": 0.99, "beta1_power": 0.9**3, "beta2_power": 0.99**3, "global_step": 3},
    **{"one_minus_beta1": 0.125, "one_minus_beta2": 0.02, "one_minus_beta1_power": 0.3, "one_minus_beta2_power": 0.06},
    **{"l1": 0.2, "l2": 0.15, "lr_power": -0.5, "l2_shrinkage": 0.04, "logbase": 0.9, "sign_decay": 0.6},
    **{"w_norm": 3.0, "u_norm": 1.25, "use_weight_decay": 1.0},
}
DEFAULTS = {"use_nesterov": False, "nesterov": False, "update_slots": True, "dampening": 0.0, "axis": -1}


def shrink(s, p, h):
    return np.sign(p) * np.maximum(abs(p) - h * s.l1, 0) / (1 + h * s.l2)


def sigmoid(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def assign(s):
    s.var = s.value.copy()


def assign_sub(s):
    s.var = s.var - s.value


def gradient_descent(s):
    s.var = s.var - s.alpha * s.grad


def proximal_gradient_descent(s):
    s.var = shrink(s, s.var - s.alpha * s.grad, s.alpha)


def sgd(s):
    g = s.grad + getattr(s, "weight_decay", 0) * s.var
    if s.momentum > 0:
        s.velocity = np.where(s.stat > 0, g, s.momentum * s.velocity + (1 - s.dampening) * g)
        s.stat = np.where(s.stat > 0, 0, s.stat)
        g = g + s.momentum * s.velocity if s.nesterov else s.velocity
    s.var = s.var - s.lr * g


def momentum(s):
    s.velocity = s.momentum * s.velocity + s.grad
    s.var = s.var - s.lr * (s.grad + s.momentum * s.velocity if s.use_nesterov else s.velocity)


def keras_momentum(s):
    s.velocity = s.momentum * s.velocity - s.lr * s.grad
    s.var = s.var + (s.momentum * s.velocity - s.lr * s.grad if s.use_nesterov else s.velocity)


def moments(s):
    square = s.grad_squared if hasattr(s, "grad_squared") else s.grad**2
    s.m = s.beta1 * s.m + getattr(s, "one_minus_beta1", 1 - s.beta1) * s.grad
    s.v = s.beta2 * s.v + getattr(s, "one_minus_beta2", 1 - s.beta2) * square


def adam_rate(s):
    return s.lr * (1 - s.beta2_power) ** 0.5 / (1 - s.beta1_power)


def adam_update(s):
    moments(s)
    n = s.beta1 * s.m + (1 - s.beta1) * s.grad if s.use_nesterov else s.m
    s.update = -adam_rate(s) * n / (np.sqrt(s.v) + s.epsilon)


def adam(s):
    adam_update(s)
    s.var = s.var + s.update


def amsgrad(s):
    moments(s)
    s.vhat = np.maximum(s.vhat, s.v)
    s.var = s.var - adam_rate(s) * s.m / (np.sqrt(s.vhat) + s.epsilon)


def ada_max(s):
    s.m = s.beta1 * s.m + (1 - s.beta1) * s.grad
    s.norm = np.maximum(s.beta2 * s.norm, abs(s.grad))
    s.var = s.var - s.lr / (1 - s.beta1_power) * s.m / (s.norm + s.epsilon)


def adadelta(s):
    s.accum = s.rho * s.accum + (1 - s.rho) * s.grad**2
    u = s.grad * np.sqrt(s.accum_update + s.epsilon) / np.sqrt(s.accum + s.epsilon)
    s.accum_update = s.rho * s.accum_update + (1 - s.rho) * u**2
    s.var = s.var - s.lr * u


def adagrad(s):
    s.accum = s.accum + s.grad**2 if s.update_slots else s.accum
    s.var = s.var - s.lr * s.grad / (np.sqrt(s.accum) + getattr(s, "epsilon", 0))


def adagrad_da(s):
    s.grad_accum = s.grad_accum + s.grad
    s.accum = s.accum + s.grad**2
    z = np.sign(s.grad_accum) * np.maximum(abs(s.grad_accum) - s.l1 * s.global_step, 0)
    s.var = -s.lr * z / (s.l2 * s.global_step * s.lr + np.sqrt(s.accum))


def proximal_adagrad(s):
    s.accum = s.accum + s.grad**2
    h = s.lr / np.sqrt(s.accum)
    s.var = shrink(s, s.var - h * s.grad, h)


def rms_prop(s):
    s.mean_square = s.rho * s.mean_square + (1 - s.rho) * s.grad**2
    s.moment = s.momentum * s.moment + s.lr * s.grad / np.sqrt(s.mean_square + s.epsilon)
    s.var = s.var - s.moment


def centered_rms_prop(s):
    s.mean_square = s.rho * s.mean_square + (1 - s.rho) * s.grad**2
    s.mean_gradient = s.rho * s.mean_gradient + (1 - s.rho) * s.grad
    s.moment = s.momentum * s.moment + s.lr * s.grad / np.sqrt(s.mean_square - s.mean_gradient**2 + s.epsilon)
    s.var = s.var - s.moment


def ftrl(s):
    n, k = s.accum + s.grad**2, -s.lr_power
    s.linear = s.linear + s.grad + 2 * getattr(s, "l2_shrinkage", 0) * s.var - (n**k - s.accum**k) * s.var / s.lr
    s.var = np.where(abs(s.linear) > s.l1, (np.sign(s.linear) * s.l1 - s.linear) / (n**k / s.lr + 2 * s.l2), 0)
    s.accum = n


def add_sign(s):
    s.m = s.beta * s.m + (1 - s.beta) * s.grad
    s.var = s.var - s.lr * s.grad * (s.alpha + s.sign_decay * np.sign(s.grad) * np.sign(s.m))


def power_sign(s):
    s.m = s.beta * s.m + (1 - s.beta) * s.grad
    s.var = s.var - s.lr * s.grad * np.exp(s.logbase * s.sign_decay * np.sign(s.grad) * np.sign(s.m))


def fused_adam(s):
    moments(s)
    s.var = s.var - s.lr * (s.m / (np.sqrt(s.v) + s.epsilon) + getattr(s, "weight_decay", 0) * s.var)


def lamb_update(s):
    moments(s)
    m, v = s.m / (1 - s.beta1**s.global_step), s.v / (1 - s.beta2**s.global_step)
    s.update = m / (np.sqrt(v) + s.epsilon) + s.use_weight_decay * s.weight_decay * s.var


def lamb_weights(s):
    s.var = s.var - s.lr * (s.w_norm / s.u_norm if s.w_norm > 0 and s.u_norm > 0 else 1) * s.update


def lamb_next(s):
    moments(s)
    m, v = s.m / s.one_minus_beta1_power, s.v / s.one_minus_beta2_power
    s.update_rsqrt = m / np.sqrt(v + s.epsilon) + s.weight_decay * s.var
    s.update = m / (np.sqrt(v) + s.epsilon) + s.weight_decay * s.var


def relu(s):
    s.out = np.maximum(s.x, 0)


def relu_grad(s):
    s.out = s.dy * np.unpackbits(s.mask.view(np.uint8), count=s.dy.size, bitorder="little").reshape(s.dy.shape)


def relu6_grad(s):
    s.out = np.where((s.x > 0) & (s.x <= 6), s.dy, 0)


def prelu(s):
    s.out = np.where(s.x > 0, s.x, s.w.reshape([-1, *[1] * (s.x.ndim - 2)] if s.x.ndim else []) * s.x)


def celu(s):
    s.out = np.where(s.x > 0, s.x, s.alpha * np.expm1(np.minimum(s.x, 0) / s.alpha))


def selu(s):
    s.out = 1.0507009873554805 * np.where(s.x > 0, s.x, 1.6732632423543772 * np.expm1(np.minimum(s.x, 0)))


def gelu_argument(x):
    """(1 + tanh(u/2))/2 is sigmoid(u), which keeps its digits in the negative tail."""
    return (8 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)


def gelu(s):
    s.out = s.x * sigmoid(gelu_argument(s.x))


def gelu_grad(s):
    u = gelu_argument(s.x)
    s.out = s.dy * sigmoid(u) * (1 + s.x * sigmoid(-u) * (8 / np.pi) ** 0.5 * (1 + 0.134145 * s.x**2))


def fast_gelu(s):
    s.out = s.x * sigmoid(1.702 * s.x)


def fast_gelu_grad(s):
    s.out = s.dy * sigmoid(1.702 * s.x) * (1 + 1.702 * s.x * sigmoid(-1.702 * s.x))


def glu(s):
    a, b = np.split(s.x, 2, s.axis)
    s.out = a * sigmoid(b)


def glu_grad(s):
    a, b = np.split(s.x, 2, s.axis)
    s.out = np.concatenate([s.dy * sigmoid(b), s.dy * a * sigmoid(b) * sigmoid(-b)], s.axis)


@dataclass(frozen=True)
class Case:
    name: str  # MindSpore's
    formula: Callable[[SimpleNamespace], None]
    signature: str  # "inputs; attributes -> results", with * on what is updated in place
    repeats: str = ""  # "summed", "in turn", or "all rows", which also sums
    settings: dict[str, float] = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.name, *(f"{name}={value}" for name, value in self.settings.items())])

    def but(self, **settings):
        return replace(self, settings=self.settings | settings)

    @property
    def inputs(self):
        return self.signature.split("->")[0].split(";")[0].replace("*", "").split()

    @property
    def attributes(self):
        declared = self.signature.split("->")[0].partition(";")[2].split()
        return declared + [name for name in self.settings if name not in self.inputs + declared]

    @property
    def updated(self):
        return [name[:-1] for name in self.signature.replace(";", " ").split() if name.endswith("*")]

    @property
    def results(self):
        return self.signature.split("->")[1].split()

    def values(self, shape, dtype=np.float32, state_dtype=np.float32, index_count=None):
        """Seeded arguments by name. For GLU, `shape` is that of a half."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        values = {name: (SCALARS | DEFAULTS | self.settings).get(name) for name in self.inputs + self.attributes}
        shapes = dict.fromkeys(ARRAYS, shape) | {"w": shape[1:2] or (1,)}
        if self.repeats:
            count = shape[0] if index_count is None else index_count
            values["indices"], shapes["grad"] = rng.integers(max(shape[0], 1), size=count), (count, *shape[1:])
        if "axis" in values:
            shapes["x"] = [length * (1 + (axis == values["axis"] % len(shape))) for axis, length in enumerate(shape)]
        if "mask" in values:
            values["mask"] = rng.integers(2**32, size=-(-int(np.prod(shape)) // 32), dtype=np.uint32)
        for name in sorted(ARRAYS & values.keys()):
            array = rng.random(shapes[name], np.float32) * 4 - 2
            array = abs(array) + 0.5 if name in SQUARES | {"grad_squared", "norm"} else array
            array = array * {"x": 4, "mean_gradient": 0.2}.get(name, 1)
            values[name] = np.asarray(array, np.float32 if name in SQUARES else state_dtype if name in STATE else dtype)
        return values

    def call(self, function, values, **more):
        results = function(*map(values.get, self.inputs), **{name: values[name] for name in self.attributes}, **more)
        return dict(zip(self.results, results if len(self.results) > 1 else [results], strict=True))

    def expected(self, values):
        """Every array after the operation, and its results, in float64."""
        wide = DEFAULTS | {name: np.array(x, np.float64) if name in ARRAYS else x for name, x in values.items()}
        if not self.repeats:
            self.formula(s := SimpleNamespace(**wide))
            return vars(s)
        steps = list(zip(wide["indices"], wide["grad"], strict=True))
        if self.repeats != "in turn":
            rows = range(len(wide["var"])) if self.repeats == "all rows" else np.unique(wide["indices"])
            steps = [(row, wide["grad"][wide["indices"] == row].sum(0)) for row in rows]
        for row, grad in steps:
            self.formula(
                s := SimpleNamespace(**wide | {name: wide[name][row] for name in self.updated} | {"grad": grad})
            )
            for name in self.updated:
                wide[name][row] = getattr(s, name)
        return wide


ADAM = "beta1_power beta2_power lr beta1 beta2 epsilon grad"
AMS = "var* m* v* vhat*"
BETAS = "beta1 one_minus_beta1 beta2 one_minus_beta2"
FTRL = "var* accum* linear* grad indices; lr l1 l2 lr_power"
PROXIMAL = "var* accum* lr l1 l2 grad"
CENTERED = "var* mean_gradient* mean_square* moment*"
# fmt: off
PRIMITIVES = [
    Case("AssignSub", assign_sub, "var* value -> var"),
    Case("DynamicAssign", assign, "var* value -> var"),
    Case("ApplyGradientDescent", gradient_descent, "var* alpha grad -> var"),
    Case("ApplyProximalGradientDescent", proximal_gradient_descent, "var* alpha l1 l2 grad -> var"),
    Case("SGD", sgd, "var* grad lr velocity* momentum stat* -> var"),
    Case("ApplyMomentum", momentum, "var* velocity* lr grad momentum -> var"),
    Case("ApplyKerasMomentum", keras_momentum, "var* velocity* lr grad momentum -> var velocity"),
    Case("Adam", adam, f"var* m* v* {ADAM} -> var m v"),
    Case("AdamNoUpdateParam", adam_update, f"m* v* {ADAM} -> update"),
    Case("ApplyAdamWithAmsgrad", amsgrad, f"{AMS} beta1_power beta2_power lr grad; beta1 beta2 epsilon -> var m v vhat"),
    Case("ApplyAdamWithAmsgradV2", amsgrad, f"{AMS} {ADAM} -> var m v vhat"),
    Case("ApplyAdaMax", ada_max, "var* m* norm* beta1_power lr beta1 beta2 epsilon grad -> var m norm"),
    Case("ApplyAdadelta", adadelta, "var* accum* accum_update* lr rho epsilon grad -> var accum accum_update"),
    Case("ApplyAdagrad", adagrad, "var* accum* lr grad -> var accum"),
    Case("ApplyAdagradV2", adagrad, "var* accum* lr grad; epsilon -> var accum"),
    Case("ApplyAdagradDA", adagrad_da, "var* grad_accum* accum* grad lr l1 l2 global_step -> var"),
    Case("ApplyProximalAdagrad", proximal_adagrad, f"{PROXIMAL} -> var accum"),
    Case("ApplyRMSProp", rms_prop, "var* mean_square* moment* lr grad rho momentum epsilon -> var"),
    Case("ApplyCenteredRMSProp", centered_rms_prop, f"{CENTERED} grad lr rho momentum epsilon -> var"),
    Case("ApplyFtrl", ftrl, "var* accum* linear* grad lr l1 l2 lr_power -> var"),
    Case("ApplyAddSign", add_sign, "var* m* lr alpha sign_decay beta grad -> var m"),
    Case("ApplyPowerSign", power_sign, "var* m* lr logbase sign_decay beta grad -> var m"),

    Case("FusedSparseAdam", adam, f"var* m* v* {ADAM} indices -> var m v", "all rows"),
    Case("FusedSparseLazyAdam", adam, f"var* m* v* {ADAM} indices -> var m v", "summed"),
    Case("FusedSparseFtrl", ftrl, f"{FTRL} -> var accum linear", "summed"),
    Case("SparseApplyFtrl", ftrl, f"{FTRL} -> var accum linear", "in turn"),
    Case("SparseApplyFtrlV2D", ftrl, f"{FTRL} l2_shrinkage -> var accum linear", "summed"),
    Case("FusedSparseProximalAdagrad", proximal_adagrad, f"{PROXIMAL} indices -> var accum", "summed"),
    Case("SparseApplyProximalAdagrad", proximal_adagrad, f"{PROXIMAL} indices -> var accum", "summed"),
    Case("SparseApplyAdagrad", adagrad, "var* accum* grad indices; lr -> var accum", "summed"),
    Case("SparseApplyAdagradV2", adagrad, "var* accum* grad indices; lr epsilon -> var accum", "in turn"),
    Case("SparseApplyAdagradDA", adagrad_da, "var* grad_accum* accum* grad indices lr l1 l2 global_step -> var", "in turn"),
    Case("SparseApplyMomentum", momentum, "var* velocity* lr grad indices momentum -> var", "in turn"),
    Case("SparseApplyProximalGradientDescent", proximal_gradient_descent, "var* alpha l1 l2 grad indices -> var", "in turn"),
    Case("SparseApplyRMSProp", rms_prop, "var* mean_square* moment* lr grad indices; rho momentum epsilon -> var mean_square moment", "in turn"),
    Case("SparseApplyCenteredRMSProp", centered_rms_prop, f"{CENTERED} lr rho momentum epsilon grad indices -> var", "in turn"),
    Case("SparseApplyAdadelta", adadelta, "var* accum* accum_update* lr rho grad indices; epsilon -> var accum accum_update", "summed"),

    Case("FusedAdam", fused_adam, f"{BETAS} epsilon lr var* m* v* grad -> var m v"),
    Case("FusedAdamWeightDecay", fused_adam, f"{BETAS} epsilon lr var* m* v* grad weight_decay -> var m v"),
    Case("AdamApplyOne", fused_adam, f"grad v m var lr {BETAS} epsilon -> v m var"),
    Case("AdamApplyOneAssign", fused_adam, f"grad v* m* var* lr {BETAS} epsilon -> v m var"),
    Case("AdamApplyOneWithDecay", fused_adam, f"grad v m var lr {BETAS} weight_decay epsilon -> v m var"),
    Case("AdamApplyOneWithDecayAssign", fused_adam, f"grad v* m* var* lr {BETAS} weight_decay epsilon -> v m var"),
    Case("LambApplyOptimizerAssign", lamb_update, f"grad v* m* var {BETAS} epsilon global_step use_weight_decay weight_decay -> update v m"),
    Case("LambApplyWeightAssign", lamb_weights, "w_norm u_norm lr update var* -> var"),
    Case("LambNextMVWithDecay", lamb_next, f"grad_squared v one_minus_beta2_power grad m one_minus_beta1_power var {BETAS} weight_decay epsilon -> update_rsqrt m v update"),
]
ACTIVATIONS = [
    Case("Relu", relu, "x -> out"),
    Case("ReluGradV2", relu_grad, "dy mask -> out"),
    Case("Relu6Grad", relu6_grad, "dy x -> out"),
    Case("PRelu", prelu, "x w -> out"),
    Case("CeluV2", celu, "x; alpha -> out"),
    Case("SeLU", selu, "x -> out"),
    Case("Gelu", gelu, "x -> out"),
    Case("GeluGrad", gelu_grad, "dy x y -> out"),
    Case("FastGelu", fast_gelu, "x -> out"),
    Case("FastGeluGrad", fast_gelu_grad, "dy x -> out"),
    Case("GLU", glu, "x; axis -> out"),
    Case("GluGrad", glu_grad, "dy x; axis -> out"),
]
# fmt: on
BY_NAME = {case.name: case for case in PRIMITIVES + ACTIVATIONS}
NESTEROV = ["ApplyMomentum", "ApplyKerasMomentum", "SparseApplyMomentum", "Adam", "AdamNoUpdateParam"]
NESTEROV += ["FusedSparseAdam", "FusedSparseLazyAdam"]
ADAGRAD = ["ApplyAdagrad", "ApplyAdagradV2", "SparseApplyAdagrad", "SparseApplyAdagradV2"]
CASES = [
    *BY_NAME.values(),
    *(BY_NAME[name].but(use_nesterov=True) for name in NESTEROV),
    *(BY_NAME[name].but(update_slots=False) for name in ADAGRAD),
    *(BY_NAME[name].but(lr_power=power) for name in ("ApplyFtrl", "SparseApplyFtrl") for power in (0.0, -0.3, -1.0)),
    BY_NAME["SGD"].but(dampening=0.25, weight_decay=0.05),
    BY_NAME["SGD"].but(nesterov=True),
    replace(BY_NAME["Relu"], name="ReLUV3"),
    BY_NAME["SGD"].but(momentum=0.0),
    BY_NAME["LambApplyOptimizerAssign"].but(use_weight_decay=0.0),
    BY_NAME["LambApplyWeightAssign"].but(w_norm=0.0),
    BY_NAME["LambApplyWeightAssign"].but(u_norm=0.0),
    BY_NAME["GLU"].but(axis=0),
    BY_NAME["GluGrad"].but(axis=0),
    # Settings in which the MindSpore wheel's faults do not show.
    BY_NAME["ApplyAdagradDA"].but(l1=0.0),
    *(BY_NAME["ApplyFtrl"].but(l1=0.0, lr_power=power) for power in (-0.5, -0.3)),
    BY_NAME["ApplyRMSProp"].but(epsilon=1e-10),
    BY_NAME["SparseApplyAdagradV2"].but(epsilon=1e-10),
]


def library_function(case):
    import fastadafactor as fa

    return fa.ops.lamb_next_mv_with_decay if case.name == "LambNextMVWithDecay" else fa.ops.REGISTRY[case.name]
