"""`watch`: what it costs, which layer it names, its false alarms, and how early it is.

    python benchmarks/layers.py [cost] [faults] [healthy] [lora] [ramp]

One thread, on the CPU. "lora" needs peft, and downloads distilgpt2. The exit status is 1 if a
target is missed.
"""

import importlib.util
import logging
import math
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import layer_tasks as tasks
import torch
from timing import duration, print_header, print_row
from torch.optim import SGD, AdamW

from trainhealth import SummaryWriter, Watchdog, watch

MAX_COST = 0.005
EVERY = 50
#: A task, the layer that is given each fault, and the layer before a ReLU that is made to die.
MODELS = {
    "MLP": (tasks.mlp, "fc2", "fc2"),
    "CNN": (tasks.cnn, "conv1", "norm1"),
    "Transformer": (tasks.transformer, "h.1.up", "h.1.up"),
}


@contextmanager
def watched(model, optimizer):
    """Gives the writer, and the list of its watchdog's alerts."""
    alerts = []
    watchdog = Watchdog(patience=10**6, alerts=alerts.append)
    with (
        tempfile.TemporaryDirectory() as folder,
        SummaryWriter(folder, watchdog=watchdog) as writer,
    ):
        handle = watch(model, optimizer, writer=writer)
        yield writer, alerts
        handle.remove()


def train(model, loss_of, optimizer, steps, *, before=None, zero=None, until=lambda alerts: False):
    """Returns each alert after the step at which it came, and the losses."""
    came, losses = [], []
    with watched(model, optimizer) as (writer, alerts):
        for step in range(1, steps + 1):
            if before:
                before(step)
            (zero or model.zero_grad)()
            (loss := loss_of()).backward()
            optimizer.step()
            losses.append(loss.item())
            writer.add_scalar("loss", loss, step)
            came += [(step, alert) for alert in alerts[len(came) :]]
            if until(alerts):
                break
    return came, losses


def of_layers(came):
    return [(step, alert) for step, alert in came if alert.kind == "layer"]


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


# Cost.


class Stopwatch:
    """CPU time spent in a watcher's hooks, whose sum is far below the noise of a whole run's."""

    def __init__(self):
        self.seconds = 0.0

    def start(self, *_):
        self.seconds -= time.process_time()

    def stop(self, *_):
        self.seconds += time.process_time()

    @contextmanager
    def around(self, registrations):
        """Times the hooks that are registered in the block."""
        for register in registrations:
            register(self.start)
        yield
        for register in registrations:
            register(self.stop)


def cost():
    """A measurement is timed every third step, and its cost is spread over fifty."""
    print_header("Model", "Tensors", "Step", "Measurement", "Share of the time at `every=50`")
    is_met = True
    for name, task in {
        "MLP, 3.2M weights, batch 256": partial(tasks.mlp, 1024, 256),
        "CNN, batch 32 of 32 x 32": partial(tasks.cnn, 32, 32, 32),
        "Transformer, 0.8M weights, 1,024 tokens": partial(tasks.transformer, 128, 4, 16, 64),
        "MLP, 15k weights, batch 32 (no target)": tasks.mlp,
    }.items():
        model, loss_of = task()
        step, measurement, counting = costs_of(model, loss_of)
        share = (measurement + EVERY * counting) / (EVERY * step)
        tensors = len(list(model.parameters()))
        print_row(name, tensors, duration(step), duration(measurement), f"{share:.2%}")
        is_met &= share < MAX_COST or "no target" in name
    return is_met


def costs_of(model, loss_of, measurements=12):
    """The CPU time of a step, what a measurement adds to one, and what counting adds to each."""
    optimizer, hooks = AdamW(model.parameters(), 1e-4), Stopwatch()
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    for layer in layers:
        layer.register_forward_hook(hooks.start)
    times = []
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        with hooks.around([optimizer.register_step_pre_hook, optimizer.register_step_post_hook]):
            watch(model, optimizer, writer=writer, every=3)
        for _ in range(3 * measurements):
            last = [layer.register_forward_hook(hooks.stop) for layer in layers]
            hooks.seconds, start = 0.0, time.process_time()
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()
            times.append((time.process_time() - start - hooks.seconds, hooks.seconds))
            for handle in last:
                handle.remove()
    # Of each three steps, the first counts, the second attaches hooks, and the third measures.
    idle, attach, measurement = (
        statistics.median(pair[1] for pair in times[3 + n :: 3]) for n in range(3)
    )
    return statistics.median(pair[0] for pair in times), attach + measurement - 2 * idle, idle


# Faults. Each takes a model and a layer of it, and gives the optimizer and options for `train`.


def others(model, layer):
    own = set(layer.parameters())
    return [parameter for parameter in model.parameters() if parameter not in own]


def in_two_groups(model, layer):
    return AdamW([{"params": others(model, layer)}, {"params": layer.parameters()}], 1e-3)


def no_optimizer(model, layer):
    return AdamW(others(model, layer), 1e-3), {}


def detached(model, layer):
    layer.register_forward_hook(lambda module, inputs, output: output.detach())
    return AdamW(model.parameters(), 1e-3), {}


def dead(model, layer, share=1.0):
    layer.bias.data[: math.ceil(share * len(layer.bias))] = -20
    return AdamW(model.parameters(), 1e-3), {}


def rounding(model, layer):
    optimizer = in_two_groups(model, layer.bfloat16())
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].bfloat16())
    layer.register_forward_hook(lambda module, inputs, output: output.float())
    set_rate(optimizer, 1e-6)
    return optimizer, {}


