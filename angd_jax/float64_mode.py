"""JAX's x64 mode, which the theory needs, and which a program that uses only the optimiser must not get.

`schedules` and `models` enable it, and every task, rule and verb imports one of them. No module creates an
array on import, so the mode is set before any of ours exists.
"""

import functools
import os
import traceback
import types
import warnings

import jax
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

lazy from .checks import is_inside_jit

# Each task is built or learned through one of these names, which other libraries do not use.
_SIMULATOR_NAMES = {"Committee", "Hebb", "PerceptronRule", "AdaTron"}


@functools.cache
def enable_float64() -> None:
    """Enable JAX's x64 mode once, unless the environment variable JAX_ENABLE_X64 is set."""
    if "JAX_ENABLE_X64" in os.environ:
        return
    was_enabled = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)
    if not was_enabled and _is_inside_transformation() and is_inside_jit():
        warnings.warn(
            "angd_jax has enabled JAX's x64 mode inside jit, so this call has float32 arguments, and JAX may "
            'reject them. Repeat the call, or run jax.config.update("jax_enable_x64", True) before it.',
            RuntimeWarning,
            stacklevel=2,
        )


def enable_float64_for_importer() -> None:
    """Enable x64 mode now if a function in an importing file uses the simulator, and none the optimiser.

    That function may first be called under `jit`, which by then has made its arguments float32.
    """
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
    modules = [frame.f_code for frame in frames if frame.f_globals.get("__name__") != __package__]
    function_names = set().union(*map(_list_names_in_functions, modules))
    all_names = function_names.union(*(x.co_names for x in modules))
    if function_names & _SIMULATOR_NAMES and "adaptive_natural_gradient" not in all_names:
        enable_float64()


def _is_inside_transformation() -> bool:
    """Return True inside a JAX transformation, such as `jit`, `vmap` or `grad`.

    Unlike `is_inside_jit`, this creates no array, which would initialise JAX's devices too early.
    """
    with eval_context():
        top_level = get_opaque_trace_state()
    return get_opaque_trace_state() != top_level


def _list_names_in_functions(code: types.CodeType) -> set[str]:
    """Return the global and attribute names that the functions nested in `code` use."""
    functions = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return set().union(*({*x.co_names, *_list_names_in_functions(x)} for x in functions))
