"""The documented formulas in NumPy, one group at a time, sharing no code with the library.

JAX would not do as a reference: it flushes subnormals and may delete a cast there and back.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E2M1, E8M0 = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e8m0fnu)
INT4 = np.dtype(ml_dtypes.int4)

LARGEST = {E4M3: np.float32(448), E5M2: np.float32(57344), E2M1: np.float32(6), INT4: np.float32(7)}
FLOAT_MAX = np.finfo(np.float32).max
ONE = np.float32(1)

FP8_RECIPES = ("blockwise", "rowwise", "tensorwise", "mxfp8")
FP4_RECIPES = ("mxfp4", "nvfp4")
RECIPES = FP8_RECIPES + FP4_RECIPES
BLOCK_WIDTH = {"blockwise": 128, "rowwise": None, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
SCALE_DTYPE = {"blockwise": F32, "rowwise": F32, "mxfp8": E8M0, "mxfp4": E8M0, "nvfp4": E4M3}

GATED = {"geglu": "gelu", "qgeglu": "qgelu", "swiglu": "silu", "reglu": "relu", "sreglu": "srelu"}
ACTIVATIONS = (*GATED.values(), *GATED, "clamped_swiglu")


class Format(NamedTuple):
    recipe: str
    element: np.dtype
    block: tuple | None


def value_format(recipe, element=None, *, stack=False):
    if recipe is None:
        return None
    height = 128 if stack and recipe == "blockwise" else 1
    block = None if recipe == "tensorwise" else (height, BLOCK_WIDTH[recipe])
    return Format(recipe, E2M1 if recipe in FP4_RECIPES else element or E4M3, block)


def backward_recipe(recipe):
    return "mxfp8" if recipe in FP4_RECIPES else recipe


def gradient_format(recipe, element=None, *, stack=False):
    default = E5M2 if recipe == "tensorwise" else E4M3
    return value_format(backward_recipe(recipe), element or default, stack=stack)


def group_rows(sizes, rows, offset=0, count=None):
    """The slice of rows that each of `count` weights serves."""
    spans, start = [], 0
    for size in np.asarray(sizes).tolist():
        spans.append(slice(start, start := min(start + max(size, 0), rows)))
    served = range(int(offset), int(offset) + (len(spans) if count is None else count))
    return [spans[group] if 0 <= group < len(spans) else slice(0, 0) for group in served]


class Blocks(NamedTuple):
    """One group, quantized along its last axis. Its parts are held in float32."""

    data: np.ndarray
    scale: np.ndarray | None
    group_scale: np.ndarray | None
    block: tuple | None

    @property
    def value(self):
        scale = 1.0 if self.scale is None else expand(self.scale, self.block, self.data.shape)
        group_scale = 1.0 if self.group_scale is None else self.group_scale
        return self.data.astype(F64) * scale * group_scale


def expand(scale, block, shape):
    rows, columns = np.arange(shape[-2]), np.arange(shape[-1])
    return scale[..., rows // block[0], :][..., columns // (block[1] or max(shape[-1], 1))]


def saturate(values, element):
    return np.clip(values, -LARGEST[element], LARGEST[element]).astype(element).astype(F32)


def _block_maxima(magnitudes, block):
    if block[1] is None:
        return magnitudes.max(axis=1, initial=0, keepdims=True)
    for axis, extent in enumerate(block):
        if extent > 1:
            starts = np.arange(0, magnitudes.shape[axis], extent)
            magnitudes = np.maximum.reduceat(magnitudes, starts, axis=axis)
    return magnitudes


def _single_level_scale(amax, recipe, element):
    t = amax * (ONE / LARGEST[element])
    if recipe in ("rowwise", "tensorwise"):
        scale = np.maximum(t, np.float32(2.0**-126))
    else:
        lowest = -126 if recipe == "blockwise" else -127
        scale = np.exp2(np.clip(np.ceil(np.log2(t.astype(F64))), lowest, 127)).astype(F32)
    return np.where(np.isfinite(amax), scale, np.float32(np.nan))


@np.errstate(all="ignore")
def scales(values, form):
    """A group's block scales and its own scale, in float32; a recipe may lack either."""
    magnitudes = np.abs(values.astype(F32))
    largest = magnitudes.max(initial=0)
    if form.recipe == "tensorwise":
        return None, _single_level_scale(largest, form.recipe, form.element)
    amax = _block_maxima(magnitudes, form.block)
    if form.recipe != "nvfp4":
        return _single_level_scale(amax, form.recipe, form.element), None
    encode = np.minimum(np.float32(2688) / largest, FLOAT_MAX) if largest else ONE
    decode = ONE / encode if np.isfinite(largest) else np.float32(np.nan)
    return saturate(amax * (encode * (ONE / np.float32(6))), E4M3), decode


