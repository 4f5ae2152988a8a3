"""A tiny LightningModule whose loss goes bad on demand. Spawned ranks import it too."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainhealth.integrations.lightning import HealthCallback, TensorBoardLogger

NAN = float("nan")


class Toy:
    """`factors` multiplies the loss of a step; `shown` is added to it, and spares the weights."""

    def __init__(self, factors=None, shown=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        self.factors, self.shown = factors or {}, shown or {}
        self.seen = []

    def loss(self, batch):
        _, inputs = batch
        loss = 1 + 0.01 * self.layer(inputs).float().square().mean()
        return loss * self.factors.get(self.global_step, 1) + self.shown.get(self.global_step, 0)

    def training_step(self, batch):
        self.seen.append(batch[0].tolist())
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", NAN)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Module(Toy, pl.LightningModule):
    pass


def from_step(step, value=NAN):
    return dict.fromkeys(range(step, 200), value)


def make_loader(bad=(), size=64, **options):
    """A batch is its indices and its inputs."""
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(0))
    inputs[list(bad), 0] = NAN
    return DataLoader(TensorDataset(torch.arange(size), inputs), **{"batch_size": 4, **options})


def make_trainer(folder, watchdog=None, *callbacks, package=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "callbacks": [HealthCallback(watchdog), *callbacks],
        "default_root_dir": folder,
        "enable_checkpointing": any(
            isinstance(it, package.callbacks.Checkpoint) for it in callbacks
        ),
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": TensorBoardLogger(folder, version=0),
        "max_steps": 16,
    }
    return package.Trainer(**{**defaults, **options})
