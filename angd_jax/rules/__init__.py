"""Learning rules: the finite-N update of each, beside its N → ∞ equations."""
