"""Averages over Gaussian inputs, in closed form or by quadrature, from which rules build their theory."""
