version: 3
notes: []
groups:
- algorithm:
    name: AdamW
    b1: 0.9
    b2: 0.999
    eps: 1.0e-08
    decay_by: lr
  where: everything
  weight_decay: 0.1
  lr_scale:
    fan_in: 4.0
  required: null
  name: all
schedule:
  name: constant
  peak: 0.01
stochastic_rounding: true
skip_nonfinite: true
ema:
  name: warmup_linear
  peak: 0.9
  total_steps: 9
  warmup_steps: 5
decay: everything
clip_norm: null
clip_eps: 1.0e-06
state_dtype: null
kahan: null
format: optx-recipe
