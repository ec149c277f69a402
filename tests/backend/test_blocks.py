"""Cutting a broadcast batch into groups and blocks, with a function that only does arithmetic."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from softdp._backend.batching import absorbs_vmap, broadcast_map
from softdp._backend.blocks import Group, map_groups
from softdp._backend.kernels import first_true, largest, total
from softdp._backend.profile import CPU


class Table(NamedTuple):
    entries: jax.Array

    def cost(self, lanes):
        return 1 / lanes


@pytest.mark.parametrize("lane_bytes", [8, CPU.block_bytes // 4, 2 * CPU.block_bytes])
@pytest.mark.parametrize("models", [1, 3, 21])
def test_every_lane_meets_its_own_kernel_and_fields(models, lane_bytes):
    entries = np.arange(models * 2.0).reshape(1, models, 1, 2)
    first, last = np.arange(5.0).reshape(5, 1, 1), np.arange(4.0).reshape(1, 1, 2, 2)

    def block(kernel, fields):
        assert kernel.entries.shape == (2,) and fields[0].ndim == 1 and len(fields[1]) == 2
        return 100 * kernel.entries[:, None] + 10 * fields[0] + fields[1]

    def run(kernel, fields):
        return map_groups(lambda group: group.run(block), kernel, fields, 3, lane_bytes)

    result = jax.jit(run)(Table(entries), (first, last))
    assert_array_equal(result, 100 * entries + 10 * first[..., None] + last)


def test_a_block_fits_the_cache_and_shares_what_its_lanes_share():
    fields = jnp.zeros((1000, 7)), jnp.zeros((1, 7))
    widths = [
        Group(Table(jnp.zeros(1)), fields, (1000,), CPU.block_bytes // n) for n in (1, 20, 999)
    ]
    assert [group.width for group in widths] == [1, 16, CPU.block_lanes]
    assert [x.shape for x in widths[1].block(np.arange(16))] == [(7, 16), (7, 1)]


def test_the_callers_vmap_becomes_a_batch_axis_without_copies():
    seen = []

    @absorbs_vmap
    def add(shared, own):
        seen.append((shared.shape, own.shape))
        return broadcast_map(jnp.add, shared.ndim, shared, own)

    rows = jnp.arange(6.0).reshape(2, 3)
    assert_array_equal(jax.vmap(add, (None, 0))(jnp.ones(3), rows), rows + 1)
    assert seen[-1] == ((1, 3), (2, 3))


@pytest.mark.parametrize("length", [1, CPU.unrolled_axis, CPU.unrolled_axis + 1])
def test_short_and_long_axes_fold_alike(length):
    x = np.random.default_rng(0).integers(5, size=(4, length, 3)).astype(float)
    folds = jax.jit(lambda x: (total(x, 1), largest(x, 1), first_true(x == largest(x, 1, True), 1)))
    assert_array_equal(folds(x), [x.sum(1), x.max(1), x.argmax(1)])
