// Brings the rows of `a` into shared memory as bfloat16, for the upcast mainloop.
#pragma once

#include "gemm/sm80/upcast_loader.cuh"

namespace sgmm::sm80 {

// One step of `a`. The swizzle avoids bank conflicts for both orders of `UpcastLoader::chunk`.
struct ATile {
  uint4 chunks[kTileRows][kStepK / 8];

  __device__ uint4* at(unsigned row, unsigned chunk, int offset) {
    return &chunks[row + offset][chunk ^ row % 2 * 5];
  }
};

// This class loads a bfloat16 `a`, and the next an FP8 one. The mainloop calls three methods for
// each step:
//   fetch_ahead   two steps early: FP8 codes start on their way to shared memory
//   begin_stage   once the step's stage is free: bfloat16 starts on its way there
//   fill_stage    some time later: FP8 codes are upcast into the stage
class PlainALoader {
  using Loader = KMajorLoader<kTileRows, 16, kStepK>;

 public:
  static constexpr bool kRescales = false;
  struct Shared {
    ATile stages[2];
  };

  __device__ PlainALoader(const Operand& operand, const Panel& panel, int plane)
      : loader_(operand, panel, plane) {}

  __device__ void fetch_ahead(Shared&, int) {}

  __device__ void begin_stage(Shared& shared, int substep) {
    loader_.fetch(shared.stages[substep], substep);
    cp_async_commit();
  }

  __device__ void fill_stage(Shared&, int) {}

 private:
  Loader loader_;
};

template <DType kScale, int kBlockK>
class UpcastALoader {
  using Upcaster = UpcastLoader<kTileRows, ThreadRows::kStrided, DType::kE4M3, kScale, kBlockK>;
  using Loader = Upcaster::Loader;

 public:
  static constexpr bool kRescales = Upcaster::Scales::may_rescale(0, 0);
  struct Shared {
    ATile stages[2];
    Upcaster::RawStages raw;
    alignas(16) float rescales[kTileRows];
  };

  __device__ UpcastALoader(const Operand& operand, const Panel& panel, int)
      : upcaster_(operand, panel) {}

  __device__ void fetch_ahead(Shared& shared, int substep) { upcaster_.fetch(shared.raw, substep); }
  __device__ void begin_stage(Shared&, int) {}

  __device__ void fill_stage(Shared& shared, int substep) {
    upcaster_.advance(shared.raw, substep);
#pragma unroll
    for (int i = 0; i < 2 * Loader::kCount; ++i) {
      const int vector = i / 2, slice = i % 2, row = Loader::row(0);
      *shared.stages[substep].at(row, Upcaster::chunk(slice), Loader::row(vector) - row) =
          upcaster_.upcast(vector, slice);
    }
    if constexpr (kRescales) {
      if (substep == 0) upcaster_.scales().publish(shared.rescales);
    }
  }

 private:
  Upcaster upcaster_;
};

}  // namespace sgmm::sm80
