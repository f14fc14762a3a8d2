// The Python extension: the FFI handlers, and what tests and diagnostics ask about them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <map>
#include <mutex>

#include "common/launch.h"
#include "ffi/handlers.h"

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

// Exported programs freeze these names: a change to a call's meaning needs a new version.
nb::dict handlers() {
  const auto stages = [](XLA_FFI_Handler* execute) {
    nb::dict bundle;
    bundle["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize));
    bundle["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
    return bundle;
  };
  nb::dict named;
  named["jax_sgmm_quantize_v1"] = stages(entry_point<run_quantize>);
  named["jax_sgmm_quantize_packed_v1"] = stages(entry_point<run_quantize_packed>);
  named["jax_sgmm_product_v1"] = stages(entry_point<run_gemm>);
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

// The dtype, layout number and, if there are scales, their dtype and block.
using ScaleFormat = std::tuple<std::string_view, int, int>;
using OperandFormat = std::tuple<std::string_view, int, std::optional<ScaleFormat>>;

Operand operand_like(const OperandFormat& format) {
  const auto& [dtype, layout, scales] = format;
  Operand operand{nullptr, dtype_named(dtype), static_cast<Layout>(layout)};
  if (scales) {
    const auto& [scale_dtype, block_rows, block_k] = *scales;
    operand.scales = {&format, dtype_named(scale_dtype), block_rows, block_k};
  }
  return operand;
}

std::string_view kernel_for(int capability, bool m_grouped, const OperandFormat& a,
                            const OperandFormat& b, int rows_per_group) {
  const Grouping grouping = m_grouped ? Grouping::kM : Grouping::kK;
  Gemm gemm{grouping, operand_like(a), operand_like(b)};
  gemm.a.rows = rows_per_group;
  gemm.bounds.groups = 1;
  return name_of(choose_kernel(gemm, capability));
}

}  // namespace

NB_MODULE(_kernels, module) {
  module.def("handlers", handlers);
  module.def("launch_counts", launch_counts);
  module.def("driver_version", driver_version);
  module.def("kernel_for", kernel_for);
  module.attr("runtime_version") = CUDART_VERSION;
}

}  // namespace sgmm
