"""Read and drive other people's optimizers, schedulers and states."""
