"""A profile holds everything that depends on the kind of device: sizes, and relative costs.

None of these numbers can make an answer wrong. They only steer how the work is cut up, and which
of several ways to do it is chosen, and how much memory is asked for.
"""

import math
from typing import NamedTuple

import jax


class Costs(NamedTuple):
    """Rough nanoseconds for one lane, as measured on two CPU cores. Only their ratios matter."""

    dense_entry: float = 0.1  # of the transitions, when one lane reads them from memory
    dense_entry_in_block: float = 0.015  # when a wide block makes it a matrix product
    sparse_entry: float = 0.35
    sparse_entry_in_block: float = 0.06
    operator_pair: float = 2.0  # a guess, for a function that the user wrote
    scatter: float = 2.0  # times the cost of the gather that it transposes
    hard_pair: float = 0.3  # a state and action, in a maximum
    soft_pair: float = 1.2  # the same with an exponential
    vector_entry: float = 0.2  # one state, in a pass over a vector
    test_entry: float = 2.5  # one state, in all the passes of a test of convergence
    scalar_step: float = 2.0  # of a loop over single numbers
    launch: float = 300.0  # the fixed cost of one step of a loop, which a block's lanes share
    test_launch: float = 3000.0  # the same for a step that tests convergence
    round_trip: float = 0.0  # the host's wait to learn the outcome of a test or a branch
    table_to_matrix: float = 4.0  # building a policy's matrix, in passes over the transitions
    lu_entry: float = 3.0  # a dense factorisation, for each of its S² entries,
    lu_operation: float = 0.012  # for each of its S³ operations,
    lu_row: float = 0.0  # and for each of its S pivots, which come one after another
    banded_state: float = 100.0  # a state, in a cyclic reduction
    banded_launch: float = 5e7  # its two hundred or so kernels


class HostCosts(NamedTuple):
    """Rough nanoseconds for a sparse factorisation by SciPy, fitted on chains and grids."""

    call: float = 1.5e5  # leaving the compiled program and coming back
    entry: float = 30.0  # a non-zero of the matrix
    fill: float = 12.0  # an entry of its envelope
    banded_operation: float = 0.8  # an operation in the envelope, if the order is ours
    ordered_operation: float = 0.03  # the same if SuperLU orders it, and so skips most of them
    chord_entry: float = 3.0  # a non-zero, in a step with another lane's factors
    reordering: float = 100.0  # a non-zero, in the search for a narrower band
    # Before the host has seen the pattern, the price is guessed from these.
    guessed_call: float = 2e5
    guessed_passes: float = 20.0  # over the transitions
    guessed_state: float = 100.0
    guessed_band: float = 25.0  # for each state and each diagonal of the band


class Chunk(NamedTuple):
    """The most that a sweep solves between two trips to the host."""

    share: float  # of the memory; the solver needs several times the room of its results
    per_device: bool  # each device has a memory of its own
    bytes: float
    lanes: int  # for each device; a longer run of temperatures is no cheaper per lane


class Profile(NamedTuple):
    """How to shape the work for one kind of device."""

    costs: Costs
    host: HostCosts | None  # None if a program must never call back to the host
    block_bytes: int  # of one block's Q, which every pass of a backup reads again
    block_lanes: int  # a wider block gains nothing, and waits longer for its slowest lane
    group_bytes: int  # of the different models that are solved side by side
    scratch_entries: int  # of a temporary array that a chunk of a kernel's work may fill
    tilted_tables: float  # `[S, A, K]` arrays that XLA plans for a sparse lane under risk
    chunk: Chunk  # of a sweep in memory
    stored_chunk: Chunk  # smaller, since it is one file, and is what an interruption loses

    sweeps: tuple[int, int]  # the fewest and the most between two tests; more would overshoot
    block_stride: int  # the least in a block, whose sweeps cost nearly as much as backups do
    krylov_steps: int  # the least that an attempt with a stride may take, to repay its start
    krylov_stride: int  # steps of an iterative linear solver between two round trips
    block_gain: float  # lanes that gain less from a block run alone, on their chosen rows
    largest_factorisation: int  # states of a format that is not dense already
    continuation_pairs: int  # in all lanes; less work than this is quicker in one cold block
    node_lanes: int | None  # if set, a sweep solves this many at a time, and certifies all at once

    longest_stride: int = 16  # steps between two round trips; more would overshoot
    stride_work: float = 8.0  # a stride takes as long as this many round trips, if it can
    block_memory: float = 1 / 64  # of the free memory for a block's Q, of which it holds a dozen
    unrolled_axis: int = 12  # XLA runs an axis up to this length faster when it is written out
    fused_successors: int = 24  # the most columns of a sparse table that one kernel adds up
    fewest_side_by_side: int = 8  # for fewer models, `vmap` costs more than it shares
    always_eliminate: int = 32  # states; elimination is then cheaper than deciding against it
    most_eliminated: int = 48  # states; up to here it spares compiling the iterative solvers
    most_elimination_work: int = 2**25  # lanes times S³, past which those solvers repay compiling
    free_elimination_work: int = 2**19  # the same; below this, sweeps could not save a millisecond
    sparse_from: int = 257  # states; a smaller model is factorised as if it were dense
    lean_backup: float = 2e4  # a backup cheaper than this is swamped by the adaptive method's logic
    least_continued_backup: float = 2e3  # cheaper models are solved before one is predicted
    skipped_pair: float = 3.0  # rows this dear are worth a branch, which skips them for constant V
    lean_models: int = 32  # with this many such models, a leaner method repays compiling it

    def stride(self, work: float) -> int:
        """How many steps of this cost to run unasked, because asking would cost more.

        Where it is above 1, selecting is also cheaper than branching around such a step.
        """
        steps = self.stride_work * self.costs.round_trip / (work + self.costs.launch)
        return min(max(int(steps), 1), self.longest_stride)


# A CPU wants its working set in the cache.
CPU = Profile(
    Costs(),
    HostCosts(),
    block_bytes=3 * 2**20,
    block_lanes=2**8,
    group_bytes=2**16,
    scratch_entries=2**16,
    tilted_tables=4.4,
    chunk=Chunk(1 / 8, False, 2**30, 2**13),
    stored_chunk=Chunk(1 / 8, False, 2**28, 2**10),
    sweeps=(1, 8),
    block_stride=1,
    krylov_steps=0,
    krylov_stride=1,
    block_gain=3.0,
    largest_factorisation=1024,
    continuation_pairs=0,
    node_lanes=None,
)
# An accelerator wants width, and few round trips. It is taken to stream data 50 times faster than
# that CPU, to start a step in 5 µs, and to make a round trip in 20 µs. None of this was measured.
ACCELERATOR = Profile(
    Costs(launch=2.5e5, test_launch=2.5e6, round_trip=1e6, lu_operation=0.0012, lu_row=1.5e5),
    None,
    block_bytes=2**28,
    block_lanes=2**16,
    group_bytes=2**28,
    scratch_entries=2**25,
    tilted_tables=2.8,
    chunk=Chunk(1 / 4, True, math.inf, 2**16),
    stored_chunk=Chunk(1 / 4, True, 2**30, 2**14),
    sweeps=(3, 3),
    block_stride=16,
    krylov_steps=32,
    krylov_stride=5,
    block_gain=0.0,
    largest_factorisation=12_000,
    continuation_pairs=2**24,
    node_lanes=64,
)


def profile() -> Profile:
    """The profile of JAX's default device. `jit` keeps a trace for each `jax.default_device`."""
    device = jax.config.jax_default_device or jax.default_backend()
    return CPU if getattr(device, "platform", device) == "cpu" else ACCELERATOR
