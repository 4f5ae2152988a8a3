"""Run under torchrun on three ranks by test_ranks.py. Each rank saves what happened to it."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from support.device import SlowDevice
from trainhealth import SummaryWriter, TrainingHealthError, Watchdog
from trainhealth._values import transfer
from trainhealth._watchdog import connection
from trainhealth._watchdog.watchdog import core_of
from trainhealth.integrations._weights import Weights

NAN = float("nan")
dist.init_process_group("gloo", timeout=timedelta(seconds=100))
RANK = dist.get_rank()
FOLDER = Path(sys.argv[1])
results = {}


def record(name, losses, *, steps=None, state=None, group=dist.group.WORLD, **options):
    alerts = []
    watchdog = Watchdog(3, alerts=[alerts.append], group=group, **options)
    if state:
        watchdog.load_state_dict(state)
    result = results[name] = {}
    try:
        for call, loss in enumerate(losses):
            result["call"] = call
            watchdog.update(loss, steps and steps[call])
        result["call"] = "check"
        watchdog.check()
    except TrainingHealthError as error:
        result.update(vars(error), type=type(error).__name__, message=str(error))
    result["alerts"] = [alert.kind for alert in alerts]
    return watchdog


def bad_on(*ranks):
    return NAN if RANK in ranks else 1.0


record("healthy", [1.0, bad_on(1), bad_on(2), 1.0, 1.0])
record("one rank", [1.0, 1.0, *[bad_on(1)] * 5]).check()
record("taking turns", [1.0, bad_on(2), bad_on(0), bad_on(1), 1.0])
record("divergence", [1.0] * 40 + [30.0 if RANK == 2 else 1.0] * 40, divergence="raise")

device = transfer.TRANSPORTS["cpu"] = SlowDevice()
record("late", [torch.tensor(loss) for loss in [1.0, *[bad_on(1)] * 5]])
record("late at the end", [torch.tensor(bad_on(1))] * 3)
record("late on some", [NAN if RANK == 2 else torch.tensor(1.0)] * 5)
device.run()
device.waits = 0
watchdog = Watchdog(group=dist.group.WORLD)
for _ in range(5):
    watchdog.update(torch.tensor(1.0))
    device.run()
results["waits"] = device.waits
del transfer.TRANSPORTS["cpu"]

watchdog = record("before the checkpoint", [1.0, bad_on(1), bad_on(1)])
state = [watchdog.state_dict() if RANK == 0 else None]
dist.broadcast_object_list(state)
record("resumed", [bad_on(1)], state=state[0])
record("resumed on one rank", [1.0], steps=[3], state=state[0] if RANK == 0 else None)

pair = dist.new_group([1, 2])
if RANK:
    record("subgroup", [bad_on(2)] * 3, group=pair)

try:
    SummaryWriter(FOLDER / "run", watchdog=Watchdog(group=dist.group.WORLD))
except ValueError as error:
    results["writer"] = str(error)

record("skipped a step", [1.0] * 3, steps=[0, 2, 3] if RANK == 1 else [0, 1, 2])


def record_fallback(name):
    store = dist.distributed_c10d._get_default_store()
    with mock.patch.object(connection.log, "warning") as warning:
        watchdog = record(name, [1.0, 1.0, *[bad_on(1)] * 5])
    results[f"{name}: warnings"] = [it.args[0] % it.args[1:] for it in warning.call_args_list]
    keys = []
    for count in (1, 20):
        for _ in range(count):
            watchdog.update(1.0, tag="other")
        dist.barrier()
        keys.append(store.num_keys())
        dist.barrier()
    results[f"{name}: keys"] = keys


def refusing(store, rank, count, timeout, connect=dist.ProcessGroupGloo):
    if count > 1 and rank == 2:
        raise RuntimeError("No route to host")
    return connect(store, rank, count, timeout)


def late_on_one_rank():
    yield 1.0
    time.sleep(1.5 * (RANK == 1))
    yield 1.0


with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "nosuch0"} if RANK == 1 else {}):
    record_fallback("no interface")
with mock.patch.object(connection, "_CONNECT_TIMEOUT", timedelta(seconds=1)):
    with mock.patch.object(dist, "ProcessGroupGloo", refusing):
        record_fallback("no route")
    record("slower than connecting", late_on_one_rank())

sharded = fully_shard(torch.nn.Embedding(9, 2), mesh=dist.init_device_mesh("cpu", (3,)))
weights = Weights(sharded)
results["sharded"] = [weights.began_sound, weights.spoiled()]
sharded.weight.detach().to_local().fill_(bad_on(2))
results["sharded"] += [weights.spoiled(), Weights(sharded).began_sound]

dist.barrier()
record("silent", [1.0] * (1 if RANK == 0 else 2), timeout=2)
dist.barrier()
record("never came", [1.0] if RANK else [], timeout=1)
dist.barrier()
if RANK == 0:  # so that all ranks have connected as many watchdogs
    record("came too late", [1.0], timeout=1)
dist.barrier()


def save():
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results))


def until_death():
    yield 1.0
    if RANK == 2:
        save()
        os._exit(0)  # any other status would have torchrun kill the rest
    yield 1.0


alerts = []
bystander = Watchdog(alerts=[alerts.append], group=dist.group.WORLD)
for step in range(2):
    bystander.update(1.0, step)
    core_of(bystander).sync.look_into(ValueError("caught, with all ranks alive"))
dist.barrier()
record("died", until_death())
try:
    dist.all_reduce(torch.ones(1))
except RuntimeError as error:
    core_of(bystander).sync.look_into(error)
results["died elsewhere"] = [alert.message for alert in alerts]
save()
