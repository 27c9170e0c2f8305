name: debug
steps: 100000
optim:
  lr: 0.0008
  warmup: 500
  clip: 10.0
