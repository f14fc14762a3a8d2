// XLA's buffers, found by name and checked before any kernel sees them.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/groups.h"
#include "ffi/aligned_copies.h"
#include "xla/ffi/api/ffi.h"

namespace sgmm {

namespace ffi = xla::ffi;

// The format that JAX calls `name`. Throws for one that the kernels lack.
DType dtype_named(std::string_view name);

struct Buffer {
  std::string_view name;
  void* data;
  DType dtype;
  std::vector<int> shape;
  mutable bool read = false;  // whether the handler has asked for it

  // Throws unless the dtype is among `dtypes` and the shape is `expected`, where -1 is any size.
  const Buffer& expect(std::initializer_list<DType> dtypes,
                       std::initializer_list<int64_t> expected) const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// A call's operands, results and attributes. The attribute "buffers" lists the names of the
// operands and results in order, so that one handler serves every combination of optional buffers.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
       AlignedCopies& copies);

  const Buffer* find(std::string_view name) const;
  const Buffer& get(std::string_view name) const;

  // The data of a buffer that the call may lack, checked as by `Buffer::expect`, or else null.
  template <class T = void>
  T* optional(std::string_view name, std::initializer_list<DType> dtypes,
              std::initializer_list<int64_t> shape) const {
    const Buffer* buffer = find(name);
    return buffer ? buffer->expect(dtypes, shape).as<T>() : nullptr;
  }

  // Throws for a buffer that the handler never asked for, and so would silently ignore.
  void require_all_read() const;

  bool has_attribute(std::string_view name) const { return attributes_.contains(name); }

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (value.has_error()) refuse("attribute", name, "is missing or has the wrong type");
    return value.value();
  }

  // Turns a string attribute into an enumerator. `choices` names the enumerators in order.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
    int index = 0;
    for (const std::string_view known : choices) {
      if (known == attribute<std::string_view>(name)) return static_cast<Enum>(index);
      ++index;
    }
    refuse("attribute", name, "has an unknown value");
  }

  // The buffer "bounds", for a ragged axis of `rows`.
  Bounds bounds(int64_t rows) const;

  [[noreturn]] static void refuse(std::string_view kind, std::string_view name,
                                  std::string_view fault);

 private:
  std::vector<Buffer> buffers_;
  ffi::Dictionary attributes_;
};

// Kernels index each axis with 32 bits, and round sizes up to whole tiles.
constexpr int64_t kLongestAxis = (int64_t{1} << 31) - (1 << 19);

}  // namespace sgmm
