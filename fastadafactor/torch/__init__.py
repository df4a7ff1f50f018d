"""`torch.optim` optimizers on the same kernels as the NumPy classes. Nothing here is compiled against torch."""

from .optimizers import Adafactor, AdamW, Lamb

__all__ = ["Adafactor", "AdamW", "Lamb"]
