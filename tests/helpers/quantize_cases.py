"""One call of `quantize` or `quantize_grad`: its inputs, and its comparison with the oracle."""

from typing import NamedTuple

import inputs
import ml_dtypes
import numpy as np
import oracle
from checks import assert_equal, check_each
from oracle import E4M3, E5M2, F32, F64

from jax_sgmm import ClampedSwiGLU, quantize, quantize_grad

FORMATS = [(recipe, None) for recipe in oracle.FP4_RECIPES] + [
    (recipe, element) for recipe in oracle.FP8_RECIPES for element in (E4M3, E5M2)
]
FUSIONS = ("value", "gradient", "gradient+dbias")
AXES = ((-1,), (-2,), (-1, -2))
TILE = 128
FEW_ULP = 2.0**-20


class Case(NamedTuple):
    recipe: str
    element: np.dtype | None = None
    axes: tuple = (-1, -2)
    fusion: str = "value"
    activation: str | oracle.Clamp | None = None
    dtype: np.dtype = F32

    @property
    def input_kind(self):
        """Cases of one kind can share their inputs."""
        return self.dtype.name, self.activation is not None, oracle.is_gated(self.activation)

    def format(self, stack):
        choose = oracle.value_format if self.fusion == "value" else oracle.gradient_format
        return choose(self.recipe, self.element, stack=stack)

    def call(self, x, dy, sizes):
        """A tuple of quantized results, and the bias gradient or None."""
        clamped = isinstance(self.activation, oracle.Clamp)
        activation = ClampedSwiGLU(*self.activation) if clamped else self.activation
        axis = self.axes if len(self.axes) > 1 else self.axes[0]
        options = {"axis": axis, "activation": activation, "dtype": self.element}
        if self.fusion == "value":
            results, dbias = quantize(x, self.recipe, sizes, **options), None
        else:
            options |= {"x": None if activation is None else x, "dbias": "dbias" in self.fusion}
            results, dbias = quantize_grad(dy, self.recipe, sizes, **options)
        return (results if len(self.axes) > 1 else (results,)), dbias

    def exact_value(self, x, dy):
        if self.fusion == "value":
            return oracle.activate(self.activation, x)
        return oracle.activation_gradient(self.activation, x, dy)


def make_inputs(rng, case, shape, sizes):
    """`x` and `dy`, where `shape` is that of `dy`. Dead rows hold NaN."""
    x_shape = (*shape[:-1], shape[-1] * (2 if oracle.is_gated(case.activation) else 1))
    if case.activation is None:
        x = inputs.varied(rng, x_shape, case.dtype, octaves=6)
    else:  # where the activations bend, and on both sides of the clamp
        x = np.clip(inputs.varied(rng, x_shape), -8, 8).astype(case.dtype)
    dy = inputs.varied(rng, shape, case.dtype, octaves=4)
    if sizes is None:
        return x, dy
    spans = oracle.group_rows(sizes, shape[0])
    return inputs.poisoned(x, spans), inputs.poisoned(dy, spans)