@np.errstate(all="ignore")
def multipliers(scale, group_scale, form, shape):
    if scale is None:
        return ONE / group_scale
    total = scale if group_scale is None else scale * group_scale
    return expand(np.minimum(ONE / total, FLOAT_MAX), form.block, shape)


@np.errstate(all="ignore")
def quantize_group(values, form):
    scale, group_scale = scales(values, form)
    scaled = values.astype(F32) * multipliers(scale, group_scale, form, values.shape)
    return Blocks(saturate(scaled, form.element), scale, group_scale, form.block)


def seen_along(axis, matrix, form):
    """What a product that contracts `axis` sees of one group. No format means no rounding."""
    if form is None:
        return matrix.astype(F64)
    return (
        quantize_group(matrix.T, form).value.T if axis == 0 else quantize_group(matrix, form).value
    )


class Clamp(NamedTuple):
    limit: float = 7.0
    alpha: float = 1.702
    offset: float = 1.0


def is_gated(activation):
    return activation is not None and activation not in GATED.values()


def _sigmoid(z):
    return 1 / (1 + np.exp(-z))


def _function(name, x):
    """f(x) and f'(x)."""
    if name == "relu":
        return np.maximum(x, 0), (x > 0).astype(F64)
    if name == "srelu":
        return np.maximum(x, 0) ** 2, 2 * np.maximum(x, 0)
    if name == "gelu":
        c = 2 * np.sqrt(2 / np.pi)
        return _weighted(x, c * (x + 0.044715 * x**3), c * (1 + 3 * 0.044715 * x**2))
    alpha = {"qgelu": 1.702, "silu": 1.0}[name]
    return _weighted(x, alpha * x, alpha)


def _weighted(x, z, dz):
    return x * _sigmoid(z), _sigmoid(z) + x * _sigmoid(z) * _sigmoid(-z) * dz


@np.errstate(all="ignore")
def _value_and_slopes(activation, x):
    x = x.astype(F64)
    if activation is None:
        return x, [1.0]
    if not is_gated(activation):
        value, slope = _function(activation, x)
        return value, [slope]
    p, q = np.split(x, 2, axis=-1)
    if activation in GATED:
        value, slope = _function(GATED[activation], p)
        return value * q, [slope * q, value]
    clamp = Clamp() if activation == "clamped_swiglu" else activation
    gate, up = np.minimum(p, clamp.limit), np.clip(q, -clamp.limit, clamp.limit) + clamp.offset
    value, slope = _weighted(gate, clamp.alpha * gate, clamp.alpha)
    return value * up, [slope * up * (p <= clamp.limit), value * (np.abs(q) <= clamp.limit)]


def activate(activation, x):
    return _value_and_slopes(activation, x)[0]


@np.errstate(all="ignore")
def activation_gradient(activation, x, dy):
    slopes = _value_and_slopes(activation, x)[1]
    return np.concatenate([dy.astype(F64) * slope for slope in slopes], axis=-1)


@np.errstate(all="ignore")
def rounded(values, dtype):
    """`values` after the float32 arithmetic and the one rounding that lead to `dtype`."""
    return values if dtype == F64 else values.astype(F32).astype(dtype)


