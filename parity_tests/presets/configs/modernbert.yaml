run_name: ${oc.env:RUN}
peak: 0.0008
train_loader:
  batch_size_warmup_tokens: 1_000tok
  note: "${broken"
scheduler:
  name: one_minus_sqrt
  alpha_f: 0.001
  t_decay: ${.t_max}
  t_max: ${max_duration}
optimizer:
  name: decoupled_adamw
  lr: ${peak}
  betas:
    - 0.9
    - 0.98
  eps: 1.0e-06
  weight_decay: 1.0e-5
  filter_bias_norm_wd: true
algorithms:
  ema: ???
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 2.0
max_duration: 6_400_000sp
global_train_batch_size: 64
