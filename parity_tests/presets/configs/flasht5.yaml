model_name: small
training_args:
  learning_rate: 0.0008
  lr_scheduler_type: linear
  optim: adamw_torch
  max_steps: 100000
  warmup_ratio: 0.1
  logging_steps: 100
