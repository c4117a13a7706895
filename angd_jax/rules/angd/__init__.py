"""Adaptive natural gradient descent (ANGD): the rule, its finite-N update and its N → ∞ closures."""
