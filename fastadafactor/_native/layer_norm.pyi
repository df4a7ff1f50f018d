from typing import Any

def forward(
    x: object,
    gamma: object,
    beta: object,
    norm_axis: object,
    params_axis: object,
    epsilon: object,
    out: object,
    return_stats: object,
    threads: int,
) -> Any: ...
def backward(
    dy: object,
    x: object,
    gamma: object,
    mean: object,
    variance: object,
    norm_axis: object,
    params_axis: object,
    epsilon: object,
    threads: int,
) -> Any: ...
