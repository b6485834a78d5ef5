import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from . import jobs, published, samples


def texts(count):
    return [{"input_ids": ids, "labels": ids} for ids in samples(count, 9).mul(100).long() % 23]


def trainer(rank, world, kind=Trainer):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=23, n_positions=16, n_embd=8, n_layer=1, n_head=2))
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    options = {"num_train_epochs": 1, "logging_steps": 1, "disable_tqdm": True, "report_to": "none", **sizes}
    trainer = kind(model, TrainingArguments("out", use_cpu=True, ddp_backend="gloo", **options), None, texts(31))
    yield trainer.train().training_loss, model.state_dict()
    predicted = trainer.predict(texts(7))
    yield predicted.metrics["test_loss"], predicted.label_ids.tolist()


PROJECT, JOBS = published("transformers"), jobs(trainer)
