"""Two ranks on one device. Usage: gpu_ranks.py DIRECTORY, where rank<N>.json appear.

Rank 1 has a bad sample, and later a NaN weight.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from support.culprits import NAN, Net, table
from support.gpu import DEVICE, is_finite, local_weights
from support.plain_loops import Loop, fused
from trainhealth import Rollback


def main(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", timedelta(seconds=60), 2, rank)
    model = Net().to(DEVICE)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    loop = Loop(wrapped, optimizers=fused, device=DEVICE)
    guard = loop.protect(rollback=Rollback(every=10))
    for step, batch in enumerate(guard.track(DataLoader(table(400, bad=[43] * rank), 8))):
        if (step, rank) == (33, 1):
            model.hidden.weight.data[0, 0] = NAN
        loop.train([batch])
    result = {
        "rollbacks": guard.rollbacks,
        "samples": guard.findings[0].samples,
        "rank": guard.findings[0].rank,
        "is_finite": is_finite(model),
        "weights": [weight.tolist() for weight in local_weights(model)],
    }
    (directory / f"rank{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (Path(sys.argv[1]),), 2)
