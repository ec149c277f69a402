"""These are the fitted policies. Their methods follow any batch axes that `vmap` gives them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_softmax, logsumexp
from numpy.typing import ArrayLike

from softdp._backend.kernels import total
from softdp._core.arrays import AnyArray, lenient
from softdp._core.checks import shaped
from softdp._core.records import record
from softdp._projection import points
from softdp._projection.derivative import no_derivative
from softdp._projection.points import inverse, log_det, times
from softdp._projection.target import LOG_ROOT_TAU, Bounds, Target

type Shape = int | tuple[int, ...]

_CHOICE = (
    "a mixture's sample is not differentiable in its weights. Differentiate log_prob instead, or "
    "apply jax.lax.stop_gradient to log_weights"
)


@record
class Normals:
    """A mixture of K Gaussians, as fitted for `softdp.GaussianMixture` or `softdp.Gaussian`.

    With bounds, the action is low + (high − low) Φ(z), where Φ is the normal distribution
    function. The fields and moments then describe z, while `sample` and `log_prob` use actions.
    The shapes leave out any leading batch axes, which come from `vmap`.

    Attributes:
        log_weights: The logarithms of the components' weights, `[K]`.
        means: The components' means, `[K, D]`.
        factors: The lower Cholesky factors of their covariances, `[K, D, D]`.
        bounds: The box of actions, with `low` and `high`, or None.
    """

    log_weights: Array
    means: Array
    factors: Array
    bounds: Bounds | None

    @property
    def weights(self) -> Array:
        """The weights of the components, `[K]`."""
        return jnp.exp(self.log_weights)

    @property
    @lenient
    def covariances(self) -> Array:
        """The covariances of the components, `[K, D, D]`."""
        return times(self.factors, self.factors.mT)

    @property
    @lenient
    def mean(self) -> Array:
        """The mean of the whole mixture, `[D]`."""
        return (self.weights[..., None] * self.means).sum(-2)

    @property
    @lenient
    def covariance(self) -> Array:
        """The covariance of the whole mixture, `[D, D]`."""
        offsets = self.means - self.mean[..., None, :]
        moments = self.covariances + offsets[..., None] * offsets[..., None, :]
        return (self.weights[..., None, None] * moments).sum(-3)

    @lenient
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draw actions.

        Args:
            key: A JAX random key.
            shape: The number of draws, or their shape.

        Returns:
            Actions of shape `[*shape, *batch, D]`.
        """
        first, second = jax.random.split(key)
        shape = (*_as_tuple(shape), *self.log_weights.shape[:-1])
        chosen = jax.random.categorical(first, self.log_weights, shape=shape)
        noise = jax.random.normal(second, (*shape, 1, self.means.shape[-1], 1), self.means.dtype)
        every = times(self.factors, noise)[..., 0]
        every += jnp.broadcast_to(self.means, every.shape)
        z = jnp.take_along_axis(every, chosen[..., None, None], -2)[..., 0, :]
        if self.log_weights.shape[-1] > 1:
            z += no_derivative(jnp.zeros((), z.dtype), self.log_weights, _CHOICE)
        return z if self.bounds is None else self.bounds.squash(z)

    @lenient
    def log_prob(self, u: ArrayLike) -> Array:
        """Compute the log-density of actions.

        Args:
            u: Actions, `[..., D]`, whose leading axes broadcast against the batch.

        Returns:
            The `[...]` log-densities, which are −inf where an action cannot occur.
        """
        u = _action(u, self.means)
        z = u if self.bounds is None else self.bounds.unsquash(u)
        density = self._log_density((z[..., None, :] - self.means)[..., None])[..., 0]
        if self.bounds is None:
            return density
        inside = _inside(u, self.bounds.low, self.bounds.high)
        return density - self.bounds.log_stretch(z) + inside

    def _log_density(self, offsets: Array) -> Array:
        """From `[..., K, D, N]` offsets from each mean to `[..., N]`."""
        white = times(inverse(self.factors), offsets)
        peaks = self.log_weights - log_det(self.factors) - white.shape[-2] * LOG_ROOT_TAU
        return logsumexp(peaks[..., None] - total(white * white, white.ndim - 2) / 2, -2)

    # What follows serves the fit, and sees one distribution at a time.

    def standard(self, unit: Array | None = None) -> Array:
        """`[D, N]` points for `nodes`: made from uniform ones, or else the fixed rule."""
        if unit is not None:
            return points.normal(unit)
        size, dim = self.means.shape
        rule = points.rule(dim, points.rule_size(dim) * (1 if size == 1 else 2), True)
        return jnp.asarray(rule, self.means.dtype)

    def _spread(self, standard: Array) -> tuple[Array, Array]:
        """Each component's image of the points, `[K, D, N]`, and the log-density there."""
        steps = times(self.factors, standard)
        if len(self.means) == 1:
            exponent = total(standard * standard / 2 + LOG_ROOT_TAU, 0)
            density = -exponent - log_det(self.factors)[:, None]
        else:
            apart = self.means[:, None] - self.means
            density = self._log_density(apart[..., None] + steps[:, None])
        return self.means[..., None] + steps, density

    def nodes(self, standard: Array) -> tuple[Array, Array, Array]:
        """A quadrature rule: `[M, D]` actions, their weights, and the log-density there."""
        z, density = self._spread(standard)
        z, density = z.mT.reshape(density.size, -1), density.ravel()
        weights = jnp.repeat(self.weights, standard.shape[1]) / standard.shape[1]
        if self.bounds is None:
            return z, weights, density
        return self.bounds.squash(z), weights, density - self.bounds.log_stretch(z)

    def objective(self, target: Target, standard: Array) -> Array:
        """E[log target − log π] on these points."""
        z, density = self._spread(standard)
        return (self.weights * (target.over(z) - density).mean(-1)).sum()

    def origin(self) -> Array:
        """The argument of `moved` that changes nothing."""
        size, dim = self.means.shape
        return jnp.zeros((size, dim + 1, dim + 1), self.means.dtype)

    def moved(self, step: Array) -> Self:
        """A neighbour, in coordinates where KL from this one is about |step|²/2."""
        step = step / jnp.sqrt(self.weights + 1e-4)[:, None, None]
        logits, shift, shape = step[:, 0, 0], step[:, 1:, :1], step[:, 1:, 1:]
        identity = jnp.eye(shape.shape[-1], dtype=shape.dtype)
        stretch = jnp.tril(shape, -1) + identity * _positive(shape * 0.5**0.5)
        return dataclasses.replace(
            self,
            log_weights=log_softmax(self.log_weights + logits),
            means=self.means + times(self.factors, shift)[..., 0],
            factors=times(self.factors, stretch),
        )

    def blur(self) -> tuple[Array, Array]:
        """The rounding of an action in standard deviations, due to position and due to shape."""
        sharp = jnp.abs(inverse(self.factors)) * jnp.finfo(self.means.dtype).eps
        sharp = sharp * jnp.sqrt(self.weights)[:, None, None]
        position = times(sharp, jnp.abs(self.means)[..., None])
        return position.max(), times(sharp, jnp.abs(self.factors)).max()


