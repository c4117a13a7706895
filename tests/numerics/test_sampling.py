"""Random number generation. Threefry must match JAX's, because stored checkpoints continue that stream."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import angd_jax as aj
from angd_jax.numerics import sampling, threefry

WORDS = np.vstack([[[0, 0], [2**32 - 1] * 2], np.random.default_rng(0).integers(2**32, size=(4, 2))])


@pytest.fixture
def keys():
    return jax.random.wrap_key_data(WORDS.astype(np.uint32))


def test_zero_key_gives_published_test_vector():
    assert threefry.bits(jax.random.key(0), (1,), np.uint64)[0] == 0x6B200159_99BA4EFE


def test_bits_and_split_match_jax(keys):
    def draw_bits_and_keys(module, key):
        return [module.bits(key, (3, 7), dtype) for dtype in (np.uint32, np.uint64)], module.split(key, 3)

    actual, expected = (
        jax.jit(jax.vmap(lambda key, m=m: draw_bits_and_keys(m, key)))(keys) for m in (threefry, jax.random)
    )
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), actual, expected)))


@pytest.mark.parametrize("number", [0, 5, 2**32 - 1])
def test_fold_in_matches_jax_for_key_arrays(keys, number):
    expected = jax.vmap(jax.random.fold_in, (0, None))(keys, np.uint32(number))
    assert (threefry.fold_in(keys.reshape(2, 3), np.uint32(number)) == expected.reshape(2, 3)).all()


def test_float32_normals_match_jax_regardless_of_normal_mode(keys):
    expected = jax.random.normal(keys[2], (100, 100), jnp.float32, mode="low")
    original_mode = jax.config.jax_random_normal_mode
    jax.config.update("jax_random_normal_mode", "high")
    try:
        actual = sampling.draw_normal(keys[2], (100, 100), jnp.float32)
    finally:
        jax.config.update("jax_random_normal_mode", original_mode)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "impl, dtype", [("rbg", np.float32), ("threefry2x32", np.float16), ("threefry2x32", float)]
)
def test_inputs_can_be_drawn_with_any_key_and_dtype(impl, dtype):
    key = jax.random.key(1, impl=impl)
    expected = jax.random.normal(key, (1, 4), dtype)
    np.testing.assert_array_equal(aj.Gaussian().draw(key, 4, dtype), expected, strict=True)


def test_multiple_keys_are_rejected_for_one_draw(keys):
    with pytest.raises(ValueError, match="single key"):
        aj.Gaussian().draw(keys, len(keys), np.float32)


def test_normal_and_chi_squared_samples_pass_ks_test():
    keys = sampling.derive_indexed_keys(aj.checks.as_key(1), jnp.arange(100_000) + 2**30 - 50_000)
    normals = np.asarray(sampling.draw_normal(keys[0], (2, 200_000), jnp.float64))
    assert stats.kstest(normals.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest((normals**2).sum(0), "chi2", (2,)).pvalue > 1e-3
    for dtype in (jnp.float32, jnp.float64):
        for degrees, draws in zip(
            (2, 5, 1e6), sampling.draw_chi_squared(keys, jnp.array([2, 5, 1e6], dtype)).T, strict=True
        ):
            assert stats.kstest(np.asarray(draws, float), "chi2", (degrees,)).pvalue > 1e-3
