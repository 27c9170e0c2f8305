model:
  num_layers: ???
train:
  batch_size: 4
  optimizer: muon
  learning_rate: 0.0008
  lr_scheduler: wsd
  warmup_steps: 100
  stable_steps: 500
  max_steps: 100000
  wandb_project: ${not.defined}
