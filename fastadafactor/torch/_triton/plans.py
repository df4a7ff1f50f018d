"""Keeps the latest plans, since a loop steps the same parameters, or the same buckets of them, again and again."""

import threading

import torch

from ..._core.table import Table
from .plan import Plan, trait_rows
from .variants import Formula

MOST_BYTES, MOST_PLANS = 16 << 20, 1024

kept: dict[tuple[object, ...], Plan] = {}
lock = threading.Lock()  # backward steps each GPU's buckets on a thread of its own


def plan_for(formula: Formula, table: Table, device: torch.device) -> Plan:
    rows = trait_rows(table)
    # A plan's memory is filled and freed in the order of one stream.
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    key = formula, device, stream, rows.tobytes(), tuple(table.strided)
    with lock:
        if (plan := kept.pop(key, None)) is None:
            plan = Plan(formula, rows, table.strided, device)
            held = sum(other.bytes for other in kept.values())
            while held > MOST_BYTES or len(kept) >= MOST_PLANS:
                held -= kept.pop(next(iter(kept))).bytes
        kept[key] = plan
    return plan
