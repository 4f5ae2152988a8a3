"""Both callbacks on a real CUDA device, in the precisions that people train in."""

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from support import lightning_toys, trainer_toys
from support.culprits import NAN, assert_identical
from support.gpu import (
    DEVICE,
    IS_REHEARSAL,
    is_finite,
    named_samples,
)
from trainhealth import NonFiniteLossError, Rollback
from trainhealth.integrations import huggingface, lightning

in_lightning = pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
in_trainer = pytest.mark.parametrize("options", [{}, {"fp16": True}, {"bf16": True}], ids=str)


def fit(folder, callbacks, precision, bad=(), factors=None):
    module = lightning_toys.Module(factors)
    options = {"accelerator": DEVICE, "devices": 1, "precision": precision}
    trainer = lightning_toys.make_trainer(folder, callbacks=callbacks, **options)
    trainer.fit(module, lightning_toys.make_loader(bad))
    return module.state_dict()


def train(folder, callbacks, **options):
    trainer = trainer_toys.make_trainer(
        folder, callbacks=callbacks, use_cpu=IS_REHEARSAL, **options
    )
    trainer.train()
    assert trainer.model.device.type == DEVICE
    return trainer.model.state_dict()


@in_lightning
def test_lightning_skips_the_bad_row_and_names_it(tmp_path, precision):
    callback = lightning.HealthCallback(protect=True)
    state = fit(tmp_path, [callback], precision, bad=[41])
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert named_samples(callback) == [(41,)]


@in_trainer
def test_the_trainer_skips_the_bad_row_and_names_it(tmp_path, options):
    callback = huggingface.HealthCallback(protect=True)
    state = train(tmp_path, [callback], bad=[9], max_steps=16, **options)
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert named_samples(callback) == [(9,)]


@in_lightning
def test_a_healthy_lightning_run_is_bit_identical(tmp_path, precision):
    callback = lightning.HealthCallback(rollback=True, watch_every=5)
    assert_identical(fit(tmp_path, [callback], precision), fit(tmp_path, [], precision))


@in_trainer
def test_a_healthy_trainer_run_is_bit_identical(tmp_path, options):
    callback = huggingface.HealthCallback(rollback=True, watch_every=5)
    assert_identical(train(tmp_path, [callback], **options), train(tmp_path, [], **options))


@in_lightning
def test_a_dead_lightning_run_stops(tmp_path, precision):
    with pytest.raises(NonFiniteLossError) as raised:
        fit(tmp_path, [lightning.HealthCallback()], precision, factors=lightning_toys.from_step(4))
    assert raised.value.first_step == 4


@in_trainer
def test_a_dead_trainer_run_stops(tmp_path, options):
    with pytest.raises(NonFiniteLossError) as raised:
        train(tmp_path, None, factors=trainer_toys.from_step(4), **options)
    assert raised.value.first_step == 4


class LowRankAdapter(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        down, up = nn.Linear(frozen.in_features, 4, False), nn.Linear(4, frozen.out_features, False)
        nn.init.zeros_(up.weight)
        self.update = nn.Sequential(nn.Dropout(0.1), down, up)

    def forward(self, inputs):
        return self.frozen(inputs) + self.update(inputs)


def test_a_llama_with_lora_checkpointing_and_accumulation_names_its_sample(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LowRankAdapter(layer.self_attn.q_proj)
    embeddings, labels = torch.randn(64, 6, 32), torch.randint(50, (64, 6))
    embeddings[43, 2, 0] = NAN
    dataset = [{"inputs_embeds": embeddings[row], "labels": labels[row]} for row in range(64)]
    arguments = TrainingArguments(
        str(tmp_path),
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=IS_REHEARSAL,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    callback = huggingface.HealthCallback(rollback=Rollback(every=5), watch_every=5)
    Trainer(model, arguments, train_dataset=dataset, callbacks=[callback]).train()
    assert named_samples(callback) == [(43,), (43,)]
    assert is_finite(model)
