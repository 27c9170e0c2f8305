dataset: PONG
optimizer: "muon"
muon_momentum: 0.9
learning_rate: 0.5
distributed:
  use_ddp: False
