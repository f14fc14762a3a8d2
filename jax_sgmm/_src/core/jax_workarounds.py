"""What leans on the internals or the faults of some versions of JAX, and when each can go."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, Primitive
from jax.sharding import AbstractMesh, Mesh

NO_MESH = AbstractMesh((), ())


def is_high(array_type: object) -> bool:
    """Whether a type is one that JAX 0.12 must lower to others first, as an `unreduced` one is.

    The default can go once 0.12 is the oldest JAX.
    """
    return getattr(array_type, "is_high", False)


def define_high_lowering(primitive: Primitive, is_needed: Callable, lower: Callable) -> None:
    """Have JAX 0.12 call `lower` in place of a primitive whose types are `is_high`.

    It can go when JAX has a public way to say so, which 0.12.2 has not.
    """
    vars(primitive).update(is_high=is_needed, to_lojax=lower)


def before_4bit_bitcast(array: jax.Array) -> jax.Array:
    """`array`, hidden from constant folding that garbles 4-bit elements. Fixed in JAX 0.11."""
    return jax.lax.optimization_barrier(array) if jax.__version_info__ < (0, 11) else array


def batch_axes(mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    """The Explicit axes that split the batch of an enclosing `vmap`.

    They are those that a `shard_map` does not take. Up to 0.12.2 nothing public tells them.
    """
    if not mesh.explicit_axes or mesh.manual_axes:
        return ()
    taken: list[str] = []

    def look() -> None:
        taken.extend(jax.sharding.get_abstract_mesh().manual_axes)

    # With every axis in a batch, `shard_map` refuses to run.
    with contextlib.suppress(ValueError):
        jax.eval_shape(jax.shard_map(look, mesh=mesh, in_specs=(), out_specs=None))
    return tuple(axis for axis in mesh.explicit_axes if axis not in taken)


@functools.cache
def device_request() -> ClosedJaxpr:
    """A jaxpr that is never run, for primitives to carry as a parameter.

    `custom_partitioning` needs the devices while it is lowered. Up to 0.12.2, JAX supplies them
    only if it finds such a call in the program. Ours appear too late, during lowering itself.
    """
    with jax.sharding.use_abstract_mesh(NO_MESH):
        identity = custom_partitioning(lambda x: x)
        identity.def_partition(None, sharding_rule="i -> i")
        return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), jnp.int32))
