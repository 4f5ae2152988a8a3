"""Run by test_liveness.py. Each scenario is a forked process that ends as a script does."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from support.processes import wait_for
from trainhealth import SummaryWriter, Watchdog
from trainhealth._watchdog.watchdog import core_of

FOLDER = Path(sys.argv[1])
writers = []


def watchdog_for(name, **options):
    def sink(alert):
        with open(FOLDER / f"{name}.alerts", "a") as file:
            print(json.dumps([alert.kind, alert.step, alert.message]), file=file)

    return Watchdog(alerts=[sink], **options)


def train(name, then, **options):
    with SummaryWriter(FOLDER / name, watchdog=watchdog_for(name, **options)) as writer:
        for step in range(30):
            writer.add_scalar("loss", 2 - step / 30, step)
        then(writer)
    return writer


def fail(error):
    raise error


def caught(name):
    with suppress(ValueError):
        train(name, lambda _: fail(ValueError("caught")))


def caught_exit(name):
    with suppress(SystemExit):
        train(name, lambda _: sys.exit(2))


def suspended(name):
    def stop(writer):
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.1)  # long enough for a look

    train(name, stop, max_silence=1)


def forked(name):
    watchdog = watchdog_for(name, max_silence=0.3, hang="exit")
    watchdog.update(1.0, 0)
    core_of(watchdog).note_end()
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    watchdog.update(1.0, 7)
    threading.Event().wait()


def ranks(name, on_rank_1, timeout=60, **options):
    def run(rank):
        store, limit = f"file://{FOLDER / name}.store", timedelta(seconds=timeout)
        dist.init_process_group("gloo", store, limit, 3, rank)
        watchdog = watchdog_for(name, **options)
        for step in range(5):
            if (rank, step) == (1, 3):
                on_rank_1(watchdog)
            dist.all_reduce(torch.ones(1))
            watchdog.update(1.0, step)
        core_of(watchdog).note_end()

    processes = [multiprocessing.get_context("fork").Process(None, run, args=[n]) for n in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(processes[0].exitcode)


def evaluate(watchdog):
    model, standstill = (
        torch.nn.TransformerEncoderLayer(8, 2),
        core_of(watchdog).liveness._standstill,
    )
    while standstill.silence < 2 * standstill.limit:
        model(torch.ones(4, 8))


def until_alert(name):
    return lambda _: wait_for((FOLDER / f"{name}.alerts").exists)


SCENARIOS = {
    "finished": lambda name: train(name, lambda _: None),
    "exit 0": lambda name: train(name, lambda _: sys.exit(0)),
    "exit 1": lambda name: train(name, lambda _: sys.exit(1)),
    "exit 143": lambda name: train(name, lambda _: sys.exit(143)),
    "caught exit": caught_exit,
    "crash after close": lambda name: (writers.append(train(name, lambda _: None)), 1 / 0),
    "ctrl-c": lambda name: train(name, lambda _: signal.raise_signal(signal.SIGINT)),
    "crash": lambda name: train(name, lambda _: fail(MemoryError("no \x1b[2Jroom"))),
    "caught": caught,
    "in a thread": lambda name: threading.Thread(None, SCENARIOS["crash"], args=[name]).start(),
    "stopped": lambda name: train(name, lambda w: w.add_scalar("loss", 1e999, 30), patience=1),
    "untrained": lambda name: (watchdog_for(name), fail(ValueError("a wrong setting"))),
    "hang": lambda name: train(name, lambda _: time.sleep(999), max_silence=0.3, hang="exit"),
    "suspended": suspended,
    "forked": forked,
    "rank hangs": lambda name: ranks(name, until_alert(name), timeout=10),
    "rank evaluates": lambda name: ranks(name, evaluate, max_silence=1.5),
    "rank crashes": lambda name: ranks(name, lambda _: fail(KeyError("label"))),
}

signal.signal(signal.SIGINT, signal.default_int_handler)
children = {}
for name, scenario in SCENARIOS.items():
    if not (child := os.fork()):
        os.dup2(os.open(FOLDER / f"{name}.err", os.O_WRONLY | os.O_CREAT), 2)
        scenario(name)
        break
    children[name] = child
else:
    os.waitpid(children["suspended"], os.WUNTRACED)
    time.sleep(2)
    os.kill(children["suspended"], signal.SIGCONT)
    statuses = {name: os.waitpid(child, 0)[1] for name, child in children.items()}
    print(json.dumps({name: os.waitstatus_to_exitcode(each) for name, each in statuses.items()}))
