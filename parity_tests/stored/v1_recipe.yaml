format: optx-recipe
version: 1
notes: []
groups:
- algorithm:
    name: Muon
    momentum: 0.95
    nesterov: true
    ns_steps: 5
    adjust_lr: original
    form: torch
  where:
    all:
    - ndim:
        min: 2
        max: null
    - not:
        key:
        - embedding
  weight_decay: 0.1
  lr_scale: 1.0
  required: false
- algorithm:
    name: AdamW
    b1: 0.9
    b2: 0.999
    eps: 1.0e-08
    decay_by: lr
  where: everything
  weight_decay: 0.1
  lr_scale: 1.0
  required: false
schedule:
  peak: 0.01
  phases:
  - shape: linear
    until: 2
    start: 0.1
    end: 1.0
    origin: 0.0
    length: 2.0
  - shape: cosine
    until: 40
    start: 1.0
    end: 0.1
    origin: 2.0
    length: 38.0
decay:
  ndim:
    min: 2
    max: null
clip_norm: 1.0
clip_eps: 1.0e-06
state_dtype: null
kahan: false
