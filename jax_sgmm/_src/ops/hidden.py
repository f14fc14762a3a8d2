"""dact: the backward pass from the hidden rows to the preactivation and the router weights."""

import functools

import jax
import jax.numpy as jnp

from jax_sgmm._src.backends import cuda
from jax_sgmm._src.core import meshes
from jax_sgmm._src.core.activation_math import upcast
from jax_sgmm._src.core.activations import HALVES
from jax_sgmm._src.core.operands import Operand
from jax_sgmm._src.core.routes import at_choices, at_rows
from jax_sgmm._src.core.specs import (
    HiddenInputs,
    HiddenResult,
    HiddenSpec,
    LowRank,
    ProjectionInputs,
    QuantizeInputs,
    QuantizeResult,
    QuantizeSpec,
)
from jax_sgmm._src.ops.projection import GemmStep, unfused_dgrad
from jax_sgmm._src.ops.quantizer import quantize_forms
from jax_sgmm._src.transforms.fused import fused


def hidden_gradient(inputs: HiddenInputs, spec: HiddenSpec, use_kernel: bool) -> HiddenResult:
    """Take `dh` back through the router weights and the activation.

    With router weights it also computes the hidden rows `h` again: for wgrad, and for each weight's
    gradient `h . dh`.
    """
    if not use_kernel:
        with jax.named_scope("hidden_gradient"):
            return _in_steps(inputs, spec)
    definition, launch = (
        functools.partial(f, spec=spec) for f in (_in_steps, cuda.hidden_gradient)
    )
    return fused("hidden_gradient", definition, launch, inputs)


def dgrad_with_dact(
    step: GemmStep,
    dy: Operand,
    weights: tuple[Operand, ...],
    addend: LowRank | None,
    token_of_row: jax.Array | None,
    inputs: HiddenInputs,
    spec: HiddenSpec,
) -> HiddenResult:
    """`hidden_gradient` in the epilogue of the dgrad that gives its `dh`."""

    def definition(dgrad: ProjectionInputs, inputs: HiddenInputs) -> HiddenResult:
        return _in_steps(inputs._replace(dh=unfused_dgrad(step, dgrad)), spec)

    assert step.kernel is not None
    launch = functools.partial(cuda.dgrad_with_dact, step.kernel, step.gemms[0].spec, spec)
    dgrad = ProjectionInputs(dy, weights, inputs.bounds, (), token_of_row, (addend,))
    with jax.named_scope("dgrad"):
        return fused("dgrad_with_dact", definition, launch, dgrad, inputs)


def _in_steps(inputs: HiddenInputs, spec: HiddenSpec) -> HiddenResult:
    preactivation, dh, bounds, routes, router_weights = inputs
    if routes is None or router_weights is None or not preactivation:
        return HiddenResult(_through_activation(inputs, spec), QuantizeResult(), None)
    rows, dtype = len(preactivation[0]), preactivation[0].dtype
    live = (jnp.arange(rows, dtype=jnp.int32) < bounds[-1, 1])[:, None]

    def masked(matrix: jax.Array | None) -> jax.Array:
        """Garbage in a dead row would reach a second derivative."""
        assert matrix is not None
        return jnp.where(live, upcast(matrix), 0)

    activated = QuantizeSpec(activation=spec.activation, plain=True, zero_padding=False)
    hidden = masked(quantize_forms(QuantizeInputs.of(preactivation, bounds), activated).plain)
    row_weights = masked(at_rows(router_weights, routes)[:, None]).astype(hidden.dtype)
    drouter_weights = None
    if dh is not None:
        dh = masked(dh)
        dots = meshes.replicate((hidden * dh).sum(axis=1))
        drouter_weights = at_choices(dots, routes.row_of_choice) if spec.drouter_weights else None
        dh = (dh * row_weights).astype(dtype)
    hidden = (hidden * row_weights if spec.weigh_hidden else hidden).astype(dtype)
    forms = quantize_forms(QuantizeInputs(hidden, bounds=bounds), spec.hidden)
    return HiddenResult(_through_activation(inputs._replace(dh=dh), spec), forms, drouter_weights)


def _through_activation(inputs: HiddenInputs, spec: HiddenSpec) -> tuple[QuantizeResult, ...]:
    """The forms that are wanted of the gradient of each array of the preactivation."""
    if inputs.dh is None:
        return tuple(QuantizeResult() for _ in spec.gradients)
    if spec.activation is None:
        dh = QuantizeInputs(inputs.dh, bounds=inputs.bounds)
        return tuple(quantize_forms(dh, forms) for forms in spec.gradients)
    arrays = QuantizeInputs.of(inputs.preactivation, inputs.bounds)._replace(dy=inputs.dh)
    halves = HALVES if len(spec.gradients) == 2 else (None,)
    return tuple(
        quantize_forms(arrays, forms._replace(activation=spec.activation, half=half))
        for forms, half in zip(spec.gradients, halves, strict=True)
    )
