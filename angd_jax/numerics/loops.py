"""A loop with nested checkpoints, whose reverse-mode memory is logarithmic in its length.

Equinox's equivalent is private, and has no forward mode.
"""

import itertools
import math
from collections.abc import Callable

import jax
from jax import lax

# Reverse mode stores about this many carries at each level of nested checkpoints.
_BRANCHING_FACTOR = 16


def run_checkpointed_loop[Carry](step: Callable[[Carry], Carry], carry: Carry, min_count: int) -> Carry:
    """Apply `step` to `carry` at least `min_count` times, and return the result.

    The loop is a nest of checkpointed scans, so reverse-mode memory is logarithmic in `min_count`.

    The count is rounded up to a product of scan lengths, so any surplus `step` must leave `carry` unchanged.
    """

    def wrap_in_scan(step: Callable[[Carry], Carry], length: int) -> Callable[[Carry], Carry]:
        body = jax.checkpoint(lambda carry, _: (step(carry), None), prevent_cse=False)
        return lambda carry: lax.scan(body, carry, length=length)[0]

    for length in reversed(_choose_scan_lengths(min_count)):
        step = wrap_in_scan(step, length)
    return step(carry)


def _choose_scan_lengths(min_count: int) -> tuple[int, ...]:
    """Return the lengths of nested scans, outermost first, that run at least `min_count` iterations.

    Each is near or below `_BRANCHING_FACTOR`, and their product is as small as possible.
    """
    level_count = max(1, math.ceil(math.log(min_count, _BRANCHING_FACTOR)))
    ideal_length = min_count ** (1 / level_count)
    candidates = range(max(1, round(0.75 * ideal_length)), round(1.25 * ideal_length) + 1)
    inner_lengths = itertools.combinations_with_replacement(candidates, level_count - 1)
    return min(((math.ceil(min_count / math.prod(inner)), *inner) for inner in inner_lengths), key=math.prod)
