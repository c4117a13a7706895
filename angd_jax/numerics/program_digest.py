"""Digests that are equal only for traced programs which compute the same thing."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, subjaxprs

from .sampling import unwrap_keys


def compute_program_digest(traced: Any, arrays: Iterable[Any] = ()) -> str:
    """Return the SHA-256 of `traced`, a result of `jax.jit(f).trace`, and of the values of `arrays`.

    The lowered text omits constants above `jax_embedded_constants_max_bytes`, so their values are hashed too.
    """
    digest = hashlib.sha256(traced.lower().as_text().encode())
    with jax.ensure_compile_time_eval():
        for array in jax.tree.leaves(unwrap_keys([*_list_constants(traced.jaxpr), *arrays])):
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()


def list_primitives(jaxpr: Jaxpr) -> set[str]:
    """Return the names of the primitives in `jaxpr` and in the programs that it calls."""
    return {equation.primitive.name for program in _walk_programs(jaxpr) for equation in program.eqns}


def _list_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield the constants and non-scalar literals of `jaxpr` and of the programs that it calls."""
    for program in _walk_programs(jaxpr):
        yield from program.consts
        atoms = [atom for equation in program.eqns for atom in equation.invars]
        yield from (
            atom.val for atom in (*atoms, *program.outvars) if isinstance(atom, Literal) and np.ndim(atom.val)
        )


def _walk_programs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yield `jaxpr` and all nested jaxprs, depth first."""
    yield jaxpr
    for called in subjaxprs(jaxpr):
        yield from _walk_programs(called)
