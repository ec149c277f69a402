"""The solvers' inner objects for small models, as the unit tests need them."""

import jax
import jax.numpy as jnp
import numpy as np

from softdp._api.options import lane_options, task
from softdp._model.mdp import arrays_of
from softdp._solvers.values import Centred


def operator_of(mdp, alphas):
    """The Bellman operator of one model, as a block with a lane for each temperature."""
    operator, _ = task(arrays_of(mdp), lane_options(mdp, 0.0))
    block = jax.tree.map(lambda x: x[..., None], operator.without_kernel())
    alphas = jnp.asarray(alphas, mdp.dtype)
    leaks = jax.tree.map(lambda x: jnp.broadcast_to(x, alphas.shape), block.leaks)
    soft = task(arrays_of(mdp), lane_options(mdp, alphas))[0].fixed_error
    return block._replace(kernel=operator.kernel, alpha=alphas, leaks=leaks, fixed_error=soft)


def centred(values):
    """`[L, S]` values as a block holds them."""
    values = jnp.asarray(np.transpose(values))
    return Centred.of(jnp.zeros_like(values[0]), values)
