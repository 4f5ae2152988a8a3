"""A tiny GPT-2 for the Hugging Face Trainer, whose loss goes bad on demand."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from trainhealth.integrations.huggingface import HealthCallback

NAN = float("nan")


def make_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 80, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def make_dataset(size=64):
    """A sample's first token is its index."""
    rows = [torch.tensor([index, 1, 2, 3]) for index in range(size)]
    return [{"input_ids": row, "labels": row} for row in rows]


def make_trainer(
    folder,
    watchdog=None,
    *,
    factors=(),
    shown=(),
    bad=(),
    kind=Trainer,
    callbacks=None,
    trainer_options=(),
    **arguments,
):
    """`factors` multiplies the loss of a step; `shown` is added to it, and spares the weights.

    A batch with a sample in `bad` has a NaN loss. `trainer.seen` lists the batches' indices.
    """
    defaults = {
        "disable_tqdm": True,
        "logging_steps": 500,
        "max_steps": 12,
        "per_device_eval_batch_size": 4,
        "per_device_train_batch_size": 4,
        "report_to": "none",
        "save_strategy": "steps" if "save_steps" in arguments else "no",
        "use_cpu": True,
    }
    trainer = kind(
        model=make_model(),
        args=TrainingArguments(str(folder), **{**defaults, **arguments}),
        train_dataset=make_dataset(),
        eval_dataset=make_dataset(4),
        callbacks=[HealthCallback(watchdog)] if callbacks is None else callbacks,
        **dict(trainer_options),
    )
    trainer.factors, trainer.shown, trainer.bad = dict(factors), dict(shown), set(bad)
    trainer.seen, trainer.eval_factor = [], 1

    def spoil(model, _, inputs, output):
        if output.loss is None:
            return
        if not model.training:
            output.loss = output.loss * trainer.eval_factor
            return
        step, indices = trainer.state.global_step + 1, inputs["input_ids"][:, 0].tolist()
        trainer.seen.append(indices)
        factor = NAN if trainer.bad.intersection(indices) else trainer.factors.get(step, 1)
        output.loss = output.loss * factor + trainer.shown.get(step, 0)

    trainer.model.register_forward_hook(spoil, with_kwargs=True)
    return trainer


def from_step(step, value=NAN):
    return dict.fromkeys(range(step, 200), value)


def health_of(trainer):
    return next(it for it in trainer.callback_handler.callbacks if isinstance(it, HealthCallback))
