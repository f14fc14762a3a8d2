"""The kernels that a call launches on a given GPU, read from its program. No GPU is needed."""

import re

import jax
from jaxlib.mlir.passmanager import PassManager

from jax_sgmm._src.backends import cuda

# The buffers that show what a launch fuses or writes, with the words that the table has for them.
_FEATURES = {
    "gather": "gathered",
    "a_gather": "gathered",
    "b_gather": "gathered",
    "u": "low rank",
    "b_second": "halves",
    "out_second": "halves",
    "add_to": "add_to",
    "rowwise": "rowwise",
    "columnwise": "columnwise",
    "plain": "plain",
    "dbias": "dbias",
}


def launches(capability, function, *args):
    """The launches of `function(*args)` in order, as "kernel(feature, ...)"."""
    with cuda.using_capability(capability):
        lowered = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",))
    module = lowered.compiler_ir()
    with module.context:
        PassManager.parse("builtin.module(inline,symbol-dce,canonicalize)").run(module.operation)
    return list(map(_described, re.findall(r"custom_call @jax_sgmm_(\w+)_v\d+(.*)", str(module))))


def _described(call):
    target, text = call
    words = dict(re.findall(r'(\w+) = "([^"]*)"', text))
    buffers = words["buffers"].split()
    features = [_FEATURES[name] for name in buffers if name in _FEATURES]
    if target in ("quantize", "gemm") and words.get("family", "none") != "none":
        is_gradient = "dy" in buffers or (target == "gemm" and "x" in buffers)
        features.insert(0, "dact" if is_gradient else "activation")
    if words.get("kernels", "streamed") != "streamed":
        features.append(words["kernels"])
    if "swizzled = true" in text:
        features.append("swizzled")
    if words.get("grouping") == "k":
        features.insert(0, "wgrad")
    return words.get("planned", target) + (f"({', '.join(features)})" if features else "")
