// The epilogue of a warpgroup that has the whole sums of its panel, straight from its registers.

#pragma once

#include <array>
#include <bit>

#include "kernels/cuda/gemm/sm90/multiplier.cuh"
#include "kernels/cuda/gemm/sm90/staged_results.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
class PanelWriter {
 public:
  __device__ PanelWriter(const TileArgs& args, const WarpgroupRole& role,
                         const WgmmaTile<F, kTokens>& tile)
      : args_(args),
        out_(tile.EpilogueOf(args)),
        role_(role),
        tile_(tile),
        panel_row_(tile.Panel(args, role.panel) * F::Layout().rows()),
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
    const bool stages = (F::kGrouped || kTokens >= kLeastStagedTokens) && args_.wgmma.stages_y;
    const StagedResults<F, kTokens> staged(args_, role_, tile_, shared);
    const RowFactors factors{OfRows(out_.channel_scales), OfRows(out_.bias)};
    if (stages) staged.WaitForRoom();
#pragma unroll
    for (int token = 0; token < kTokens; token += kPassTokens) {
      if (token == 0 || token < tile_.tokens) WritePass(sums, factors, token, stages, staged);
    }
    if (stages) staged.Flush(y);
  }

 private:
  // Passes are short where registers are.
  static constexpr int kPassTokens =
      std::min(kTokens, kMostWorkers<F, kTokens> == 3 ? 32 : kLeastStagedTokens);
  // A lane has two rows for each of these tokens of a pass.
  static constexpr int kLaneTokens = kPassTokens / 4;
  static constexpr bool kTakesLimbs = SizeOf(F::Decoder::kOperand) == 2;

  struct RowFactors {
    float2 channels;
    float2 bias;
  };

  // `token` is the pass's first, within the tile.
  __device__ void WritePass(const WgmmaSums<F, kTokens>& sums, const RowFactors& factors, int token,
                            bool stages, const StagedResults<F, kTokens>& staged) const {
    float2 values[kLaneTokens];
    Finish(sums, factors, token, values);
    if (out_.dtype == DType::kFloat32) return Store<float>(token, values);
    uint32_t pairs[kLaneTokens];
    if (out_.dtype == DType::kFloat16) {
      ForEach([&](int i) { pairs[i] = Narrow(DType::kFloat16, values[i].x, values[i].y); });
    } else {
      ForEach([&](int i) { pairs[i] = Narrow(DType::kBFloat16, values[i].x, values[i].y); });
    }
    if (!stages) return Store<uint16_t>(token, pairs);
    ForEach([&](int i) {
      ptx::StoreShared(staged.At(role_.worker, LaneToken(0) + i % 2, row_ - panel_row_) +
                           (token + Distance(i - i % 2)) * kStagedBytes,
                       pairs[i]);
    });
  }

  template <typename Body>
  __device__ static void ForEach(const Body& body) {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) body(i);
  }
  // From the lane's first token to its i-th.
  __device__ static constexpr int Distance(int i) { return i / 2 * kMmaTokens + i % 2; }

  __device__ float2 OfRows(const float* values) const {
    if (values == nullptr) return {};
    return {values[min(row_, out_.n - 1)], values[min(row_ + 1, out_.n - 1)]};
  }

  // The arithmetic of RowWriter, less its multiplications by 1.
  __device__ void Finish(const WgmmaSums<F, kTokens>& sums, const RowFactors& factors, int token,
                         float2 (&values)[kLaneTokens]) const {
    const float2 bias = factors.bias;
    const auto scale = [&values](int i, float2 by) {
      values[i] = {values[i].x * by.x, values[i].y * by.y};
    };
    ForEach([&](int i) {
      const auto& of_group = sums.cells[token / kMmaTokens + i / 2].strips[0].value;
      values[i] = {static_cast<float>(of_group[i % 2]), static_cast<float>(of_group[2 + i % 2])};
      constexpr float kScale = F::Decoder::kSumScale;
      if (kScale != 1) scale(i, {kScale, kScale});
    });
    if (kTakesLimbs && out_.limb_shift > 0) {
#pragma unroll
      for (int i = 0; i < kLaneTokens; i += 2) {
        values[i] = {AddLimbs(out_, values[i].x, values[i + 1].x),
                     AddLimbs(out_, values[i].y, values[i + 1].y)};
      }
    }
    if (out_.channel_scales != nullptr) ForEach([&](int i) { scale(i, factors.channels); });
    if (out_.token_scales != nullptr) {
      const float* first = out_.token_scales + tile_.first_token + token + LaneToken(0);
#pragma unroll
      for (int i = 0; i < kLaneTokens; i += 2) {
        // An expert's rows may start anywhere.
        const float2 two = F::kGrouped ? float2{first[Distance(i)], first[Distance(i) + 1]}
                                       : *reinterpret_cast<const float2*>(first + Distance(i));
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
    // With limbs, only the first of a token's rows has a result.
    const int shift = kTakesLimbs ? out_.limb_shift : 0;
    const bool has_results = row_ < out_.n && LaneToken(0) % (1 << shift) == 0;
    const int even_tokens = has_results ? tile_.tokens - token - LaneToken(0) : 0;
    const int odd_tokens = shift == 0 ? even_tokens : 0;
    Element* to = static_cast<Element*>(out_.y) +
                  int64_t{(tile_.first_token + token + LaneToken(0)) >> shift} * out_.n + row_;
    const auto walk = [&](const auto& store) {
      ForEach([&](int i) {
        if (Distance(i) < (i % 2 == 0 ? even_tokens : odd_tokens)) store(values[i]);
        to += (i % 2 == 0 ? 1 : (kMmaTokens >> shift) - 1) * int64_t{out_.n};
      });
    };
    if (out_.n % 2 == 0) return walk([&](Two two) { *reinterpret_cast<Two*>(to) = two; });
    walk([&](Two two) {
      const auto elements = std::bit_cast<std::array<Element, 2>>(two);
      to[0] = elements[0];
      if (row_ + 1 < out_.n) to[1] = elements[1];
    });
  }

  const TileArgs& args_;
  std::conditional_t<F::kGrouped, Epilogue, const Epilogue&> out_;
  const WarpgroupRole& role_;
  const WgmmaTile<F, kTokens>& tile_;
  int panel_row_;
  int row_;  // The first of this lane's two.
};

}  // namespace quantd::cuda
