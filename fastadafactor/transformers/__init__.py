"""transformers' `Trainer` and `Seq2SeqTrainer`, stepping and clipping with the optimizers of `fastadafactor.torch`."""

from .trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
