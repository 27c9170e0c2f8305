"""A tiny Llama, for the tests of trainers."""

import torch
import transformers


def language_model(layers=1, tied=True):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        tie_word_embeddings=tied,
    )
    return transformers.LlamaForCausalLM(config)


TOKENS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss
