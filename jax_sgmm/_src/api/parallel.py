"""The checks of `parallel` against the mesh and a layer's arrays."""

import itertools
from collections.abc import Hashable

import jax

from jax_sgmm._src.core import collectives, meshes
from jax_sgmm._src.core.meshes import Axes
from jax_sgmm._src.core.parallel import Parallel, named_axes
from jax_sgmm._src.layers.layer import Layer, joins_halves
from jax_sgmm._src.layers.local import Projections
from jax_sgmm._src.layers.parallel import layout as layouts
from jax_sgmm._src.layers.parallel.layout import MeshLayout
from jax_sgmm._src.layers.row_function import RowFunction


def manual_devices(parallel: Parallel | None, field: str) -> int:
    """How many devices the caller's own `shard_map` spans with the axes of `field`."""
    return collectives.device_count(
        tuple(filter(collectives.is_bound, named_axes(parallel)[field] if parallel else ()))
    )


def worst_case_rows(parallel: Parallel | None, ids: jax.Array) -> int:
    """The most rows that a device can receive. Inside `shard_map`, `ids` is one device's share."""
    return ids.size * manual_devices(parallel, "experts") * manual_devices(parallel, "width")


def check_parallel(parallel: object, axis_name: Hashable | None, arrays: object) -> Parallel | None:
    """The layout that the user asked for, whose axes are those of the mesh of `arrays`."""
    if axis_name is not None:
        if parallel is not None:
            raise ValueError(
                "axis_name and parallel were both given; axis_name=a means "
                "parallel=Parallel(tokens=a, experts=a), so leave it out"
            )
        parallel = Parallel(tokens=axis_name, experts=axis_name)
        if not all(map(collectives.is_bound, named_axes(parallel)["tokens"])):
            raise ValueError(
                f"axis_name={axis_name!r} is not an axis of an enclosing shard_map; call moe_layer "
                "inside one, or leave axis_name out"
            )
    if parallel is None:
        return None
    if not isinstance(parallel, Parallel):
        raise TypeError(f"parallel must be a jax_sgmm.Parallel or None, but was {parallel!r}")
    leaves = [leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array)]
    found, mesh = meshes.mesh_of(leaves), parallel.mesh
    if mesh is not None and not found.empty and mesh.shape_tuple != found.shape_tuple:
        raise ValueError(
            f"parallel's mesh has the axes {dict(mesh.shape)}, but jax.set_mesh or the arguments "
            f"have {dict(found.shape)}; use one mesh"
        )
    layout = layouts.named_layout(parallel, leaves)
    for field, axes in named_axes(parallel).items():
        for axis in itertools.filterfalse(collectives.is_bound, axes):
            if axis not in layout.mesh.axis_names:
                raise ValueError(_unknown_axis(field, axis, layout.mesh.axis_names))
            if layout.manual:
                raise ValueError(
                    f"parallel's {field} names the axis {axis!r}, which the enclosing shard_map "
                    "leaves out; add it to that shard_map's axis_names"
                )
    return parallel


def _unknown_axis(field: str, axis: Hashable, names: tuple[Hashable, ...]) -> str:
    if names:
        return f"parallel's {field} names the axis {axis!r}, but the mesh has only {names}"
    return (
        f"parallel's {field} names the axis {axis!r}, but no mesh is in sight: tracing sees "
        "neither `with mesh:` nor in_shardings. Use jax.set_mesh(mesh), or Parallel(mesh=mesh)"
    )


def check_divides(layout: MeshLayout, field: str, axes: Axes, what: str, size: int) -> None:
    """Refuse a `field` of `parallel` whose `axes` cannot split `size` evenly."""
    if size % (count := layout.shard_count(axes)):
        raise ValueError(
            f"parallel's {field} splits the {what} over the {count} devices of {axes}, which "
            f"do not divide {size}; use other axes, or pad that dimension"
        )


def check_tokens(parallel: Parallel, layout: MeshLayout, name: str, array: jax.Array) -> None:
    """Refuse a split of the tokens that does not fit the leading dimensions of `array`."""
    if any(layout.tokens[array.ndim - 1 :]):
        raise ValueError(
            f"parallel's tokens is {parallel.tokens}, but may split only the {array.ndim - 1} "
            f"leading dimensions of {name}, which has shape {array.shape}"
        )
    for axes, size in zip(layout.tokens, array.shape, strict=False):
        check_divides(layout, "tokens", axes, "tokens", size)


def check_layout(
    parallel: Parallel,
    layer: Layer,
    function: RowFunction | None,
    x: jax.Array,
    projections: Projections,
) -> None:
    """Refuse a layout that cannot work for these arrays."""
    layout, fsdp = layouts.named_layout(parallel, (x, projections)), named_axes(parallel)["fsdp"]
    up, down = projections = layouts.without_w_quantized(projections)
    check_tokens(parallel, layout, "x", x)
    sizes = [
        ("experts", layout.experts, "experts G", up[0].shape[0]),
        ("width", layout.width, "width I", down[0].shape[1]),
        ("fsdp", fsdp, "H of w_in", up[0].shape[1]),
        ("fsdp", fsdp, "H of w_out", down[0].shape[2]),
    ]
    for field, axes, what, size in sizes:
        check_divides(layout, field, axes, what, size)
    if layout.width:
        _check_width(layer, function, layout, projections)
    splits = [*((w, (fsdp, ())) for w in up), (down[0], ((), fsdp))]
    if manual_devices(parallel, "fsdp") > 1 and any(
        layouts.cuts_blocks(layout, *split) for split in splits
    ):
        raise ValueError(
            "parallel's fsdp leaves each device a part of a block of a Quantized weight; make each "
            "shard of H a multiple of the block, or pass the weights unquantized"
        )


def _check_width(
    layer: Layer,
    function: RowFunction | None,
    layout: MeshLayout,
    projections: Projections,
) -> None:
    if function is not None:
        raise ValueError(
            "parallel's width splits the rows that activation needs whole; name a built-in "
            "activation, or leave width out"
        )
    if joins_halves(layer, projections[0]) and layout.manual:
        raise ValueError(
            "parallel's width splits w_in, and a shard of a joined weight does not hold both "
            "halves; inside shard_map pass w_in=(gate, up)"
        )
    if not layouts.width_fits(layer, layout, projections):
        raise ValueError(
            f"parallel's width splits I = {projections[1][0].shape[1]} over "
            f"{layout.shard_count(layout.width)} devices, which cuts the blocks of a Quantized "
            "weight; use fewer devices for width, or pass the weights unquantized"
        )
