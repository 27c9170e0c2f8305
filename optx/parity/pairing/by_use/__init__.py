"""Pair two models by running them.

torch runs once with random weights, and a sample of each activation is kept. The jaxpr is then run
one operation at a time. Where it first uses a leaf, the leaf is given the values of the torch
tensor that best reproduces torch's activations. A last run compares the outputs.
"""
