// The epilogue of a warpgroup that has the whole sums of its panel, straight from its registers.
//
// All blocks end their tiles at about the same time, and L2 takes microseconds to swallow that. So
// where there is room the results wait in shared memory, and TMA writes them under the
// next tile.

#pragma once

#include <array>
#include <bit>

#include "kernels/cuda/gemm/sm90/multiplier.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
class PanelWriter {
 public:
  __device__ PanelWriter(const TileArgs& args, const WarpgroupRole& role,
                         const WgmmaTile<F, kTokens>& tile)
      : args_(args),
        out_(args.epilogue),
        role_(role),
        tile_(tile),
        panel_row_((tile.first_panel + role.panel) * F::Layout().rows()),
        row_(panel_row_ + LaneRows(role).first()) {}

  // Otherwise the epilogue would start with trips to memory. Each sector is asked for only once:
  // thousands of requests for one would hold up the weights that share its slice of L2.
  __device__ void PrefetchFactors() const {
    constexpr int kSectorFloats = 8;
    const int offset = role_.lane * kSectorFloats;
    const float* of_rows = role_.warp == 0 ? out_.channel_scales : out_.bias;
    if (role_.k_slab == 0 && role_.warp < 2 && of_rows != nullptr &&
        offset < min(F::Layout().rows(), out_.n - panel_row_)) {
      ptx::PrefetchToL1(of_rows + panel_row_ + offset);
    }
    if (role_.worker == 0 && role_.warp == 2 && out_.token_scales != nullptr &&
        offset < tile_.tokens) {
      ptx::PrefetchToL1(out_.token_scales + tile_.first_token + offset);
    }
  }

  __device__ void Write(const WgmmaSums<F, kTokens>& sums, const CUtensorMap& y,
                        uint32_t shared) const {
    if (panel_row_ >= out_.n) return;
    const bool stages = kTokens >= kLeastStagedTokens && args_.wgmma.stages_y;
    const uint32_t box =
        shared + args_.wgmma.scratch_offset + role_.worker * kTokens * kStagedBytes;
    const bool stores = threadIdx.x % kWarpgroupThreads == 0;
    if (stages) {
      if (stores) ptx::WaitForStores();
      SyncWorker();
    }
#pragma unroll
    for (int token = 0; token < kTokens; token += kPassTokens) WritePass(sums, token, stages, box);
    if (!stages) return;
    ptx::FenceForTma();
    SyncWorker();
    if (stores) ptx::StoreBox(box, y, tile_.first_token, 2 * panel_row_);
  }

 private:
  // Passes are short where registers are.
  static constexpr int kPassTokens = kMostWorkers<F, kTokens> == 3 ? 32 : kTokens;
  // A lane has two rows for each of these tokens of a pass.
  static constexpr int kLaneTokens = kPassTokens / 4;

  __device__ void SyncWorker() const { ptx::SyncThreads(2 + role_.worker, kWarpgroupThreads); }

  // `token` is the pass's first, within the tile.
  __device__ void WritePass(const WgmmaSums<F, kTokens>& sums, int token, bool stages,
                            uint32_t box) const {
    float2 values[kLaneTokens];
    Finish(sums, token, values);
    if (out_.dtype == DType::kFloat32) return Store<float>(token, values);
    uint32_t pairs[kLaneTokens];
    if (out_.dtype == DType::kFloat16) {
      ForEach([&](int i) { pairs[i] = Narrow(DType::kFloat16, values[i].x, values[i].y); });
    } else {
      ForEach([&](int i) { pairs[i] = Narrow(DType::kBFloat16, values[i].x, values[i].y); });
    }
    if (stages) return Stage(box + token * kStagedBytes, pairs);
    Store<uint16_t>(token, pairs);
  }

  template <typename Body>
  __device__ static void ForEach(const Body& body) {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) body(i);
  }
  // From the lane's first token to its i-th.
  __device__ static constexpr int Distance(int i) { return i / 2 * kMmaTokens + i % 2; }

  __device__ float2 OfRows(const float* values) const {
    return {values[min(row_, out_.n - 1)], values[min(row_ + 1, out_.n - 1)]};
  }

  // The arithmetic of RowWriter, less its multiplications by 1.
  __device__ void Finish(const WgmmaSums<F, kTokens>& sums, int token,
                         float2 (&values)[kLaneTokens]) const {
    const float2 bias = out_.bias != nullptr ? OfRows(out_.bias) : float2{};
    const auto scale = [&values](int i, float2 by) {
      values[i] = {values[i].x * by.x, values[i].y * by.y};
    };
    ForEach([&](int i) {
      const auto& of_group = sums.cells[token / kMmaTokens + i / 2].strips[0].value;
      values[i] = {static_cast<float>(of_group[i % 2]), static_cast<float>(of_group[2 + i % 2])};
      constexpr float kScale = F::Decoder::kSumScale;
      if (kScale != 1) scale(i, {kScale, kScale});
    });
    if (out_.channel_scales != nullptr) {
      const float2 channels = OfRows(out_.channel_scales);
      ForEach([&](int i) { scale(i, channels); });
    }
    if (out_.token_scales != nullptr) {
      const float* first = out_.token_scales + tile_.first_token + token + LaneToken(0);
#pragma unroll
      for (int i = 0; i < kLaneTokens; i += 2) {
        const float2 two = *reinterpret_cast<const float2*>(first + Distance(i));
        scale(i, {two.x, two.x});
        scale(i + 1, {two.y, two.y});
      }
    }
    if (out_.alpha != 1) ForEach([&](int i) { scale(i, {out_.alpha, out_.alpha}); });
    ForEach([&](int i) { values[i] = {values[i].x + bias.x, values[i].y + bias.y}; });
    if (out_.rectifies) {
      ForEach([&](int i) { values[i] = {Rectify(values[i].x), Rectify(values[i].y)}; });
    }
  }

  template <typename Element, typename Two>
  __device__ void Store(int token, const Two (&values)[kLaneTokens]) const {
    const int tokens = row_ < out_.n ? tile_.tokens - token - LaneToken(0) : 0;
    Element* to = static_cast<Element*>(out_.y) +
                  int64_t{tile_.first_token + token + LaneToken(0)} * out_.n + row_;
    const auto walk = [&](const auto& store) {
      ForEach([&](int i) {
        if (Distance(i) < tokens) store(values[i]);
        to += (Distance(i + 1) - Distance(i)) * int64_t{out_.n};
      });
    };
    if (out_.n % 2 == 0) return walk([&](Two two) { *reinterpret_cast<Two*>(to) = two; });
    walk([&](Two two) {
      const auto elements = std::bit_cast<std::array<Element, 2>>(two);
      to[0] = elements[0];
      if (row_ + 1 < out_.n) to[1] = elements[1];
    });
  }

  // As [token][row], swizzled as the map expects, which also spreads a warp over all banks.
  __device__ void Stage(uint32_t to, const uint32_t (&pairs)[kLaneTokens]) const {
    const int byte = 2 * (row_ - panel_row_);
    ForEach([&](int i) {
      const int token = LaneToken(0) + i % 2;
      ptx::StoreShared(to + (token + Distance(i - i % 2)) * kStagedBytes + (byte ^ 16 * token),
                       pairs[i]);
    });
  }

  const TileArgs& args_;
  const Epilogue& out_;
  const WarpgroupRole& role_;
  const WgmmaTile<F, kTokens>& tile_;
  int panel_row_;
  int row_;  // The first of this lane's two.
};

}  // namespace quantd::cuda
