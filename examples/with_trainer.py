"""A Hugging Face Trainer run that stops, names its bad sample, and resumes without it.

python examples/with_trainer.py
"""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from trainhealth import NonFiniteLossError, scan
from trainhealth.integrations.huggingface import HealthCallback


def make_trainer(samples):
    config = BertConfig(
        vocab_size=100,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        num_labels=1,
    )
    return Trainer(
        model=BertForSequenceClassification(config),
        args=TrainingArguments("out", num_train_epochs=1, save_steps=2, save_total_limit=1),
        train_dataset=samples,
        callbacks=[HealthCallback()],
    )


def main():
    torch.manual_seed(0)
    samples = [{"input_ids": torch.randint(100, (6,)), "label": 0.5} for _ in range(160)]
    samples[17]["label"] = float("nan")  # a score that nobody filled in
    try:
        make_trainer(samples).train()
    except NonFiniteLossError as error:
        print(error)

    trainer = make_trainer(samples)
    model = trainer.model
    findings = scan(trainer.get_train_dataloader(), lambda batch: model(**batch).loss, model=model)
    bad = {index for finding in findings for index in finding.samples}
    print(f"Resuming without {bad}")
    trainer = make_trainer([sample for index, sample in enumerate(samples) if index not in bad])
    result = trainer.train(resume_from_checkpoint="out/checkpoint-10")  # as the error says
    print(f"Finished at step {result.global_step}")


if __name__ == "__main__":
    main()
