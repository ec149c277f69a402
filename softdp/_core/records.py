"""A record is a frozen dataclass that JAX treats as a pytree."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field of a `record` that is part of the compiled program, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def record[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
