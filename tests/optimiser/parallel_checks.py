"""The optimiser on four CPU devices. test_parallel.py runs this module in a subprocess."""

import contextlib
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import angd_jax as aj

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Two models of 12 parameters, each with 5 batches of 4 examples. The large targets cause backtracking.
_RNG = np.random.default_rng(0)
PARAMS = {"hidden": _RNG.normal(size=(2, 2, 4)), "head": _RNG.normal(size=(2, 4))}
INPUTS = _RNG.normal(size=(2, 5, 4, 2))
TARGETS = 30 * np.sin(INPUTS.sum(-1))
STATE = aj.adaptive_natural_gradient(0.5, 0.1).init(np.zeros(12))


def predict(params, inputs, center_fields=lambda fields: fields):
    return jnp.tanh(center_fields(inputs @ params["hidden"])) @ params["head"]


def take_step(carry, inputs, targets, *, mean_axes=(), axis_name=None, model=predict):
    params, state = carry

    def compute_loss(params):
        loss = ((model(params, inputs) - targets) ** 2).mean() / 2
        return lax.pmean(loss, mean_axes) if mean_axes else loss

    grads = jax.grad(compute_loss)(params)
    grads = lax.pmean(grads, mean_axes) if mean_axes else grads
    optimiser = aj.adaptive_natural_gradient(0.5, 0.1, axis_name=axis_name)
    updates, state = optimiser.update(grads, state, params, output_fn=lambda params: model(params, inputs))
    return optax.apply_updates(params, updates), state


def run_steps(step, carry, inputs, targets):
    for batch in zip(inputs, targets, strict=True):
        carry = jax.block_until_ready(step(carry, *batch))
    return jax.device_get(carry)


def select_model(index):
    params, inputs, targets = jax.tree.map(lambda leaf: leaf[index], (PARAMS, INPUTS, TARGETS))
    return (params, jax.device_get(STATE)), inputs, targets


def stack_trees(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@functools.cache
def run_on_one_device(model=predict):
    step = jax.jit(functools.partial(take_step, model=model))
    return [run_steps(step, *select_model(index)) for index in range(2)]


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-10), actual, expected)


def check_mapped_replicas(transform, reference_model=predict, **options):
    carry, inputs, targets = select_model(0)
    step = transform(functools.partial(take_step, **options), axis_name="data")
    actual = run_steps(step, stack_trees(carry, carry), inputs.reshape(5, 2, 2, 2), targets.reshape(5, 2, 2))
    expected = run_on_one_device(reference_model)[0]
    assert expected[1].cautious
    assert_trees_close(actual, stack_trees(expected, expected))


def check_batch_normalisation():
    check_mapped_replicas(
        jax.pmap,
        functools.partial(predict, center_fields=lambda fields: fields - fields.mean(0, keepdims=True)),
        model=functools.partial(
            predict, center_fields=lambda fields: fields - lax.pmean(fields.mean(0, keepdims=True), "data")
        ),
        mean_axes="data",
        axis_name="data",
    )


def check_pmap_ensemble(axis_name):
    carry = stack_trees(select_model(0)[0], select_model(1)[0])
    step = jax.pmap(functools.partial(take_step, axis_name=axis_name))
    batches = INPUTS.swapaxes(0, 1), TARGETS.swapaxes(0, 1)
    assert_trees_close(run_steps(step, carry, *batches), stack_trees(*run_on_one_device()))
    has_collectives = "all_reduce" in step.lower(carry, INPUTS[:, 0], TARGETS[:, 0]).as_text()
    assert has_collectives == (axis_name is None)


def check_empty_axis_name_has_no_collectives():
    carry = stack_trees(select_model(0)[0], select_model(1)[0])
    step = jax.pmap(functools.partial(take_step, axis_name=()))
    assert "all_reduce" not in step.lower(carry, INPUTS[:, 0], TARGETS[:, 0]).as_text()


