"""The Hugging Face `Trainer`, with gradient accumulation."""

import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

import optx
from optx_torch.trainer import RecipeTrainer

STEPS = 20
config = AutoConfig.for_model(
    "llama",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
)
model = AutoModelForCausalLM.from_config(config)
recipe = optx.Recipe(
    [optx.Group(optx.AdamW(b2=0.95), weight_decay=0.1)],
    optx.schedules.warmup_cosine(0.01, total_steps=STEPS, warmup_steps=2),
    decay=optx.Ndim(min=2),
    clip_norm=1.0,
)
rows = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(4, 16).repeat(8, 1)]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        gradient_accumulation_steps=2,
        logging_steps=5,
        disable_tqdm=True,
    )
    RecipeTrainer(model, arguments, train_dataset=rows, recipe=recipe).train()
