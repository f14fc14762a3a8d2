#include "ffi/aligned_copies.h"

#include <cstdint>
#include <map>
#include <mutex>

#include "common/launch.h"

namespace sgmm {
namespace {

// Memory for copies inside CUDA graphs. XLA embeds a captured call as a child graph, which may not
// allocate, so the graph holds a block for as long as it lives. A graph's destructor may not call
// CUDA, so the block then returns to this pool.
class GraphPool {
 public:
  static void* lend_to(cudaGraph_t graph, size_t bytes) {
    auto* block = new Block{{current_device(), bytes}};
    block->data = reuse(block->key);
    if (!block->data) block->data = allocate_during_capture(bytes);
    cudaUserObject_t owner;
    check_cuda(cudaUserObjectCreate(&owner, block, give_back, 1, cudaUserObjectNoDestructorSync),
               "cudaUserObjectCreate");
    check_cuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
               "cudaGraphRetainUserObject");
    return block->data;
  }

 private:
  using Key = std::pair<int, size_t>;  // the device and the size

  struct Block {
    Key key;
    void* data;
  };

  // Never destroyed, since a graph may outlive static objects.
  static GraphPool& instance() {
    static auto* const pool = new GraphPool;
    return *pool;
  }

  static void* reuse(Key key) {
    const std::lock_guard lock(instance().mutex_);
    const auto found = instance().idle_.extract(key);
    return found ? found.mapped() : nullptr;
  }

  static void give_back(void* pointer) {
    const auto* block = static_cast<Block*>(pointer);
    const std::lock_guard lock(instance().mutex_);
    instance().idle_.emplace(block->key, block->data);
    delete block;
  }

  static void* allocate_during_capture(size_t bytes) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
    void* data;
    const cudaError_t status = cudaMalloc(&data, bytes);
    check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
    check_cuda(status, "allocating an aligned copy of a slice");
    return data;
  }

  std::mutex mutex_;
  std::multimap<Key, void*> idle_;
};

// The graph that `stream` is being captured into, if any.
cudaGraph_t capturing_graph(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph),
             "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusActive ? graph : nullptr;
}

}  // namespace

void* AlignedCopies::align(void* data, size_t bytes, bool is_result) {
  if (reinterpret_cast<uintptr_t>(data) % 16 == 0) return data;
  const cudaGraph_t graph = capturing_graph(stream_);
  void* aligned;
  if (graph) {
    aligned = GraphPool::lend_to(graph, bytes);
  } else {
    check_cuda(cudaMallocAsync(&aligned, bytes, stream_), "allocating an aligned copy of a slice");
  }
  copies_.push_back({data, aligned, bytes, is_result, graph != nullptr});
  // A result is copied in too, since a kernel may leave parts of it as they were.
  check_cuda(cudaMemcpyAsync(aligned, data, bytes, cudaMemcpyDeviceToDevice, stream_),
             "copying a slice");
  return aligned;
}

void AlignedCopies::write_back() const {
  for (const Copy& copy : copies_) {
    if (!copy.is_result) continue;
    check_cuda(
        cudaMemcpyAsync(copy.original, copy.aligned, copy.bytes, cudaMemcpyDeviceToDevice, stream_),
        "copying a result into its slice");
  }
}

AlignedCopies::~AlignedCopies() {
  for (const Copy& copy : copies_) {
    if (!copy.owned_by_graph) cudaFreeAsync(copy.aligned, stream_);
  }
}

}  // namespace sgmm