def check_shard_map_replicas(check_vma, axis_name=None):
    axes = ("host", "data")
    step = jax.shard_map(
        functools.partial(take_step, mean_axes=axes, axis_name=axis_name),
        mesh=jax.make_mesh((2, 2), axes, axis_types=(AxisType.Auto,) * 2),
        in_specs=(P(), P(axes), P(axes)),
        out_specs=P(),
        check_vma=check_vma,
    )
    assert_trees_close(run_steps(jax.jit(step), *select_model(0)), run_on_one_device()[0])


def check_shard_map_ensemble_of_replicas(check_vma):
    def take_local_step(*arguments):
        carry = take_step(*jax.tree.map(lambda leaf: leaf[0], arguments), mean_axes="data")
        return jax.tree.map(lambda leaf: leaf[None], carry)

    step = jax.shard_map(
        take_local_step,
        mesh=jax.make_mesh((2, 2), ("model", "data"), axis_types=(AxisType.Auto,) * 2),
        in_specs=(P("model"), P("model", "data"), P("model", "data")),
        out_specs=P("model"),
        check_vma=check_vma,
    )
    carry = stack_trees(select_model(0)[0], select_model(1)[0])
    actual = run_steps(jax.jit(step), carry, INPUTS.swapaxes(0, 1), TARGETS.swapaxes(0, 1))
    assert_trees_close(actual, stack_trees(*run_on_one_device()))


def check_jit(axis_type, set_mesh, axis_name=None):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    (params, _), inputs, targets = select_model(0)
    step = jax.jit(functools.partial(take_step, axis_name=axis_name))

    def take_sharded_step(carry, *batch):
        return step(carry, *jax.device_put(batch, NamedSharding(mesh, P("data"))))

    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        params = jax.device_put(params, NamedSharding(mesh, P()))
        state = jax.device_put(aj.adaptive_natural_gradient(0.5, 0.1).init(params), NamedSharding(mesh, P()))
        actual = run_steps(take_sharded_step, (params, state), inputs, targets)
    assert_trees_close(actual, run_on_one_device()[0])


def check_sharded_params_without_jit():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))
    optimiser = aj.adaptive_natural_gradient(0.5, 0.1)
    with jax.set_mesh(mesh):
        params = jax.device_put(np.arange(4.0), P("data"))
        updates, _ = optimiser.update(params, optimiser.init(params), params, output_fn=lambda params: params)
        assert jax.typeof(updates).sharding.spec == P("data")
    np.testing.assert_allclose(updates, -0.5 * np.arange(4.0))


CI_CASES = {
    "pmap": lambda: check_mapped_replicas(jax.pmap, mean_axes="data"),
    "pmap ensemble": lambda: check_pmap_ensemble(None),
    "empty axis_name": check_empty_axis_name_has_no_collectives,
    "named vmap": lambda: check_mapped_replicas(
        lambda step, axis_name: jax.jit(jax.vmap(step, axis_name=axis_name)), axis_name="data"
    ),
    "batch normalisation": check_batch_normalisation,
    "shard_map": lambda: check_shard_map_replicas(True),
    "shard_map, tuple of names": lambda: check_shard_map_replicas(False, ("host", "data")),
    "ensemble of replicas": lambda: check_shard_map_ensemble_of_replicas(True),
    "Auto mesh": lambda: check_jit(AxisType.Auto, False, "data"),
    "Explicit mesh": lambda: check_jit(AxisType.Explicit, True),
}
VALIDATION_CASES = {
    "pmap, named": lambda: check_mapped_replicas(jax.pmap, axis_name="data"),
    "independent devices": lambda: check_pmap_ensemble(()),
    "shard_map, unchecked": lambda: check_shard_map_replicas(False),
    "shard_map, one of two names": lambda: check_shard_map_replicas(True, "data"),
    "ensemble of replicas, unchecked": lambda: check_shard_map_ensemble_of_replicas(False),
    "Auto mesh, set": lambda: check_jit(AxisType.Auto, True),
    "Explicit mesh, not set": lambda: check_jit(AxisType.Explicit, False, "data"),
    "sharded params": check_sharded_params_without_jit,
}

if __name__ == "__main__":
    for name, check in {"ci": CI_CASES, "validation": VALIDATION_CASES}[sys.argv[1]].items():
        check()
        print(f"passed: {name}", flush=True)
