n_updates: 100000
learning_rate: 0.0008
checkpoint:
