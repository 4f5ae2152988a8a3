"""Well-known architectures with random weights, each with a batch and a training step.

Nothing is downloaded. With TRAINHEALTH_REHEARSE=1 they are tiny and on the CPU.
"""

import os
import time

import torch
import transformers

IS_REHEARSAL = os.environ.get("TRAINHEALTH_REHEARSE") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"


def synchronize():
    torch.get_device_module(DEVICE).synchronize()


def seconds_of(work):
    """The time of `work()`, from an idle device to an idle device."""
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


class Training:
    """A model that trains on one batch, with AdamW and bfloat16 autocast."""

    def __init__(self, model, batch, fused):
        self.model, self.batch, self.steps = model, batch, 0
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused or None)

    def loss(self, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.model(**batch).loss

    def step(self):
        loss = self.loss(self.batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return loss.detach()

    def step_time(self, steps):
        """Train for `steps`, and return their mean time."""
        return seconds_of(lambda: [self.step() for _ in range(steps)]) / steps


def _language_model(kind, config, shape, fused):
    with torch.device(DEVICE):
        tokens = torch.randint(config.vocab_size, (2, 8) if IS_REHEARSAL else shape)
        return Training(kind(config), {"input_ids": tokens, "labels": tokens}, fused)


def gpt2(batch_size=8, length=1024, fused=True):
    """GPT-2 with 124M weights."""
    tiny = {"n_layer": 1, "n_embd": 12, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(use_cache=False, **(tiny if IS_REHEARSAL else {}))
    return _language_model(transformers.GPT2LMHeadModel, config, (batch_size, length), fused)


def llama():
    """A Llama with 1.1B weights, on 4 sequences of 2,048 tokens."""
    layers, width, inner, words = (1, 64, 16, 99) if IS_REHEARSAL else (22, 2048, 5632, 32_000)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    return _language_model(transformers.LlamaForCausalLM, config, (4, 2048), fused=True)


def resnet50(fused=True):
    """ResNet-50 in channels-last memory, on 64 images."""
    tiny = {"depths": [1], "hidden_sizes": [8], "embedding_size": 4}
    config = transformers.ResNetConfig(num_labels=1000, **(tiny if IS_REHEARSAL else {}))
    images, side = (4, 16) if IS_REHEARSAL else (64, 224)
    with torch.device(DEVICE):
        model = transformers.ResNetForImageClassification(config)
        pixels, labels = torch.randn(images, 3, side, side), torch.randint(1000, (images,))
    batch = {"pixel_values": pixels, "labels": labels}
    return Training(model.to(memory_format=torch.channels_last), batch, fused)
