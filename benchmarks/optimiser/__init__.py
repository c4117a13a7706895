"""The optimiser's benchmarks. They need x64 mode, which the optimiser alone does not enable."""

import angd_jax.float64_mode  # noqa: F401
