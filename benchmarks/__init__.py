"""Benchmarks. Each reports a ratio to a peer, or a time against a stated limit."""

import os

# torch and JAX share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
