// Writes `PackedTokens`. Eight lanes share a row, and each writes 16 bytes of every box.
#include "common/groups.cuh"
#include "common/launch.h"
#include "common/scale_formulas.cuh"
#include "common/vectors.cuh"
#include "gemm/sm90/swapped/swapped.h"
#include "gemm/sm90/token_order.cuh"
#include "gemm/stream/stream.h"
#include "pipeline/pdl.cuh"

namespace sgmm::sm90 {
namespace {

using enum DType;

// A CTA takes `kRows` rows and `kSteps` steps.
constexpr int kThreads = 256, kLanes = 8, kRows = kThreads / kLanes, kSteps = 4;

// The expert ids, in shared memory. Those that name no expert, and the padding, sort last.
class Choices {
 public:
  // The whole CTA must call it.
  __device__ void load(const Packing& job) {
#pragma unroll 4
    for (int i = threadIdx.x; i < ceil_div(job.bounds.rows, 32) * 32; i += kThreads) {
      const unsigned groups = job.bounds.groups, id = i < job.bounds.rows ? job.ids[i] : groups;
      keys_[i] = key_of(min(id, groups), i);
    }
    __syncthreads();
  }

  // A choice's sorted row, or -1 if it has no expert. The whole warp must call it.
  __device__ int row_of(const Packing& job, int choice) const {
    const int key = keys_[choice], row = count_below(job, key);
    return key < key_of(job.bounds.groups, 0) ? row : -1;
  }

  // The first row of an expert. The whole warp must call it.
  __device__ int start_of(const Packing& job, int expert) const {
    return count_below(job, key_of(expert, 0));
  }

 private:
  __device__ static int key_of(int expert, int choice) {
    return expert * kMaxStreamedChoices + choice;
  }

  __device__ int count_below(const Packing& job, int key) const {
    int count = 0;
#pragma unroll 4
    for (int i = threadIdx.x % kLanes; 4 * i < job.bounds.rows; i += kLanes) {
      const int4 four = reinterpret_cast<const int4*>(keys_)[i];
      count += (four.x < key) + (four.y < key) + (four.z < key) + (four.w < key);
    }
    return int(sum_in_lanes<kLanes>(count));
  }

  alignas(16) int keys_[kMaxStreamedChoices];
};

// One lane's part of a step, which becomes 16 bytes of each box. It reads a vector from each block
// of 32 elements.
template <DType kFrom, DType kTo>
class Piece {
  static constexpr int kWidth = kTo == kBF16 ? 8 : 4;
  using Vector =
      std::conditional_t<kTo == kBF16, uint4, std::conditional_t<kFrom == kBF16, uint2, uint32_t>>;

 public:
  // A row of -1, and elements past the end of K, read as zeros.
  __device__ void read(const Operand& a, int64_t row, int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int col = step * kStepK + 32 * i + threadIdx.x % kLanes * kWidth % 32;
      const bool exists = row >= 0 && col < a.k;
      vectors_[i] =
          exists ? static_cast<const Vector*>(a.data)[(row * a.k + col) / kWidth] : Vector{};
    }
    if constexpr (kFrom == kE4M3) {
      const auto* scales = static_cast<const float*>(a.scales.values);
      scale_ = row >= 0 && step < a.scales.cols ? scales[row * a.scales.cols + step] : 0.f;
    }
  }

  // A row of -1 is not written. The whole warp must call it.
  __device__ void write(const PackedTokens& packed, int row, int step) {
    const int own = threadIdx.x % kLanes;
    if constexpr (kTo == kBF16) {
      if (row < 0) return;
      // Lanes w and w + 4 both hold elements 8w to 8w + 7 of each block. Each writes half of them.
      auto* target =
          reinterpret_cast<uint4*>(packed.box(2 * step + own % 4 / 2, row)) + own % 2 * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = [&](int block) { return reordered_pair(vectors_[block], i); };
        if (i / 2 == own / 4) target[i] = {pair(0), pair(1), pair(2), pair(3)};
      }
    } else {
      const uint4 words = codes();
      if (row < 0) return;
      reinterpret_cast<uint4*>(packed.box(step, row))[own] = words;
      if (own == 0) packed.scale(step, row) = scale_;
    }
  }

