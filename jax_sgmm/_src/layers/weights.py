"""A weight as the right operand of its forward GEMM and of dgrad."""

from jax.ad_checkpoint import checkpoint_name

from jax_sgmm._src import ops
from jax_sgmm._src.core import operands
from jax_sgmm._src.core.gradient_guards import constant
from jax_sgmm._src.core.operands import Layout, Operand, swap_if
from jax_sgmm._src.core.specs import QuantizeInputs, QuantizeSpec
from jax_sgmm._src.layers.call import Call
from jax_sgmm._src.layers.layer import Projection, Weights
from jax_sgmm._src.ops.quantizer import NOT_DIFFERENTIABLE

Operands = tuple[Operand, ...]


def operands_of(call: Call, projection: Projection, for_dgrad: bool) -> tuple[Operands, Operands]:
    """Each weight's forward operand, and `for_dgrad` each one's dgrad operand."""
    pairs = [_operands(call, weights, for_dgrad) for weights in projection]
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs if for_dgrad)


def _operands(call: Call, weights: Weights, for_dgrad: bool) -> tuple[Operand, Operand]:
    master, forward, dgrad = weights.master, weights.forward, weights.dgrad
    if forward or dgrad:
        # A second derivative would not find its way from these operands back to their source.
        (forward, dgrad), _ = constant(((forward, dgrad), master), NOT_DIFFERENTIABLE)
    elif call.formats:
        assert master is not None
        of_forward, of_dgrad = call.formats.of_weights
        spec = QuantizeSpec.of_weights(
            of_forward, of_dgrad if for_dgrad else None, weights.transposed
        )._replace(rounds_to_bf16=weights.rounds_to_bf16)
        result = ops.quantize_forms(QuantizeInputs(master), spec)
        along_k, along_n = swap_if(weights.transposed, result.columnwise, result.rowwise)
        forward = along_k and of_forward and operands.from_stack(along_k, of_forward)
        dgrad = along_n and of_dgrad and operands.from_stack(along_n, of_dgrad, Layout.MN_MAJOR)
        dgrad = checkpoint_name(dgrad, f"{call.layer.name}_weights")
    if forward and (dgrad or not for_dgrad):
        return forward, dgrad or forward
    master = weights.rounded().master
    layout = operands.weight_layout(weights.transposed)
    as_given = forward if weights.frozen or master is None else Operand(master, layout=layout)
    assert as_given is not None
    return forward or as_given, dgrad or as_given