@record
class Flat:
    """The uniform distribution on a box, as fitted for `softdp.Uniform`.

    The shapes leave out any leading batch axes, which come from `vmap`.
    """

    # With bounds these are angles, and an edge is their sine. The best edge is often the bound
    # itself, which is then a smooth optimum.
    _centre: Array
    _radius: Array
    bounds: Bounds | None

    @lenient
    def _edges(self) -> tuple[Array, Array]:
        a, b = self._centre - self._radius, self._centre + self._radius
        if self.bounds is not None:
            a, b = self.bounds.place(jnp.sin(a)), self.bounds.place(jnp.sin(b))
        return jnp.minimum(a, b), jnp.maximum(a, b)

    @property
    def low(self) -> Array:
        """The lower corner, `[D]`."""
        return self._edges()[0]

    @property
    def high(self) -> Array:
        """The upper corner, `[D]`."""
        return self._edges()[1]

    @property
    @lenient
    def mean(self) -> Array:
        """The centre of the box, `[D]`."""
        return (self.low + self.high) / 2

    @property
    @lenient
    def covariance(self) -> Array:
        """The diagonal covariance, `[D, D]`."""
        variance = (self.high - self.low) ** 2 / 12
        return variance[..., None] * jnp.eye(variance.shape[-1], dtype=variance.dtype)

    @lenient
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draw actions.

        Args:
            key: A JAX random key.
            shape: The number of draws, or their shape.

        Returns:
            Actions of shape `[*shape, *batch, D]`.
        """
        low, high = self._edges()
        unit = jax.random.uniform(key, (*_as_tuple(shape), *low.shape), low.dtype, -1, 1)
        return Bounds(low, high).place(unit)

    @lenient
    def log_prob(self, u: ArrayLike) -> Array:
        """Compute the log-density of actions.

        Args:
            u: Actions, `[..., D]`, whose leading axes broadcast against the batch.

        Returns:
            The `[...]` log-densities, which are −inf where an action cannot occur.
        """
        low, high = self._edges()
        return _inside(_action(u, low), low, high) - jnp.log(high - low).sum(-1)

    # What follows serves the fit; see `Normals`.

    def standard(self, unit: Array | None = None) -> Array:
        if unit is not None:
            return 2 * unit - 1
        dim = len(self._centre)
        return jnp.asarray(points.rule(dim, points.rule_size(dim), False), self._centre.dtype)

    def nodes(self, standard: Array) -> tuple[Array, Array, Array]:
        low, high = self._edges()
        ones = jnp.ones_like(standard[0])
        u = Bounds(low, high).place(standard.T)
        return u, ones / len(ones), -jnp.log(high - low).sum() * ones

    def objective(self, target: Target, standard: Array) -> Array:
        u, _, density = self.nodes(standard)
        return (target.over(u.T, free=False) - density).mean()

    def origin(self) -> Array:
        return jnp.zeros((2, *self._centre.shape), self._centre.dtype)

    def moved(self, step: Array) -> "Flat":
        centre = self._centre + self._radius * step[0] / 3**0.5
        return Flat(centre, self._radius * _positive(step[1] * 0.5**0.5), self.bounds)

    def blur(self) -> tuple[Array, Array]:
        position = (jnp.abs(self._centre) / self._radius).max() * 3**0.5
        return position * jnp.finfo(position.dtype).eps, jnp.zeros_like(position)


type Distribution = Normals | Flat


def _positive(x: Array) -> Array:
    """Like exp near 0, but a long step cannot overflow it."""
    return jnp.exp(jnp.arcsinh(x))


def _as_tuple(shape: Shape) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _action(u: ArrayLike, like: Array) -> Array:
    return jnp.asarray(shaped("u", u, like.shape[-1:]), like.dtype)


def _inside(u: Array, low: AnyArray, high: AnyArray) -> Array:
    """0 in the box, −inf outside it, and NaN for NaN."""
    return jnp.where((u < low) | (u > high), -jnp.inf, 0 * u).sum(-1)
