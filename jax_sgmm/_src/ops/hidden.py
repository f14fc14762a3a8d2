"""The backward pass between a layer's two projections."""

import functools

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.activations import HALVES, Activation
from jax_sgmm._src.core.routes import at_choices, at_rows
from jax_sgmm._src.core.specs import (
    HiddenInputs,
    HiddenResult,
    HiddenSpec,
    ProjectionInputs,
    ProjectionSpec,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.ops.projection import project
from jax_sgmm._src.ops.quantizer import quantize_forms
from jax_sgmm._src.transforms.composite import composite


def hidden_gradient(inputs: HiddenInputs, spec: HiddenSpec) -> HiddenResult:
    """Recompute the hidden rows h, and take `dh` back through their gates and the activation.

    `dh` is the gradient that a row would get with a gate of 1. So its gate's gradient is `h . dh`,
    and no expert's output is needed for it.
    """
    unfused = functools.partial(_ungated if inputs.gates is None else _gated, spec=spec)
    kernels = functools.partial(cuda.hidden_gradient, spec=spec)
    return composite("hidden_gradient", unfused, inputs, kernels=kernels)


def dgrad_through_hidden(
    dgrad: ProjectionInputs, dgrad_spec: ProjectionSpec, inputs: HiddenInputs, spec: HiddenSpec
) -> HiddenResult:
    """`hidden_gradient`, whose `dh` is the result of the down projection's `dgrad`."""

    def in_turn(dgrad: ProjectionInputs, inputs: HiddenInputs) -> HiddenResult:
        with jax.named_scope("dgrad"):
            (dh,), _ = project(dgrad, dgrad_spec)
        return hidden_gradient(inputs._replace(dh=dh), spec)

    def kernels(dgrad: ProjectionInputs, inputs: HiddenInputs) -> HiddenResult | None:
        return cuda.dgrad_through_hidden(dgrad, dgrad_spec, inputs, spec)

    return composite("dgrad_through_hidden", in_turn, dgrad, inputs, kernels=kernels)


def activation_gradients(
    preactivation: tuple[jax.Array, ...],
    dy: jax.Array,
    bounds: jax.Array,
    activation: Activation | None,
    wanted: tuple[QuantizeSpec, ...],
) -> tuple[QuantizeResult, ...]:
    """The `wanted` forms of the gradient of each array of the preactivation."""
    if activation is None:
        return tuple(quantize_forms(QuantizeInputs(dy, bounds=bounds), spec) for spec in wanted)
    inputs = QuantizeInputs.of(preactivation, bounds)._replace(dy=dy)
    halves = HALVES if len(preactivation) == 2 else (None,)
    return tuple(
        quantize_forms(inputs, spec._replace(activation=activation, half=half))
        for spec, half in zip(wanted, halves, strict=False)
    )


def _activated(inputs: HiddenInputs, spec: HiddenSpec, forms: QuantizeSpec) -> QuantizeResult:
    arrays = QuantizeInputs.of(inputs.preactivation, inputs.bounds)
    return quantize_forms(arrays, forms._replace(activation=spec.activation))


def _gradients(
    inputs: HiddenInputs, spec: HiddenSpec, dh: jax.Array | None
) -> tuple[QuantizeResult, ...]:
    if dh is None:
        return tuple(QuantizeResult() for _ in spec.gradients)
    return activation_gradients(
        inputs.preactivation, dh, inputs.bounds, spec.activation, spec.gradients
    )


def _ungated(inputs: HiddenInputs, spec: HiddenSpec) -> HiddenResult:
    return HiddenResult(
        _gradients(inputs, spec, inputs.dh), _activated(inputs, spec, spec.hidden), None
    )


def _gated(inputs: HiddenInputs, spec: HiddenSpec) -> HiddenResult:
    (x, *_), dh, bounds, routes, gates = inputs
    assert routes is not None and gates is not None
    live = (jnp.arange(len(x), dtype=jnp.int32) < bounds[-1, 1])[:, None]

    def masked(rows: jax.Array | None) -> jax.Array:
        """Garbage in a dead row would reach a second derivative."""
        assert rows is not None
        return jnp.where(live, upcast(rows), 0)

    hidden = masked(_activated(inputs, spec, QuantizeSpec(plain=True, zero_padding=False)).plain)
    row_gates = masked(at_rows(gates, routes)[:, None]).astype(hidden.dtype)
    dgates = None
    if dh is not None:
        dh = masked(dh)
        dots = meshes.replicate((hidden * dh).sum(axis=1))
        dgates = at_choices(dots, routes.row_of_choice) if spec.dgates else None
        dh = (dh * row_gates).astype(x.dtype)
    hidden = (hidden * row_gates if spec.gate_hidden else hidden).astype(x.dtype)
    forms = quantize_forms(QuantizeInputs(hidden, bounds=bounds), spec.hidden)
    return HiddenResult(_gradients(inputs, spec, dh), forms, dgates)
