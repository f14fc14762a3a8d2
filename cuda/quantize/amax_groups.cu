// FP8 quantization with a scale for each row, column or group, which spans many tiles.
//
// To read each tile only once, a CTA measures a tile and holds it until its peers have been
// measured too, which are the tiles that share a scale with it. CTAs claim tiles in order from a
// counter, so peers run side by side. While a CTA holds one tile in shared memory, it reads and
// measures the next, and so it rarely has to wait.
//
// A CTA does not wait for more peers than all CTAs can hold, and never waits for long. It then puts
// its tile on a list, which a second kernel reads again and writes. The bits are the same either
// way. A stack whose matrices are known to be too large goes to the second kernel as a whole.
//
// Gathered rows with one scale for a whole group take the kernels of amax_tokens.cuh.
#include <cuda/atomic>
#include <cuda/std/utility>

#include "quantize/amax_tiles.cuh"
#include "quantize/amax_tokens.cuh"
#include "quantize/fusions.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

// A poll takes about a microsecond, and peers normally finish within a few.
constexpr int kMostPolls = 200;

enum class Input { kPlain, kActivated, kGathered };

template <DType kType>
constexpr int kCtasPerSm = kType == DType::kF32 ? 2 : 3;

// The parts of `Quantization::counters`, which all start as zeros.
struct Counters {
  unsigned *claimed, *listed;
  unsigned* measured;  // at the first item of each set of peers, how many of them are
  unsigned* list;

  __device__ explicit Counters(const Quantization& job)
      : claimed(job.counters),
        listed(claimed + 1),
        measured(listed + 1),
        list(measured + job.items()) {}
};

// A group, or a matrix of a batch. Even an empty group has one tile.
struct Group {
  int index, first_tile, tiles;
  int64_t first_row;
  int rows;
};

// The last group that starts at or before `tile`. The whole warp must call it.
__device__ Group group_of(const Quantization& job, int tile) {
  if (!job.bounds.spans) {
    const int tiles = job.tiles_per_matrix(), matrix = tile / tiles;
    return {matrix, matrix * tiles, tiles, int64_t{matrix} * job.bounds.rows, job.bounds.rows};
  }
  const int group = find_row_tile(job.bounds, tile).group;
  const Span rows = span_of(job.bounds, group);
  return {group, first_tile(group, rows.start), max(ceil_div(rows.size, kTile), 1), rows.start,
          rows.size};
}

// The work of one launch. Items go strip by strip if only gathered columns are written, which keeps
// a strip of the tokens in L2, and else tile by tile.
class Work {
 public:
  __device__ explicit Work(const Quantization& job)
      : job_(job),
        tiles_(job.bounds.spans ? live_tiles(job.bounds) : Span{0, job.tiles()}),
        strips_(ceil_div(job.cols, kTile)),
        by_strips_(job.source.gather.present() && !job.outputs[kRowwise].data) {}

  __device__ unsigned count() const { return tiles_.size * strips_; }

  struct Task {
    Item item;
    bool exists, starts_group;
    int first_peer, peers;
    unsigned index;
  };

  // The whole warp must call it.
  __device__ Task task(unsigned index) const {
    const int tile = tiles_.start + (by_strips_ ? index % tiles_.size : index / strips_);
    const int strip = by_strips_ ? index / tiles_.size : index % strips_;
    const Group group = group_of(job_, tile);
    const unsigned tile_in_group = tile - group.first_tile;
    const int row = tile_in_group * kTile, col = strip * kTile;
    const Window window{group.first_row + row, min(group.rows - row, kTile), col,
                        min(job_.cols - col, kTile)};
    // Strip by strip, a CTA measures only for scales that each cover one column.
    return {{tile, group.index, job_.bounds.spans ? 0 : row, window},
            tile_in_group < group.tiles,
            tile_in_group == 0,
            group.first_tile * strips_ + (by_strips_ ? strip : 0),
            group.tiles * (by_strips_ ? 1 : strips_),
            index};
  }

 private:
  const Quantization& job_;
  const Span tiles_;
  const int strips_;
  const bool by_strips_;
};

template <Input kInput, DType kType>
__device__ void load_patch(Patch<kType>& patch, const Source& source, const Window& window) {
  const int rows = fill_col() < window.cols ? window.rows - patch_row() : 0;
  const int64_t first_row = window.row + patch_row();
  const int col = window.col + fill_col();
  if constexpr (kInput == Input::kGathered) {
    unsigned tokens[kPatchEdge];
#pragma unroll
    for (int i = 0; i < kPatchEdge; ++i)
      tokens[i] = i < rows ? __ldg(source.gather.rows + first_row + i) : -1;
    load_values<false>(
        patch, source, [&](int i) { return tokens[i] < source.gather.source_rows; },
        [&](int i) { return int64_t{tokens[i]} * source.x_pitch + col; });
  } else {
    load_values<kInput == Input::kActivated>(
        patch, source, [&](int i) { return i < rows; },
        [&](int i) { return (first_row + i) * source.x_pitch + col; });
  }
}

