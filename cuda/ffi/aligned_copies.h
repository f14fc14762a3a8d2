// Aligned stand-ins for buffers that are not aligned.
//
// XLA may pass a slice of a larger array in place, at any offset, as an operand or as a result.
// TMA and vector accesses need 16 bytes, so such a buffer is copied, as XLA would otherwise have.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

namespace sgmm {

class AlignedCopies {
 public:
  explicit AlignedCopies(cudaStream_t stream) : stream_(stream) {}
  AlignedCopies(const AlignedCopies&) = delete;
  ~AlignedCopies();

  // Returns `data` if it is aligned, and else a copy that lasts until the stream has run this call.
  void* align(void* data, size_t bytes, bool is_result);

  // Copies the results to where XLA expects them. Call it after the last launch.
  void write_back() const;

  bool empty() const { return copies_.empty(); }

 private:
  struct Copy {
    void *original, *aligned;
    size_t bytes;
    bool is_result, owned_by_graph;
  };

  cudaStream_t stream_;
  std::vector<Copy> copies_;
};

}  // namespace sgmm