def dense(
    x, w, spans, *, bias=None, activation=None, recipe=None, frozen=False, lora_a=None, lora_b=None
):
    """`activation(x @ w[g] + bias[g])`, and a function from `dy` to the gradients, by name.

    A `frozen` weight is the value of one that is already quantized, and is used as it is. A tuple
    has a recipe for each of forward, dgrad and wgrad. An adapter's factors are used in the dtype
    of `x`, on rows as the recipe rounded them.
    """
    if not (adapted := lora_a is not None):
        lora_a, lora_b = np.zeros((*w.shape[:2], 0)), np.zeros((len(w), 0, w.shape[2]))
    a, b = (factor.astype(x.dtype).astype(F64) for factor in (lora_a, lora_b))
    recipe, dgrad, wgrad = recipe if isinstance(recipe, tuple) else (recipe,) * 3
    tokens, weights = value_format(recipe), value_format(None if frozen else recipe, stack=True)
    z, u = np.zeros((len(x), w.shape[2])), np.zeros((len(x), a.shape[2]))
    for g, rows in enumerate(spans):
        seen = seen_along(1, x[rows], tokens)
        u[rows] = rounded(seen @ a[g], x.dtype)
        z[rows] = seen @ seen_along(0, w[g], weights) + u[rows] @ b[g]
        z[rows] += 0 if bias is None else bias[g].astype(F64)
    z = z if activation is None else rounded(z, x.dtype)

    def backward(dy):
        tokens, gradients = value_format(backward_recipe(wgrad)), gradient_format(wgrad)
        weights = value_format(None if frozen else backward_recipe(dgrad), stack=True)
        dx, dw, dbias = np.zeros(x.shape), np.zeros(w.shape), np.zeros((len(w), w.shape[2]))
        da, db = np.zeros(a.shape), np.zeros(b.shape)
        for g, rows in enumerate(spans):
            dz = activation_gradient(activation, z[rows], dy[rows])
            dbias[g] = dz.sum(axis=0)
            dz = dz if activation is None else rounded(dz, x.dtype)
            dz_rows = seen_along(1, dz, gradient_format(dgrad))
            du = rounded(dz_rows @ b[g].T, x.dtype).astype(F64)
            dx[rows] = dz_rows @ seen_along(1, w[g], weights).T + du @ a[g].T
            x_columns, dz_columns = seen_along(0, x[rows], tokens), seen_along(0, dz, gradients)
            dw[g], da[g], db[g] = x_columns.T @ dz_columns, x_columns.T @ du, u[rows].T @ dz_columns
        return {"x": dx, "w": dw, "bias": dbias} | ({"lora_a": da, "lora_b": db} if adapted else {})

    return activate(activation, z), backward


def mlp(x, w_in, w_out, spans, *, b_in=None, b_out=None, activation="swiglu", **options):
    """Two dense layers, and their gradients as `dense` gives them."""
    factors = ("lora_a", "lora_b")
    up, down = ({f: options.pop(f"{f}_{side}", None) for f in factors} for side in ("in", "out"))
    hidden, first = dense(x, w_in, spans, bias=b_in, activation=activation, **up, **options)
    y, second = dense(rounded(hidden, x.dtype), w_out, spans, bias=b_out, **down, **options)

    def backward(dy):
        outer = second(dy)
        inner = first(rounded(outer["x"], x.dtype))
        weights = {"w_in": inner["w"], "w_out": outer["w"]}
        if up["lora_a"] is not None:
            weights |= {f"{name}_in": inner[name] for name in factors}
        if down["lora_a"] is not None:
            weights |= {f"{name}_out": outer[name] for name in factors}
        return {"x": inner["x"], "b_in": inner["bias"], "b_out": outer["bias"], **weights}

    return y, backward


def layer(x, expert_ids, gates, w_in, w_out, **options):
    """The dropless layer and its gradients, as `dense` gives them."""
    routes = [np.nonzero(expert_ids == expert) for expert in range(len(w_in))]
    token, choice = (np.concatenate(part) for part in zip(*routes, strict=True))
    spans = group_rows([len(tokens) for tokens, _ in routes], len(token))
    outputs, mlp_backward = mlp(x[token], w_in, w_out, spans, **options)
    weight = gates[token, choice, None].astype(F64)
    y = np.zeros(x.shape)
    np.add.at(y, token, weight * outputs)

    def backward(dy):
        gradients = mlp_backward(rounded(weight * dy[token].astype(F64), x.dtype))
        dx, d_gates = np.zeros(x.shape), np.zeros(gates.shape)
        np.add.at(dx, token, gradients["x"])
        d_gates[token, choice] = (outputs * dy[token].astype(F64)).sum(axis=1)
        return gradients | {"x": dx, "gates": d_gates}

    return y, backward
