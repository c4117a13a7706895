"""The N → ∞ limit: learning curves and fixed points."""
