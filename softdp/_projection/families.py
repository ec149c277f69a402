"""Each family says how its fit starts from the modes that were found."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from softdp._core.checks import count
from softdp._core.loops import when
from softdp._projection import points
from softdp._projection.distributions import Distribution, Flat, Normals
from softdp._projection.points import inverse, times
from softdp._projection.scan import POINTS
from softdp._projection.target import Target

SPARE_MODES = 5  # kept beyond a family's components, since they count towards log Z
LEAST_LOG_WEIGHT = -10  # a lighter mode gains less from a component than a heavy one's shape does
SHARED_SHRINK = 0.4  # components that share a mode start apart, so each starts narrower
COVER_SHARE = 0.1  # of the weight, so that sampling also reaches between the modes


@dataclasses.dataclass(frozen=True)
class Family:
    """Policies over actions with `dim` entries."""

    dim: int

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, count(field.name, getattr(self, field.name)))

    @property
    def starts(self) -> int:
        """The default for the `starts` of `project`. It is small where a scan adds others."""
        return 8 if self.dim in POINTS else 32 * min(self.dim, 8)

    @property
    def room(self) -> int:
        """How many modes the search keeps."""
        return 1 + SPARE_MODES

    def around(self, peak: Normals) -> Distribution:
        """The member that resembles one Gaussian."""
        return peak

    def options(self, modes: Normals, target: Target) -> tuple[Distribution, jax.Array]:
        """The members that sit on one mode or cover them all, stacked, and their objectives.

        Repeats score −inf. A lone mode needs no score, and gets 0.
        """

        def option(mean: jax.Array, factor: jax.Array) -> Distribution:
            return self.around(Normals(0 * mean[:1], mean[None], factor[None], modes.bounds))

        def scored(_: jax.Array) -> jax.Array:
            scores = jax.vmap(lambda one: one.objective(target, one.standard()))(members)
            return jnp.where(jnp.isnan(scores), -jnp.inf, scores)

        every = with_cover(modes)
        members = jax.vmap(option)(every.means, every.factors)
        several = modes.log_weights[1] > -jnp.inf
        scores = when(several, scored, jnp.zeros_like(every.log_weights))
        real = (every.log_weights > -jnp.inf) & (several | (np.arange(len(scores)) == 0))
        return members, jnp.where(real, scores, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class Gaussian(Family):
    """The family of Gaussians with full covariance, for `project`.

    A fit settles on the heaviest mode, or covers several that lie close together. Its
    `distribution` is a mixture with one component.

    Args:
        dim: The number of entries of an action.

    Example:
        >>> import softdp
        >>> family = softdp.Gaussian(4)
        >>> print(family, family.starts)  # `project` searches for modes from this many points
        Gaussian(dim=4) 128
    """


@dataclasses.dataclass(frozen=True)
class Uniform(Family):
    """The family of uniform distributions on boxes whose sides follow the axes, for `project`.

    The `distribution` of a fit has the corners `low` and `high`.

    Args:
        dim: The number of entries of an action.

    Example:
        >>> import softdp
        >>> family = softdp.Uniform(2)  # rectangles
        >>> print(family.dim, family == softdp.Uniform(2))  # equal families share compiled code
        2 True
    """

    def around(self, peak: Normals) -> Distribution:
        centre = peak.means[0]
        radius = 3**0.5 / jnp.linalg.norm(inverse(peak.factors[0]), axis=0)
        if peak.bounds is None:
            return Flat(centre, radius, None)
        low, high = peak.bounds.angle(centre - radius), peak.bounds.angle(centre + radius)
        return Flat((low + high) / 2, (high - low) / 2, peak.bounds)


@dataclasses.dataclass(frozen=True)
class GaussianMixture(Family):
    """The family of mixtures of Gaussians, each with full covariance, for `project`.

    The heaviest modes get one component each. Spare components share a mode, to fit its shape.

    Args:
        dim: The number of entries of an action.
        components: The number of Gaussians.

    Example:
        >>> import softdp
        >>> family = softdp.GaussianMixture(dim=4, components=3)
        >>> print(family.starts)  # it needs every mode, so `project` searches from more points
        3072
    """

    components: int

    @property
    def starts(self) -> int:
        """The default for the `starts` of `project`, which grows with the components."""
        return self.components * (64 if self.dim == 1 else 1024)

    @property
    def room(self) -> int:
        return self.components + SPARE_MODES

    def options(self, modes: Normals, target: Target) -> tuple[Distribution, jax.Array]:
        """One component per mode, heaviest first. Spare ones share a mode, to fit its shape."""
        size = self.components
        if size == 1:
            return super().options(modes, target)
        found = jnp.clip((modes.log_weights > LEAST_LOG_WEIGHT).sum(), 1, size)
        owner = jnp.arange(size) % found
        same = (owner[:, None] == owner).astype(modes.means.dtype)
        sharing = same.sum(1)
        offsets = jnp.asarray(points.rule(self.dim, 8 * self.dim * size, True).T[:size], same.dtype)
        offsets = (offsets - times(same, offsets) / sharing[:, None]) * (1 / self.dim**0.5)
        factors = modes.factors[owner]
        start = Normals(
            jax.nn.log_softmax(modes.log_weights[owner] - jnp.log(sharing)),
            modes.means[owner] + times(factors, offsets[..., None])[..., 0],
            factors * jnp.where(sharing > 1, 1 - SHARED_SHRINK / self.dim, 1)[:, None, None],
            modes.bounds,
        )
        return jax.tree.map(lambda x: x[None], start), jnp.zeros(1, same.dtype)


def with_cover(modes: Normals) -> Normals:
    """The modes, and one more Gaussian with their joint mean and covariance."""
    frame = modes.factors[0]  # in which the covariance is well conditioned
    white = inverse(frame)
    offsets = times(white, (modes.means - modes.means[0])[..., None])[..., 0]
    spread = Normals(modes.log_weights, offsets, times(white, modes.factors), None).covariance
    spread += jnp.diag(jnp.diag(spread)) * 8 * jnp.finfo(spread.dtype).eps
    factor = times(frame, jnp.linalg.cholesky(spread))
    return joined(
        modes, Normals(0 * spread[0, :1], modes.mean[None], factor[None], None), COVER_SHARE
    )


def joined(first: Normals, second: Normals, share: float) -> Normals:
    """The mixture that gives `second` this share of the weight."""
    weights = [
        first.log_weights + float(np.log1p(-share)),
        second.log_weights + float(np.log(share)),
    ]
    return Normals(
        jnp.concatenate(weights),
        jnp.concatenate([first.means, second.means]),
        jnp.concatenate([first.factors, second.factors]),
        first.bounds,
    )