 private:
  // Returns the E4M3 codes, and leaves their scale in `scale_`.
  __device__ uint4 codes() {
    if constexpr (kFrom == kE4M3) {
      return {vectors_[0], vectors_[1], vectors_[2], vectors_[3]};
    } else {
      Vec2<kBF16> largest{};
      for (const uint2& four : vectors_)
        largest = largest.larger_magnitudes({four.x}).larger_magnitudes({four.y});
      const Scale found = power_of_two_scale(largest_in_lanes<kLanes>(largest).amax(), kE4M3, kF32);
      scale_ = __uint_as_float(found.bits);
      const auto word = [&](uint2 four) {
        return quantize_pair<kE4M3>(upcast_pair<kBF16>(four.x), found.inverse) |
               quantize_pair<kE4M3>(upcast_pair<kBF16>(four.y), found.inverse) << 16;
      };
      return {word(vectors_[0]), word(vectors_[1]), word(vectors_[2]), word(vectors_[3])};
    }
  }

  Vector vectors_[4];
  float scale_;
};

// The first `packing_ctas` CTAs pack. With ids, the remaining ones write the experts' bounds.
template <DType kFrom, DType kTo>
__global__ void __launch_bounds__(kThreads)
    pack_tokens(const __grid_constant__ Packing job, int packing_ctas) {
  pdl_launch_dependents();
  pdl_wait();
  __shared__ Choices choices;
  const int own_row = threadIdx.x / kLanes;
  const bool is_first_lane = threadIdx.x % kLanes == 0;
  if (blockIdx.x == 0 && threadIdx.x < kCounterWords) job.counters[threadIdx.x] = 0;
  if (blockIdx.x >= packing_ctas) {
    // Each group of eight lanes finds one entry of the bounds. An even entry is an expert's first
    // row, and an odd one is its end, which is the next expert's first row.
    choices.load(job);
    const int edge = (blockIdx.x - packing_ctas) * kRows + own_row;
    const int row = choices.start_of(job, (edge + 1) / 2);
    if (edge < 2 * job.bounds.groups && is_first_lane) job.edges[edge] = row;
    return;
  }
  const PackedTokens& packed = job.packed;
  const unsigned across = ceil_div(packed.steps, kSteps);
  const int first_step = blockIdx.x % across * kSteps,
            index = blockIdx.x / across * kRows + own_row;
  if (job.finished_steps && first_step == 0 && is_first_lane && index < packed.rows) {
    job.finished_steps[index] = 0;
  }
  int source = -1, target = -1;
  if (job.ids) {
    if (index < packed.rows) source = index / job.per_token;
  } else if (span_of_all_groups(job.bounds).holds(index)) {
    const Gather& gather = job.a.gather;
    source = target = index;
    if (gather.present())
      source = unsigned(gather.rows[index]) < gather.source_rows ? gather.rows[index] : -1;
  }
  Piece<kFrom, kTo> pieces[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) pieces[i].read(job.a, source, first_step + i);
  if (job.ids) {
    choices.load(job);
    target = choices.row_of(job, index);
    if (source >= 0 && first_step == 0 && is_first_lane) job.row_of_choice[index] = target;
  }
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (first_step + i < packed.steps) pieces[i].write(packed, target, first_step + i);
  }
}

}  // namespace

void launch_packing(const Packing& job, cudaStream_t stream) {
  const int64_t packing =
      int64_t{ceil_div(job.packed.rows, kRows)} * ceil_div(job.packed.steps, kSteps);
  const int64_t ctas = packing + (job.ids ? ceil_div(2 * job.bounds.groups, kRows) : 0);
  const auto launch_as = [&]<DType kFrom, DType kTo>() {
    launch<pack_tokens<kFrom, kTo>, Target::kHopper>(ctas, kThreads, 0, stream, job, int(packing));
  };
  if (job.a.dtype == kE4M3) return launch_as.operator()<kE4M3, kE4M3>();
  with_format<kE4M3, kBF16>(job.packed.dtype,
                            [&](auto type) { launch_as.template operator()<kBF16, type.value>(); });
}

}  // namespace sgmm::sm90
