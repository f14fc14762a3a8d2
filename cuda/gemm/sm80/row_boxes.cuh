// Brings the rows of `a` into shared memory as bfloat16, for the upcast mainloop.
#pragma once

#include "gemm/sm80/upcast_feed.cuh"

namespace sgmm::sm80 {

// One step of `a`. The swizzle spreads the banks for both orders in which lanes take chunks.
struct RowBox {
  uint4 chunks[kTileRows][kStepK / 8];

  __device__ uint4* at(unsigned row, unsigned chunk, int skipped) {
    return &chunks[row + skipped][chunk ^ row % 2 * 5];
  }
};

// The two ways of `a` into its boxes. Each has three moments for a step: `fetch_ahead` two steps
// before it, `begin_box` once its box is free, and `fill_box` some time after that.
class PlainRows {
  using Pieces = KMajorPieces<kTileRows, 16, kStepK>;

 public:
  static constexpr bool kHasUnits = false;
  struct Shared {
    RowBox boxes[2];
  };

  __device__ PlainRows(const Operand& operand, const Panel& panel, int plane)
      : pieces_(operand, panel, plane) {}

  __device__ void fetch_ahead(Shared&, int) {}

  __device__ void begin_box(Shared& shared, int phase) {
    pieces_.fetch(shared.boxes[phase], phase);
    cp_async_commit();
  }

  __device__ void fill_box(Shared&, int) {}

 private:
  Pieces pieces_;
};

template <DType kScale, int kBlockK>
class UpcastRows {
  using Feed = UpcastFeed<kTileRows, PieceRows::kApart, DType::kE4M3, kScale, kBlockK>;
  using Pieces = Feed::Pieces;

 public:
  static constexpr bool kHasUnits = Feed::Scales::may_change_unit(0, 0);
  struct Shared {
    RowBox boxes[2];
    Feed::Landed landed;
    alignas(16) float unit_changes[kTileRows];
  };

  __device__ UpcastRows(const Operand& operand, const Panel& panel, int) : feed_(operand, panel) {}

  __device__ void fetch_ahead(Shared& shared, int phase) { feed_.fetch(shared.landed, phase); }
  __device__ void begin_box(Shared&, int) {}

  __device__ void fill_box(Shared& shared, int phase) {
    feed_.advance(shared.landed, phase);
#pragma unroll
    for (int i = 0; i < 2 * Pieces::kCount; ++i) {
      const int piece = i / 2, slice = i % 2, row = Pieces::row(0);
      *shared.boxes[phase].at(row, Feed::chunk(slice), Pieces::row(piece) - row) =
          feed_.upcast(piece, slice);
    }
    if constexpr (kHasUnits) {
      if (phase == 0) feed_.scales().publish(shared.unit_changes);
    }
  }

 private:
  Feed feed_;
};

}  // namespace sgmm::sm80
