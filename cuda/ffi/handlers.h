// The bodies of the FFI handlers. Each checks its call, launches, and returns its kernel's name.
#pragma once

#include "ffi/operands.h"
#include "quantize/quantize.h"

namespace sgmm {

std::string_view run_quantize(const Call& call, cudaStream_t stream);
std::string_view run_quantize_packed(const Call& call, cudaStream_t stream);
std::string_view run_hidden_gradient(const Call& call, cudaStream_t stream);
std::string_view run_route(const Call& call, cudaStream_t stream);
std::string_view run_balance(const Call& call, cudaStream_t stream);
std::string_view run_sort(const Call& call, cudaStream_t stream);
std::string_view run_combine(const Call& call, cudaStream_t stream);
std::string_view run_gemm(const Call& call, cudaStream_t stream);
std::string_view run_decode_layer(const Call& call, cudaStream_t stream);

// The length of the blocks in which the upcast result `name` is rounded.
int read_upcast_block(const Call& call, const std::string& name, Axis axis);

// Reads every field of a `HiddenGradient` but `dh`, which a fused GEMM does not store.
HiddenGradient read_hidden_gradient(const Call& call);

// The `Halves` that calls name "", "b_along_n", "b_along_k" or "out".
Halves halves_named(std::string_view name);

}  // namespace sgmm
