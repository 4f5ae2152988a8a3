"""A Lightning run that stops, names its bad sample, and resumes without it.

python examples/with_lightning.py
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

from trainhealth import NonFiniteLossError, scan
from trainhealth.integrations.lightning import HealthCallback, TensorBoardLogger


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def loss(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def make_trainer():
    return L.Trainer(
        max_epochs=1,
        log_every_n_steps=5,
        logger=TensorBoardLogger("runs"),
        callbacks=[HealthCallback(), ModelCheckpoint("checkpoints", every_n_train_steps=4)],
    )


def main():
    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    dataset = TensorDataset(inputs, inputs @ torch.randn(8, 1))
    inputs[300, 0] = float("nan")
    loader = DataLoader(dataset, batch_size=16)
    try:
        make_trainer().fit(Regression(), loader)
    except NonFiniteLossError as error:
        print(error)

    checkpoint = "checkpoints/epoch=0-step=16.ckpt"  # as the error says
    model = Regression.load_from_checkpoint(checkpoint, map_location="cpu")
    bad = {index for finding in scan(loader, model.loss, model=model) for index in finding.samples}
    print(f"Resuming without {bad}")
    clean = Subset(dataset, [index for index in range(len(dataset)) if index not in bad])
    trainer = make_trainer()
    trainer.fit(model, DataLoader(clean, batch_size=16), ckpt_path=checkpoint)
    print(f"Finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
