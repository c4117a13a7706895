"""Input distributions, and the structure of their covariance."""
