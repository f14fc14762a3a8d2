// Routing inside a streaming CTA. Each group's rows are cut into token tiles of at most 32. Every
// CTA works out all tiles for itself, from the bounds or from the expert ids, so no kernel has to
// sort the tokens first. With ids 2 0 2 2 and tiles of at most two rows:
//   tile 0  group 0, row 1
//   tile 1  group 2, rows 0 and 2
//   tile 2  group 2, row 3
#pragma once

#include "common/groups.cuh"
#include "gemm/stream/stream.h"

namespace sgmm::stream {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kMaxTileHeight = 32;

// The most rows that a token tile has, which is at least 2. `inverse` turns a division by it into a
// multiplication.
struct TileHeight {
  int rows;
  unsigned inverse;  // 2^32 / rows, rounded up

  explicit TileHeight(int rows) : rows(rows), inverse(UINT32_MAX / rows + 1) {}
};

struct TokenTile {
  int group;
  int rows_before;  // how many rows of the group lie in earlier tiles
  int size;
};

// Numbers the token tiles, and lists the rows of one at a time. The whole CTA must call the
// constructor, `find` and `list_rows`.
class TokenTiles {
 public:
  struct Shared {
    int out_rows[kMaxTileHeight], token_rows[kMaxTileHeight];
    int warp_totals[kWarps];
    TokenTile tile;
  };

  // In shared memory, `Shared` is followed by each group's size and then by the ids.
  static int shared_bytes(const StreamedGemm& gemm) {
    return sizeof(Shared) + 4 * gemm.bounds.groups + (gemm.ids ? 2 * gemm.bounds.rows : 0);
  }

  __device__ TokenTiles(const StreamedGemm& gemm, const TileHeight& height, void* shared)
      : gemm_(gemm), height_(height), shared_(*static_cast<Shared*>(shared)) {
    if (fit_in_warp()) {
      match_ids();
      return;
    }
    const Span groups = thread_share(gemm.bounds.groups);
#pragma unroll 1
    for (int group = groups.start; group < groups.end(); ++group) {
      sizes()[group] = gemm.ids ? 0 : span_of(gemm.bounds, group).size;
    }
    if (gemm.ids) count_ids();
    int own_tiles = 0;
#pragma unroll 1
    for (int group = groups.start; group < groups.end(); ++group) own_tiles += tiles_in(group);
    const int2 scan = scan_in_cta(own_tiles, shared_.warp_totals);
    own_range_ = {scan.x, own_tiles};
    count_ = scan.y;
  }

  __device__ int count() const { return count_; }

  // Returns tile number `index`. Its CTA barrier also ensures that all warps are done with the
  // previous tile.
  __device__ TokenTile find(int index) {
    const bool is_own = index >= own_range_.start && index < own_range_.end();
    if (fit_in_warp()) {
      const int lane = __ffs(__ballot_sync(kWholeWarp, is_own)) - 1;
      const auto from_lane = [&](int value) { return __shfl_sync(kWholeWarp, value, lane); };
      __syncthreads();
      return {from_lane(lane_tile_.group), from_lane(lane_tile_.rows_before),
              from_lane(lane_tile_.size)};
    }
    if (is_own) {
      int group = thread_share(gemm_.bounds.groups).start;
#pragma unroll 1
      for (index -= own_range_.start; index >= tiles_in(group); ++group) index -= tiles_in(group);
      shared_.tile = {group, index * height_.rows,
                      min(sizes()[group] - index * height_.rows, height_.rows)};
    }
    __syncthreads();
    return shared_.tile;
  }

  // Lists the tile's rows, which `out_row` and `token_row` then return.
  __device__ void list_rows(const TokenTile& tile) {
    const auto list = [&](int position, int row) {
      if (position < 0 || position >= tile.size) return;
      shared_.out_rows[position] = row;
      shared_.token_rows[position] = row / gemm_.rows_per_token;
    };
    if (fit_in_warp()) {
      if (threadIdx.x < 32 && lane_tile_.group == tile.group)
        list(lane_tile_.rows_before - tile.rows_before, threadIdx.x);
    } else if (gemm_.ids) {
      const Span choices = thread_share(gemm_.bounds.rows);
      int matches = 0;
#pragma unroll 1
      for (int i = choices.start; i < choices.end(); ++i) matches += ids()[i] == tile.group;
      int position = scan_in_cta(matches, shared_.warp_totals).x - tile.rows_before;
#pragma unroll 1
      for (int i = choices.start; matches && i < choices.end(); ++i) {
        if (ids()[i] == tile.group) list(position++, i);
      }
    } else {
      list(threadIdx.x, span_of(gemm_.bounds, tile.group).start + tile.rows_before + threadIdx.x);
    }
    __syncthreads();
  }

  __device__ int out_row(int token) const { return shared_.out_rows[token]; }
  __device__ int token_row(int token) const { return shared_.token_rows[token]; }

 private:
  __device__ static Span thread_share(int count) {
    const int each = ceil_div(count, kThreads), start = min(int(threadIdx.x) * each, count);
    return {start, min(each, count - start)};
  }

  __device__ int* sizes() const { return reinterpret_cast<int*>(&shared_ + 1); }
  __device__ int16_t* ids() const {
    return reinterpret_cast<int16_t*>(sizes() + gemm_.bounds.groups);
  }
  __device__ int tiles_in(int group) const {
    return __umulhi(sizes()[group] + height_.rows - 1, height_.inverse);
  }

  // With at most 32 ids, each lane holds one, and every warp finds the tiles on its own. That saves
  // a microsecond.
  __device__ bool fit_in_warp() const { return gemm_.ids && gemm_.bounds.rows <= 32; }

  __device__ void match_ids() {
    const unsigned id = lane_index() < gemm_.bounds.rows ? gemm_.ids[lane_index()] : -1;
    const unsigned same_id = __match_any_sync(kWholeWarp, id), earlier = (1u << lane_index()) - 1;
    const int before = __popc(same_id & earlier);
    lane_tile_ = {int(id), before, min(__popc(same_id) - before, height_.rows)};
    const bool starts_tile =
        id < gemm_.bounds.groups && before == __umulhi(before, height_.inverse) * height_.rows;
    const unsigned starts = __ballot_sync(kWholeWarp, starts_tile);
    own_range_ = {__popc(starts & earlier), starts_tile};
    count_ = __popc(starts);
  }

  __device__ void count_ids() {
    const Span choices = thread_share(gemm_.bounds.rows);
#pragma unroll 4
    for (int i = choices.start; i < choices.end(); ++i) {
      const unsigned id = gemm_.ids[i];
      ids()[i] = id < gemm_.bounds.groups ? int(id) : -1;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = choices.start; i < choices.end(); ++i) {
      if (ids()[i] >= 0) atomicAdd(sizes() + ids()[i], 1);
    }
    __syncthreads();
  }

  const StreamedGemm& gemm_;
  const TileHeight& height_;
  Shared& shared_;
  Span own_range_;       // the indices of the tiles that this thread looks up
  TokenTile lane_tile_;  // with `fit_in_warp`: the tile that would start at this lane's id
  int count_;
};

}  // namespace sgmm::stream
