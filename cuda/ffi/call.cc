#include "ffi/call.h"

#include <algorithm>
#include <sstream>

#include "common/errors.h"

namespace sgmm {
namespace {

struct Format {
  std::string_view jax_name;
  ffi::DataType xla;
  DType cuda;
};

constexpr Format kFormats[] = {
    {"float32", ffi::F32, DType::kF32},
    {"bfloat16", ffi::BF16, DType::kBF16},
    {"float16", ffi::F16, DType::kF16},
    {"float8_e4m3fn", ffi::F8E4M3FN, DType::kE4M3},
    {"float8_e5m2", ffi::F8E5M2, DType::kE5M2},
    {"float4_e2m1fn", ffi::F4E2M1FN, DType::kE2M1},
    {"float8_e8m0fnu", ffi::F8E8M0FNU, DType::kE8M0},
    {"int4", ffi::S4, DType::kS4},
    {"int32", ffi::S32, DType::kS32},
};

std::string_view name_of(DType dtype) {
  return std::ranges::find(kFormats, dtype, &Format::cuda)->jax_name;
}

Buffer describe(std::string_view name, const ffi::AnyBuffer& buffer) {
  const Format* format = std::ranges::find(kFormats, buffer.element_type(), &Format::xla);
  if (format == std::end(kFormats)) {
    std::ostringstream fault;
    fault << "has the unsupported dtype " << buffer.element_type();
    Call::refuse("buffer", name, fault.str());
  }
  const auto sizes = buffer.dimensions();
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 1 || size > kLongestAxis; })) {
    Call::refuse("buffer", name, "has an empty axis, or one too long for 32 bits");
  }
  return {name, buffer.untyped_data(), format->cuda, {sizes.begin(), sizes.end()}};
}

}  // namespace

DType dtype_named(std::string_view name) {
  const Format* format = std::ranges::find(kFormats, name, &Format::jax_name);
  if (format == std::end(kFormats)) Call::refuse("dtype", name, "is not supported");
  return format->cuda;
}

const Buffer& Buffer::expect(std::initializer_list<DType> dtypes,
                             std::initializer_list<int64_t> expected) const {
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == -1 || size == wanted; };
  if (std::ranges::count(dtypes, dtype) && std::ranges::equal(shape, expected, fits)) return *this;
  std::ostringstream fault;
  fault << "is " << name_of(dtype) << " [ ";
  for (const int size : shape) fault << size << ' ';
  fault << "], but must be ";
  for (const DType allowed : dtypes) fault << name_of(allowed) << ' ';
  fault << "[ ";
  for (const int64_t size : expected) fault << (size == -1 ? "any" : std::to_string(size)) << ' ';
  Call::refuse("buffer", name, fault.str() + ']');
}

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
           AlignedCopies& copies)
    : attributes_(attributes) {
  auto names = attribute<std::string_view>("buffers");
  const auto add = [&](const ffi::AnyBuffer& buffer, bool is_result) {
    const std::string_view name = names.substr(0, names.find(' '));
    require(!name.empty(), "the call has more buffers than names");
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    Buffer& added = buffers_.emplace_back(describe(name, buffer));
    added.data = copies.align(added.data, bytes_of(added.dtype, buffer.element_count()), is_result);
  };
  for (size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i).value(), false);
  for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value(), true);
  require(names.empty(), "the call has more names than buffers");
}

const Buffer* Call::find(std::string_view name) const {
  const auto found = std::ranges::find(buffers_, name, &Buffer::name);
  if (found == buffers_.end()) return nullptr;
  found->read = true;
  return &*found;
}

void Call::require_all_read() const {
  for (const Buffer& buffer : buffers_) {
    if (!buffer.read) refuse("buffer", buffer.name, "has no meaning in this call");
  }
}

const Buffer& Call::get(std::string_view name) const {
  const Buffer* buffer = find(name);
  if (!buffer) refuse("buffer", name, "is missing");
  return *buffer;
}

Bounds Call::bounds(int64_t rows) const {
  const Buffer& spans = get("bounds").expect({DType::kS32}, {-1, 2});
  require(rows >= 0 && rows <= kLongestAxis && spans.shape[0] <= (1 << 24),
          "the ragged axis or the list of groups is too long");
  return {spans.as<int2>(), spans.shape[0], static_cast<int>(rows)};
}

void Call::refuse(std::string_view kind, std::string_view name, std::string_view fault) {
  std::ostringstream message;
  message << kind << " '" << name << "' " << fault;
  throw std::invalid_argument(message.str());
}

}  // namespace sgmm
