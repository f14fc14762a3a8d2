"""The layer of a model's folder for which experts or their adapters are written."""

import math

from jax_sgmm._src.core import checks
from jax_sgmm.interop.experts import Experts, weights_of
from jax_sgmm.interop.loading import load
from jax_sgmm.interop.loading.files import Source
from jax_sgmm.interop.loading.forms import Form
from jax_sgmm.interop.loading.names import Fields

_ELEMENTS_PER_ENTRY = {"plain": 1, "fp8": 1, "mxfp4": 2, "nvfp4": 2, "int4": 8}


def find_target(
    argument: str, experts: Experts, folder: Source, layer: int, prefix: str | None
) -> tuple[load.FoundLayer, load.StoredForms]:
    """The layer and its forms, if it has the shapes of `experts`. No weight is read."""
    found = load.find_layer(folder, layer, prefix, needs_family=False)
    stored = load.checked_forms(found, load.projections_of(found), None)
    *inner, down = (_shape(form, fields) for form, fields in stored.values())
    count, width, hidden = down
    outputs = sum(shape[2] for shape in inner)

    half = (count, hidden, width)
    expected = {"w_in": (count, hidden, outputs), "gate": half, "up": half, "w_out": down}
    weights, why = weights_of(experts), f"like the experts under {found.block.name}"
    if "gate" in weights and outputs == width:
        raise ValueError(f"{argument}.w_in is a pair (gate, up), but must have no gate, {why}")
    for name, weight in weights.items():
        field = "w_out" if name == "w_out" else "w_in"
        checks.check_shape(f"{argument}.{field}", weight.shape, expected[name], why)
    return found, stored


def _shape(form: Form, fields: Fields) -> tuple[int, int, int]:
    """G, K and N of a stored projection."""
    count, rows, *rest = fields["weight"].shape
    columns = math.prod(rest) * _ELEMENTS_PER_ENTRY[form.kind]
    return (count, rows, columns) if form.k_first else (count, columns, rows)
