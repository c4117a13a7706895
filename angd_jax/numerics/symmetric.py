"""Fully symmetric tensors in packed storage: one entry for each sorted tuple of indices.

Throughout, `size` is the length of each axis of the full tensor, and `order` is its number of axes.
"""

import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped


def count_entries(size: int, order: int) -> int:
    """Return the number of distinct entries of a symmetric tensor with `order` axes of length `size`."""
    return math.comb(size + order - 1, order)


@functools.cache
def get_tensor_indices(size: int, order: int) -> Int[np.ndarray, "order entries"]:
    """Return the sorted index tuples, as columns, of a symmetric tensor with `order` axes of length `size`.

    `tensor[*indices]` is the packed tensor: the vector of its distinct entries.
    """
    return np.array(list(itertools.combinations_with_replacement(range(size), order))).T


@functools.cache
def get_packed_indices(size: int, order: int) -> Int[np.ndarray, " ..."]:
    """Return the integer array, with `order` axes of length `size`, that unpacks a symmetric tensor.

    If `packed` is the vector of the tensor's distinct entries, `packed[indices]` is the full tensor.
    """
    shape = (size,) * order
    flat_indices = np.ravel_multi_index(tuple(np.sort(np.indices(shape), 0)), shape)
    return np.unique(flat_indices, return_inverse=True)[1]


def get_multiplicities(size: int) -> Float[np.ndarray, " pairs"]:
    """Return how often each upper-triangle entry occurs in a symmetric matrix: 1 if diagonal, else 2."""
    return np.bincount(get_packed_indices(size, 2).ravel()).astype(float)


@functools.cache
def get_pair_product_indices(size: int) -> Int[np.ndarray, "pairs pairs"]:
    """Return the indices that arrange a packed symmetric tensor F_abcd as a matrix over (a, b) and (c, d).

    Packed means one entry for each sorted index tuple. Rows have a ≤ b < `size`, and columns c ≤ d < `size`.
    """
    a, b = get_tensor_indices(size, 2)
    return get_packed_indices(size, 4)[a[:, None], b[:, None], a, b]


def pack_matrices(matrices: Shaped[Array, "*batch size size"]) -> Shaped[Array, "*batch pairs"]:
    """Return the upper triangle of each matrix, in row-major order."""
    return matrices[..., *get_tensor_indices(matrices.shape[-1], 2)]


def unpack_matrices(entries: Shaped[Array, "*batch pairs"], size: int) -> Shaped[Array, "*batch size size"]:
    """Return the symmetric matrices whose upper triangles, in row-major order, are `entries`."""
    return entries[..., get_packed_indices(size, 2)]


def build_contraction_matrix(matrix: Float[Array, "size size"]) -> Float[Array, "pairs quadruples"]:
    """Return the linear map from a packed tensor F of order 4 to the packed Σ_cd F_abcd `matrix`_cd.

    A packed symmetric tensor is the vector of its distinct entries, one for each sorted index tuple.
    """
    size = len(matrix)
    pair_count = count_entries(size, 2)
    # Entry (ab, abcd) is the packed index of cd. The others index the zero that is appended below.
    complements = np.full((pair_count, count_entries(size, 4)), pair_count)
    np.put_along_axis(complements, get_pair_product_indices(size), np.arange(pair_count)[None], 1)
    return jnp.append(pack_matrices(matrix) * get_multiplicities(size), 0)[complements]
