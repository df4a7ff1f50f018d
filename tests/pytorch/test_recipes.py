"""What docs/recipes.md says beside its code, which test_docs.py runs."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

from fastadafactor.torch import Adafactor

from .support import assert_same_update, parameters, set_gradients, train


def test_lightnings_monitor_fails_on_relative_steps(tmp_path):
    class Relative(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return Adafactor(self.parameters())

    trainer = lightning.Trainer(
        max_steps=1, callbacks=[LearningRateMonitor()], logger=CSVLogger(tmp_path), log_every_n_steps=1
    )
    with pytest.raises(RuntimeError, match="Could not infer dtype of NoneType"):
        trainer.fit(Relative(), torch.utils.data.DataLoader(torch.ones(2, 2)))


def test_the_schedule_is_relative_steps_written_out():
    """Past step 10,000, where the rate begins to fall."""
    start, scheduled, relative = (parameters(shapes=[(3, 4)]) for _ in range(3))
    optimizer = Adafactor(scheduled, lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 100 / (step + 1) ** 0.5))
    for seed in range(11_000):
        set_gradients(scheduled, seed)
        optimizer.step()
        schedule.step()
    assert_same_update(scheduled, train(Adafactor(relative), range(11_000)), start)


def test_a_compiled_step_breaks_the_graph():
    start, compiled, plain = (parameters() for _ in range(3))
    optimizer = Adafactor(compiled)
    set_gradients(compiled, 1)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_same_update(compiled, train(Adafactor(plain), [1]), start)
