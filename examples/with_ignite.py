"""An Ignite engine that stops when the loss stays NaN.

python examples/with_ignite.py
"""

import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint
from torch.utils.data import DataLoader, TensorDataset

from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog


def make_loader():
    inputs = torch.randn(512, 8)
    dataset = TensorDataset(inputs, inputs @ torch.randn(8, 1))
    inputs[300, 0] = float("nan")
    return DataLoader(dataset, batch_size=16)


def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.functional.mse_loss)
    writer = SummaryWriter("runs/ignite", watchdog=Watchdog())

    @trainer.on(Events.ITERATION_COMPLETED)
    def log_loss(engine):
        writer.add_scalar("loss", engine.state.output, engine.state.iteration)

    # The writer's state holds the watchdog's. Two checkpoints span more steps than its patience.
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer, "writer": writer}
    saver = Checkpoint(to_save, "checkpoints", n_saved=2)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=8), saver)

    with writer:
        try:
            trainer.run(make_loader())
        except NonFiniteLossError as error:
            print(error)


if __name__ == "__main__":
    main()
