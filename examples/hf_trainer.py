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
recipe = optx.presets.blt(steps=STEPS, lr=0.01, warmup=2)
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
