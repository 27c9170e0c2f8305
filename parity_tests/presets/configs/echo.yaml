learning_rate: 0.0008
num_steps: 100000
weight_decay:
clip_by_global_norm: 1.0