using Counter = cuda::atomic_ref<unsigned, cuda::thread_scope_device>;

__device__ bool has_reached(unsigned& counter, int target) {
  return Counter(counter).load(cuda::memory_order_acquire) >= target;
}

// Whether `counter` reaches `target` within `polls`.
__device__ bool reaches(unsigned& counter, int target, int polls) {
  for (int poll = 0; poll < polls; ++poll) {
    if (has_reached(counter, target)) return true;
    __nanosleep(100);
  }
  return false;
}

template <DType kType>
struct Shared {
  AmaxTile tile;
  Work::Task tasks[3];  // the held one, the fresh one and the next, in turns
  uint4 held[kPatchEdge * Vec8<kType>::kChunks][kQuantizeThreads];  // each thread's own patch

  __device__ void exchange_with_held(Patch<kType>& patch) {
    constexpr int kChunks = Vec8<kType>::kChunks;
#pragma unroll
    for (int i = 0; i < kPatchEdge * kChunks; ++i)
      cuda::std::swap(patch[i / kChunks].chunks[i % kChunks], held[i][threadIdx.x]);
  }
};

extern __shared__ uint4 shared_memory[];

// In each turn a CTA measures a fresh tile, and writes the one that it has held since the last.
template <DType kType, Input kInput>
__global__ void __launch_bounds__(kQuantizeThreads, kCtasPerSm<kType>)
    measure_and_write(const __grid_constant__ Quantization job, const int most_peers) {
  auto& shared = *reinterpret_cast<Shared<kType>*>(shared_memory);
  const Work work(job);
  const Counters counters(job);
  // Three warps claim, count and wait, so that their latencies overlap.
  const bool claims = threadIdx.x == 0, counts = threadIdx.x == 32, waits = threadIdx.x == 64;
  // The first warp finds the task of the item that was claimed, and leaves it for the whole CTA.
  const auto announce = [&](unsigned claimed, Work::Task& task) {
    if (threadIdx.x >= 32) return;
    const unsigned index = warp_uniform(claimed);
    const Work::Task found = index < work.count() ? work.task(index) : Work::Task{.index = index};
    if (claims) task = found;
  };
  announce(claims ? atomicAdd(counters.claimed, 1) : 0, shared.tasks[1]);
  if (claims) shared.tasks[0].exists = false;
  bool has_timed_out = false;
  for (int turn = 0;; turn = (turn + 1) % 3) {
    __syncthreads();
    const Work::Task &held = shared.tasks[turn], &fresh = shared.tasks[(turn + 1) % 3];
    if (fresh.index >= work.count() && !held.exists) return;
    Patch<kType> patch;
    load_patch<kInput>(patch, job.source, fresh.exists ? fresh.item.window : Window{});
    // The held tile's peers have usually been measured by now.
    bool is_ready = held.exists && has_reached(counters.measured[held.first_peer], held.peers);
    const float amax = is_ready ? AmaxTile::load_amax(job, held.item) : 0.f;
    shared.tile.measure(patch, job);
    is_ready = __syncthreads_and(is_ready);
    if (fresh.exists) shared.tile.publish(job, fresh.item);
    if (is_ready) shared.tile.set_scales(amax, job, held.item, held.starts_group);
    shared.exchange_with_held(patch);
    __syncthreads();
    if (counts && fresh.exists)
      Counter(counters.measured[fresh.first_peer]).fetch_add(1, cuda::memory_order_release);
    if (held.exists && !is_ready) {
      if (waits && held.peers <= most_peers) {
        is_ready =
            reaches(counters.measured[held.first_peer], held.peers, has_timed_out ? 1 : kMostPolls);
        has_timed_out |= !is_ready;
      }
      if (waits && !is_ready) counters.list[atomicAdd(counters.listed, 1)] = held.index;
      is_ready = __syncthreads_or(is_ready);
      if (is_ready) {
        shared.tile.set_scales(AmaxTile::load_amax(job, held.item), job, held.item,
                               held.starts_group);
        __syncthreads();
      }
    }
    // A CTA that claimed before it waits might wait for its own next tile.
    const unsigned claimed = claims ? atomicAdd(counters.claimed, 1) : 0;
    if (is_ready) shared.tile.write(patch, job, held.item);
    announce(claimed, shared.tasks[(turn + 2) % 3]);
  }
}

