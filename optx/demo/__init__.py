"""Train one small language model in Flax and in torch from one recipe."""
