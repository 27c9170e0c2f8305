version: 3
notes: []
groups:
- algorithm:
    name: Adafactor
    min_dim_size_to_factor: 2
    decay_rate: 0.8
    decay_offset: 0.0
    multiply_by_parameter_scale: true
    clipping_threshold: 1.0
    momentum: null
    eps: 1.0e-30
    factored: true
    form: optax
    min_parameter_scale: 0.001
    relative_step: false
    warmup_init: false
  where:
    key:
    - embedding
  weight_decay: 0.0
  lr_scale: 1.0
  required: null
- algorithm:
    name: Muon
    momentum:
      name: warmup_linear
      peak: 0.9
      total_steps: 9
      warmup_steps: 5
    nesterov: true
    ns_steps: 5
    adjust_lr: original
    form: torch
    ns_coefficients: polar_express
  where:
    ndim:
      min: 2
      max: null
  weight_decay:
    name: warmup_linear
    peak: 0.9
    total_steps: 9
    warmup_steps: 5
  lr_scale: 1.0
  required: null
  schedule:
    name: constant
    peak: 0.02
  cautious_decay: true
- algorithm:
    name: Lion
    b1: 0.9
    b2: 0.99
  where: everything
  weight_decay: 0.0
  lr_scale: 1.0
  required: null
  start_step: 2
schedule:
  name: warmup_cosine
  peak: 0.01
  total_steps: 40
  warmup_steps: 2
  start_ratio: 0.1
decay: everything
clip_norm: null
clip_eps: 1.0e-06
state_dtype: null
kahan: null
format: optx-recipe
