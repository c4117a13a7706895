"""ANGD as an Optax transformation, for any model."""