def _untile(tiled, span, group, width):
    """One group's columns from the private layout of a matrix quantized along its ragged axis."""
    first = span.start // TILE + group
    count = -(-(span.stop - span.start) // width)
    tiles = tiled[first : first - (span.start - span.stop) // TILE]
    return tiles.swapaxes(0, 1).reshape(tiled.shape[1], -1)[:, :count]


def split_groups(result, axis, spans, form):
    """A result as the oracle's `Blocks`, one for each group."""
    data, scale, group_scale = (
        None if part is None else np.asarray(part).astype(F32)
        for part in (result.data, result.scale, result.group_scale)
    )
    if len(result.shape) == 2 and spans is None:
        return [oracle.Blocks(data, scale, group_scale, form.block)]

    def part(array, group, width):
        if spans is None or width is None:
            return array[group if spans is None or axis == -2 else spans[group]]
        return array[spans[group]] if axis == -1 else _untile(array, spans[group], group, width)

    return [
        oracle.Blocks(
            part(data, group, 1),
            None if scale is None else part(scale, group, form.block[1]),
            None if group_scale is None else group_scale[group],
            form.block,
        )
        for group in range(len(data) if spans is None else len(spans))
    ]


def _assert_exact(actual, values, form):
    expected = oracle.quantize_group(values, form)
    for name in ("group_scale", "scale", "data"):
        if getattr(expected, name) is not None:
            assert_equal(getattr(actual, name), getattr(expected, name), name)


def _step(values, element):
    info = ml_dtypes.finfo(element)
    return np.exp2(np.floor(np.log2(np.maximum(np.abs(values), 2.0**info.minexp))) - info.nmant)


def _assert_scales_near(actual, exact, slack, dtype, form):
    """Each scale follows from some values within `slack` of the exact ones."""
    low, high = (
        oracle.scales(oracle.rounded(np.maximum(np.abs(exact) + change, 0), dtype), form)
        for change in (-slack, slack)
    )
    if actual.group_scale is not None:
        assert low[1] <= actual.group_scale <= high[1], "group_scale"
    if form.recipe == "nvfp4":  # a quotient of two such values, so either bound may be the larger
        error = np.abs(actual.scale - high[0])
        assert (error <= _step(np.maximum(actual.scale, high[0]), E4M3)).all(), "scale"
    elif actual.scale is not None:
        assert ((low[0] <= actual.scale) & (actual.scale <= high[0])).all(), "scale"


@np.errstate(over="ignore")
def _count_misrounded(actual, exact, slack, dtype, form):
    """How many elements differ, given the result's own scales. None is off by over one step."""
    multiplier = oracle.multipliers(actual.scale, actual.group_scale, form, exact.shape)
    expected = oracle.saturate(oracle.rounded(exact, dtype).astype(F32) * multiplier, form.element)
    differs = actual.data != expected
    got, wanted = actual.data[differs], expected[differs]
    allowed = _step(np.maximum(np.abs(got), np.abs(wanted)), form.element)
    assert (np.abs(got - wanted) <= allowed + (slack * multiplier)[differs]).all(), "data"
    return differs.sum()


def _assert_format(result, shape, form):
    assert result.shape == shape
    assert result.data.dtype == form.element
    scale_dtype = None if result.scale is None else result.scale.dtype.name
    assert scale_dtype == (form.block and oracle.SCALE_DTYPE[form.recipe].name)
    assert (result.group_scale is not None) == (form.recipe in ("tensorwise", "nvfp4"))


def _assert_dead_rows_are_zero(result, spans):
    dead = ~inputs.live_rows(spans, len(result.data))
    assert_equal(result.data[dead], 0, "data of dead rows")
    assert result.scale is None or np.isfinite(result.scale[dead].astype(F32)).all()


def _members(array, spans):
    if spans is not None:
        return [array[span] for span in spans]
    return list(array) if array.ndim == 3 else [array]


def _check_axis(case, result, axis, exact, slack, spans):
    form = case.format(stack=exact.ndim == 3)
    _assert_format(result, exact.shape, form)
    if spans is not None and axis == -1:
        _assert_dead_rows_are_zero(result, spans)
    groups = split_groups(result, axis, spans, form)
    misrounded = 0
    for actual, *pair in zip(groups, _members(exact, spans), _members(slack, spans), strict=True):
        values, room = (array.T if axis == -2 else array for array in pair)
        if case.activation is None:
            _assert_exact(actual, values, form)
        else:
            _assert_scales_near(actual, values, room, case.dtype, form)
            misrounded += _count_misrounded(actual, values, room, case.dtype, form)
    assert misrounded <= max(1, sum(group.data.size for group in groups) // 1000)


def _check_dbias(dbias, exact, slack, spans):
    expected = np.stack([member.sum(axis=0) for member in _members(exact, spans)])
    room = [member.sum(axis=0) for member in _members(slack + FEW_ULP * np.abs(exact), spans)]
    assert (dbias.shape, dbias.dtype) == (expected.shape, F32)
    assert (np.abs(dbias - expected) <= np.stack(room)).all(), "dbias"


def check(case, result, x, dy, sizes):
    quantized, dbias = result
    spans = None if sizes is None else oracle.group_rows(sizes, len(x))
    exact = case.exact_value(x, dy)
    slack = FEW_ULP * np.abs(exact)
    if case.activation is not None:  # where f or f' is steep, a few ulp of x weigh more
        slack += np.abs(case.exact_value(x.astype(F64) * (1 + 2 * FEW_ULP), dy) - exact)
    for axis, one in zip(case.axes, quantized, strict=True):
        _check_axis(case, one, axis, exact, slack, spans)
    assert (dbias is not None) == ("dbias" in case.fusion)
    if dbias is not None:
        _check_dbias(dbias, exact, slack, spans)


def run_and_check(platform, rng, cases, shape, sizes=None):
    """Run a batch of cases as one program."""
    kinds = {case.input_kind: case for case in cases}
    data = {kind: make_inputs(rng, case, shape, sizes) for kind, case in kinds.items()}

    def run(data, sizes):
        return [case.call(*data[case.input_kind], sizes) for case in cases]

    results = platform.run(run, data, sizes, launches=["quantize"])
    check_each(cases, results, lambda case, got: check(case, got, *data[case.input_kind], sizes))
