// The Python extension: the FFI handlers, and what tests and diagnostics ask about them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <mutex>

#include "common/launch.h"
#include "ffi/handlers.h"
#include "gemm/registry.h"
#include "gemm/sm100/sm100.h"
#include "gemm/sm90/gemv/gemv.h"
#include "gemm/sm90/swapped/layer.h"
#include "gemm/stream/stream.h"
#include "routing/routing.h"

namespace sgmm {
namespace {

namespace nb = nanobind;

std::mutex counts_mutex;
std::map<std::string_view, int64_t> counts;

// Runs `body`, and turns what it throws into an XLA error.
ffi::Error guarded(auto body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_sgmm: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_sgmm: ") + error.what());
  }
}

template <auto kRun>
ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    AlignedCopies copies(stream);
    const std::string_view kernel = kRun(Call(operands, results, attributes, copies), stream);
    copies.write_back();
    const std::lock_guard lock(counts_mutex);
    ++counts[kernel];
    if (!copies.empty()) ++counts["aligned_copy"];
  });
}

// Loads the kernels before a program's first launch. CUDA would load each at its own first launch,
// which can hang while an NCCL kernel is running.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      ffi::Ffi::BindInitialize()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](auto...) { return guarded(load_kernels); }, {ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

// No handler synchronises or reads device memory, so all may be captured in graphs.
template <auto kRun>
XLA_FFI_Error* entry_point(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(handle<kRun>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

// A release that changes what a call means gives these names a new suffix, so that a program
// exported by an earlier release fails by name.
nb::dict handlers() {
  const auto stages = [](XLA_FFI_Handler* execute) {
    nb::dict bundle;
    bundle["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize));
    bundle["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
    return bundle;
  };
  nb::dict named;
  named["jax_sgmm_quantize_v3"] = stages(entry_point<run_quantize>);
  named["jax_sgmm_quantize_packed_v2"] = stages(entry_point<run_quantize_packed>);
  named["jax_sgmm_gemm_v2"] = stages(entry_point<run_gemm>);
  named["jax_sgmm_hidden_gradient_v2"] = stages(entry_point<run_hidden_gradient>);
  named["jax_sgmm_route_v2"] = stages(entry_point<run_route>);
  named["jax_sgmm_balance_v2"] = stages(entry_point<run_balance>);
  named["jax_sgmm_sort_v2"] = stages(entry_point<run_sort>);
  named["jax_sgmm_combine_v2"] = stages(entry_point<run_combine>);
  named["jax_sgmm_decode_layer_v2"] = stages(entry_point<run_decode_layer>);
  return named;
}

std::map<std::string_view, int64_t> launch_counts() {
  const std::lock_guard lock(counts_mutex);
  return counts;
}

int driver_version() {
  int version;
  check_cuda(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
  return version;
}

// An operand without its data: dtype, layout, [planes, batch, rows, k], and its scales' dtype and
// block.
using ScaleType = std::tuple<std::string_view, int, int>;
using OperandType =
    std::tuple<std::string_view, std::string_view, std::array<int, 4>, std::optional<ScaleType>>;

Operand operand_of(const OperandType& type) {
  const auto& [dtype, layout, shape, scales] = type;
  Operand operand{nullptr, dtype_named(dtype), layout_named(layout), shape[1], shape[2], shape[3]};
  operand.planes = shape[0];
  if (scales) {
    const auto& [scale_dtype, block_rows, block_k] = *scales;
    operand.scales = block_scales_of(operand, dtype_named(scale_dtype), block_rows, block_k);
  }
  return operand;
}

// What a GEMM fuses, in this order: whether `a` is gathered, the name of its `Halves`, the result's
// dtype, whether it accumulates, whether its activation is gated (None if it has none), whether it
// applies that activation's derivative, and whether it has a low-rank addend.
using Fusions =
    std::tuple<bool, std::string_view, std::string_view, bool, std::optional<bool>, bool, bool>;

void apply(const Fusions& fusions, Gemm& gemm, HiddenGradient& dact) {
  const auto& [gathered, halves, out_dtype, accumulate, gated, differentiates, adds] = fusions;
  gemm.low_rank.rank = adds;
  gemm.a.gather.source_rows = gathered;
  gemm.halves = halves_named(halves);
  gemm.out_dtype = dtype_named(out_dtype);
  gemm.accumulate = accumulate;
  if (!gated) return;
  dact = {.dtype = gemm.out_dtype};
  (differentiates ? dact.activation : gemm.hidden.activation) = {Activation::Family::kRelu, *gated};
  if (differentiates) gemm.dact = &dact;
}

// Returns the name of the kernel that the handler would choose, and the words of scratch that it
// needs.
std::optional<std::tuple<std::string_view, int64_t>> select_gemm(
    int capability, std::string_view name, bool m_grouped, const OperandType& a,
    const OperandType& b, const Fusions& fusions) {
  Gemm gemm{m_grouped ? Grouping::kM : Grouping::kK, operand_of(a), operand_of(b)};
  gemm.bounds.groups = gemm.b.batch;
  HiddenGradient dact;
  apply(fusions, gemm, dact);
  const Kernel* kernel = select_kernel(gemm, capability, name);
  if (!kernel) return {};
  return {{kernel->name, kernel->scratch_words(gemm)}};
}

std::vector<std::string_view> gemm_names() {
  std::vector<std::string_view> names;
  for (const Kernel& kernel : registered_gemms()) names.push_back(kernel.name);
  return names;
}

}  // namespace

NB_MODULE(_kernels, module) {
  module.def("handlers", handlers);
  module.def("launch_counts", launch_counts);
  module.def("driver_version", driver_version);
  module.def("has_code_for", has_code_for, nb::call_guard<nb::gil_scoped_release>());
  module.def("select_gemm", select_gemm);
  module.def("balance_scratch_words", balance_scratch_words);
  module.def("sort_scratch_words", sort_scratch_words);
  module.def("streamed_scratch_words", streamed_scratch_words);
  module.def("swapped_layer_words", sm90::swapped_layer_words);
  module.def("swapped_layer_takes", [](int token_block, const OperandType& b, int first_row) {
    return sm90::swapped_layer_takes(token_block, {.b = operand_of(b), .first_row = first_row});
  });
  module.def("gemv_takes", [](const OperandType& b, int vectors) {
    return sm90::gemv_takes(operand_of(b), vectors);
  });
  module.def("gemm_names", gemm_names);
  module.def("has_blackwell_code_for", sm100::is_built_for);
  if (sm100::scale_offset) module.def("cutlass_scale_offset", sm100::scale_offset);
  module.attr("decode_rows") = kDecodeRows;
  module.attr("converting_rows") = kConvertingRows;
  module.attr("thin_rows") = kThinRows;
  module.attr("most_streamed_choices") = kMaxStreamedChoices;
  module.attr("runtime_version") = CUDART_VERSION;
}

}  // namespace sgmm
