"""Every public name is documented, and its example is correct."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import angd_jax as aj

PUBLIC_NAMES = [
    name
    for name in dir(aj)
    if not name.startswith("_") and (inspect.isclass(x := getattr(aj, name)) or inspect.isfunction(x))
]


@pytest.mark.examples
@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_example_is_correct(name):
    namespace = {"aj": aj, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    own, *members = doctest.DocTestFinder().find(getattr(aj, name), name, globs=namespace)
    assert own.name == name and own.examples
    runner = doctest.DocTestRunner()
    assert sum(runner.run(test).failed for test in (own, *members)) == 0
