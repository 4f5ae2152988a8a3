"""An accelerate loop that stops on all processes when the loss stays NaN.

python examples/with_accelerate.py
torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py

Without GPUs, the second needs ACCELERATE_USE_CPU=1.
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from trainhealth import NonFiniteLossError, SummaryWriter, Watchdog


def make_loader():
    inputs = torch.randn(512, 8)
    dataset = TensorDataset(inputs, inputs @ torch.randn(8, 1))
    inputs[300, 0] = float("nan")
    return DataLoader(dataset, batch_size=16)


def main():
    torch.manual_seed(0)
    accelerator = Accelerator()
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader())

    # In place of log_with="tensorboard". Every process has a writer, and only the main one writes.
    writer = SummaryWriter("runs/accelerate", write_to_disk=accelerator.is_main_process)
    watchdog = Watchdog(alerts=[writer.add_alert], group=dist.group.WORLD)
    accelerator.register_for_checkpointing(writer, watchdog)

    try:
        for step, (inputs, targets) in enumerate(loader):
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            writer.add_scalar("loss", loss, step)
            watchdog.update(loss, step)
            if step % 8 == 0:
                accelerator.save_state(f"checkpoints/{step}")
        watchdog.check()
    except NonFiniteLossError as error:
        accelerator.print(error)
    finally:
        writer.close()
        accelerator.end_training()


if __name__ == "__main__":
    main()