// Measures item `blockIdx.x` of a stack.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads)
    measure_stack(const __grid_constant__ Quantization job) {
  __shared__ AmaxTile shared;
  const Item item = Work(job).task(blockIdx.x).item;
  Patch<kType> patch;
  load_patch<Input::kPlain>(patch, job.source, item.window);
  shared.measure(patch, job);
  __syncthreads();
  shared.publish(job, item);
}

// Writes the items on the list, or else all.
template <DType kType, Input kInput>
__global__ void __launch_bounds__(kQuantizeThreads,
                                  kCtasPerSm<kType> +
                                      (kInput == Input::kGathered && kType != DType::kF32))
    write_measured(const __grid_constant__ Quantization job, const bool from_list) {
  __shared__ AmaxTile shared;
  const Work work(job);
  const Counters counters(job);
  const unsigned count = from_list ? *counters.listed : work.count();
  for (unsigned position = blockIdx.x; position < count; position += gridDim.x) {
    // The list is read from its end, which L2 may still hold.
    const Work::Task task = work.task(from_list ? counters.list[count - 1 - position] : position);
    if (!task.exists) continue;
    Patch<kType> patch;
    load_patch<kInput>(patch, job.source, task.item.window);
    shared.set_scales(AmaxTile::load_amax(job, task.item), job, task.item, task.starts_group);
    __syncthreads();
    shared.write(patch, job, task.item);
    __syncthreads();
  }
}

template <DType kType, Input kInput>
void launch_as(const Quantization& job, cudaStream_t stream) {
  const int fitting =
      device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) /
      (sizeof(Shared<kType>) + device_attribute(cudaDevAttrReservedSharedMemoryPerBlock));
  const int resident =
      std::min(fitting, kCtasPerSm<kType>) * device_attribute(cudaDevAttrMultiProcessorCount);
  const int ctas = std::min<int64_t>(job.items(), resident);
  // Each CTA can have two measured tiles. The margin is for SMs that another stream's kernel has.
  const int most_peers = 2 * resident * 3 / 4;
  if (kInput == Input::kPlain && !job.bounds.spans &&
      job.items() / job.bounds.groups > most_peers) {
    launch<measure_stack<kType>>(job.items(), kQuantizeThreads, 0, stream, job);
    return launch<write_measured<kType, kInput>>(job.items(), kQuantizeThreads, 0, stream, job,
                                                 false);
  }
  launch<measure_and_write<kType, kInput>>(ctas, kQuantizeThreads, sizeof(Shared<kType>), stream,
                                           job, most_peers);
  launch<write_measured<kType, kInput>>(ctas, kQuantizeThreads, 0, stream, job, true);
}

template <DType kType>
void launch_gathered(const Quantization& job, cudaStream_t stream) {
  if (job.outputs[kRowwise].group_scale_per_row || job.outputs[kColumnwise].group_scale_per_row)
    return launch_as<kType, Input::kGathered>(job, stream);
  const int64_t tokens = job.source.gather.source_rows;
  launch<measure_tokens<kType>>(ceil_div(tokens, kTokenWarps), kQuantizeThreads, 0, stream, job);
  launch<measure_groups>(ceil_div(job.tiles(), kTokenWarps), kQuantizeThreads, 0, stream, job);
  if (job.source.scatter && !job.outputs[kColumnwise].data) {
    const int64_t warps = tokens * ceil_div(job.cols, kScatteredCols);
    return launch<scatter_tokens<kType>>(ceil_div(warps, kTokenWarps), kQuantizeThreads, 0, stream,
                                         job);
  }
  launch<write_measured<kType, Input::kGathered>>(capped_grid(job.items()), kQuantizeThreads, 0,
                                                  stream, job, false);
}

}  // namespace

Quantization launch_amax_groups(Quantization job, cudaStream_t stream) {
  if (job.source.dy || job.source.router_weights || job.zeroes_dead_rows()) return job;
  Quantization own = job;
  for (const Axis axis : {kRowwise, kColumnwise}) {
    (job.outputs[axis].amax ? job : own).outputs[axis] = {};
  }
  if (!own.outputs[kRowwise].data && !own.outputs[kColumnwise].data) return job;
  check_cuda(cudaMemsetAsync(job.counters, 0, job.scratch_words * sizeof(unsigned), stream),
             "cudaMemsetAsync");
  with_plain_format(job.source.dtype, [&](auto type) {
    if (job.source.gather.present()) return launch_gathered<type.value>(own, stream);
    if (job.source.is_activated()) return launch_as<type.value, Input::kActivated>(own, stream);
    launch_as<type.value, Input::kPlain>(own, stream);
  });
  return job;
}

}  // namespace sgmm
