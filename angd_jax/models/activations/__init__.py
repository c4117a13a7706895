"""Activation functions, each with its averages over Gaussian fields."""