def not_zeroed(model, layer):
    return AdamW(model.parameters(), 1e-3), {"zero": AdamW(others(model, layer)).zero_grad}


def runaway_updates(model, layer):
    optimizer = in_two_groups(model, layer)

    def before(step):
        optimizer.param_groups[1]["lr"] = 1e-3 * 1.1 ** min(max(0, step - 160), 60)

    return optimizer, {"before": before}


def runaway_weights(model, layer):
    def before(step):
        layer.weight.data.mul_(1.03 if step > 160 else 1)

    return AdamW(model.parameters(), 1e-3), {"before": before}


def runaway_activations(model, layer):
    gain = [1.0]
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * gain[0])

    def before(step):
        gain[0] *= 1.05 if step > 160 else 1

    return AdamW(model.parameters(), 1e-3), {"before": before}


def no_movement(model, layer):
    return AdamW(model.parameters(), 0), {}


#: With words that its alert must have.
FAULTS = {
    "In no optimizer": (no_optimizer, "in no optimizer"),
    "Detached": (detached, "no gradient"),
    "Dead": (dead, "exactly 0"),
    "Nine units in ten dead": (partial(dead, share=0.9), "are dead"),
    "bfloat16 at a rate of 1e-6": (rounding, "bfloat16 rounding"),
    "Never zeroed": (not_zeroed, "never zeroed"),
    "Its rate grows from step 160": (runaway_updates, "running away"),
    "Its weights grow from step 160": (runaway_weights, "running away"),
    "Its input grows from step 160": (runaway_activations, "running away"),
    "A rate of 0": (no_movement, "No weight has moved"),
}


def faults():
    print_header("Fault: the layer named, and when", *MODELS)
    is_met = True
    for name, (fault, words) in FAULTS.items():
        cells = []
        for task, usual, before_relu in MODELS.values():
            torch.manual_seed(0)
            model, loss_of = task(width=16) if task is tasks.cnn else task()
            layer = before_relu if "ead" in name else usual
            optimizer, options = fault(model, model.get_submodule(layer))
            has_one = lambda alerts: any(alert.kind == "layer" for alert in alerts)  # noqa: E731
            came = of_layers(train(model, loss_of, optimizer, 450, until=has_one, **options)[0])
            is_right = len(came) == 1 and words in came[0][1].message
            is_right = is_right and (came[0][1].tag == layer or fault is no_movement)
            found = ", ".join(f"`{alert.tag}`, {step}" for step, alert in came)
            cells.append(found if is_right else f"WRONG: {found or 'no alert'}")
            is_met &= is_right
        print_row(name, *cells)
    return is_met


# Healthy runs.


def warm_up_and_decay(optimizer, peak, steps):
    """From 0 to 0."""
    return lambda n: set_rate(optimizer, peak * min(10 * (n - 1) / steps, (steps - n) / steps))


def report_healthy(name, came, losses):
    first, last = statistics.mean(losses[:5]), statistics.mean(losses[-20:])
    print_row(name, len(losses), f"{first:.2f} to {last:.2f}", len(of_layers(came)))
    return last < first and not of_layers(came)


def healthy(steps=400):
    print_header("Healthy run", "Steps", "Loss", "Layer alerts")
    is_met = True
    for name, (task, *_) in MODELS.items():
        for kind, peak in ((AdamW, 3e-3), (partial(SGD, momentum=0.9), 0.03)):
            torch.manual_seed(1)
            model, loss_of = task()
            optimizer = kind(model.parameters())
            schedule = warm_up_and_decay(optimizer, peak, steps)
            result = train(model, loss_of, optimizer, steps, before=schedule)
            is_met &= report_healthy(f"{name}, {type(optimizer).__name__}", *result)
    return is_met


def lora(steps=160):
    if not importlib.util.find_spec("peft"):
        print("\ndistilgpt2 with LoRA was not run: it needs peft.")
        return True
    import peft
    import transformers

    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    text = bytes(tasks.TEXT[:3000].tolist()).decode()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config)
    optimizer = AdamW(model.train().parameters())

    def loss_of():
        batch = ids[torch.randint(len(ids) - 12, (1, 1)) + torch.arange(12)]
        return model(input_ids=batch, labels=batch).loss

    print_header("Healthy run", "Steps", "Loss", "Layer alerts")
    schedule = warm_up_and_decay(optimizer, 2e-3, steps)
    result = train(model, loss_of, optimizer, steps, before=schedule)
    return report_healthy("distilgpt2 with LoRA", *result)


def ramp(steps=1000):
    """The transformer's rate rises from 0.001 to 1."""
    print_header("Seed", "Layer alert", "Loss alert", "Lead in steps", "The layer alert")
    is_met = True
    for seed in range(3, 7):
        torch.manual_seed(seed)
        model, loss_of = tasks.transformer()
        optimizer = AdamW(model.parameters())
        came, _ = train(
            model,
            loss_of,
            optimizer,
            steps,
            before=lambda step, optimizer=optimizer: set_rate(
                optimizer, 1e-3 * 1000 ** (step / steps)
            ),
            until=lambda alerts: {alert.kind == "layer" for alert in alerts} == {True, False},
        )
        layer, alert = next(iter(of_layers(came)), (math.inf, None))
        loss = next((step for step, alert in came if alert.kind != "layer"), math.inf)
        print_row(seed, layer, loss, loss - layer, alert and alert.message.splitlines()[0])
        is_met &= layer < loss
    return is_met


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("trainhealth").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (cost, faults, healthy, lora, ramp)}
    results = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
