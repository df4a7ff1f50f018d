"""`torch.optim` optimizers on the same kernels as the NumPy classes. Nothing here is compiled against torch."""

from .optimizers import SGD, Adafactor, Adam, AdamW, Lamb, Lion

__all__ = ["SGD", "Adafactor", "Adam", "AdamW", "Lamb", "Lion"]
