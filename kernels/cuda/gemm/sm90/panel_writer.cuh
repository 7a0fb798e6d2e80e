// The epilogue of a warpgroup that has whole sums of a panel in its registers.
//
// A warp that is nearly alone on its scheduler waits 10 cycles or more for each instruction that
// needs the last one's result. So this code has few branches, and no address depends on another.

#pragma once

#include <array>

#include "kernels/cuda/gemm/sm90/multiplier.cuh"
#include "kernels/cuda/gemm/sm90/staged_results.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
class PanelWriter {
 public:
  // A lane's part of a group of kMmaTokens.
  using Sums = Cell<typename F::Sum, 1>;

  // For the `panel`-th of the tile.
  __device__ PanelWriter(const TileArgs& args, const WarpgroupRole& role,
                         const WgmmaTile<F, kTokens>& tile, int panel)
      : args_(args),
        out_(tile.EpilogueOf(args)),
        role_(role),
        tile_(tile),
        panel_row_(tile.Panel(args, panel) * F::Layout().rows()),
        row_(panel_row_ + LaneRows(role).first()),
        channels_(OfRows(out_.channel_scales)),
        bias_(OfRows(out_.bias)),
        token_scales_(out_.token_scales + tile.first_token + LaneToken(0)) {
    // With limbs, only the first of a token's rows has a result.
    const bool has_results = row_ < out_.n && LaneToken(0) % (1 << LimbShift()) == 0;
    tokens_ = has_results ? tile.tokens - LaneToken(0) : 0;
    y_ = int64_t{(tile.first_token + LaneToken(0)) >> LimbShift()} * Columns() + row_;
  }

  // Keeps the compiler from putting off what the constructor works out.
  __device__ void Pin() { asm volatile("" : "+r"(tokens_), "+l"(y_), "+l"(token_scales_)); }

  // The whole tile.
  __device__ void Write(const WgmmaSums<F, kTokens>& sums, const CUtensorMap& y,
                        uint32_t shared) const {
    if (panel_row_ >= out_.n) return;
    if ((F::kGrouped || kTokens >= kLeastStagedTokens) && args_.wgmma.stages_y) {
      return Stage(sums, StagedResults<F, kTokens>(args_, tile_, y, shared));
    }
#pragma unroll
    for (int token = 0; token < kTokens; token += kPassTokens) {
      if (token > 0 && token >= tile_.tokens) break;
      Write<kPassGroups>(&sums.cells[token / kMmaTokens], token);
    }
  }

  // So many groups, from the tile's `token` on.
  template <int kGroups>
  __device__ void Write(const Sums* sums, int token) const {
    if (out_.dtype == DType::kFloat32) {
      const auto values = BitCast<std::array<float2, 2 * kGroups>>(Finish<kGroups>(sums, token));
      uint32_t kept = ~0U;
      if (kSifts && out_.sieve) {
        kept = Sift(token, values);
        if (!__any_sync(~0U, kept != 0)) return;
      }
      return Store<float>(token, values, kept);
    }
    Store<uint16_t>(token, Narrowed<kGroups>(sums, token));
  }

  // The same under a gate, whose up projection is the panel of `twin`.
  template <int kGroups>
  __device__ void WriteGated(const Sums* gates, const PanelWriter& twin, const Sums* ups,
                             int token) const {
    std::array pairs = Narrowed<kGroups>(gates, token);
    GatePairs(out_, pairs, twin.Narrowed<kGroups>(ups, token));
    Store<uint16_t>(token, pairs);
  }

 private:
  static constexpr int kBoxesTokens = kWarpgroupWarps * kStagedBoxTokens;
  // Passes are short where registers are.
  static constexpr int kPassTokens =
      std::min(kTokens, kMostWorkers<F, kTokens> == 3 ? kBoxesTokens / 2 : kBoxesTokens);
  static constexpr int kPassGroups = kPassTokens / kMmaTokens;
  // Sparse kernels have no registers to spare for a sieve, nor have the costlier decoders at 128.
  static constexpr bool kSifts =
      !F::kGrouped && F::kSparsity == Sparsity::kDense && kTokens > kLoneTokenWidth &&
      !(kTokens == 128 && (F::Layout().bundles_params() || F::Layout().picks_from_tables));
  static constexpr bool kTakesLimbs = SizeOf(F::Decoder::kOperand) == 2;

  // From the lane's first token to its i-th.
  __device__ static constexpr int Distance(int i) { return i / 2 * kMmaTokens + i % 2; }
  __device__ int LimbShift() const { return kTakesLimbs ? out_.limb_shift : 0; }
  __device__ int Columns() const { return F::kGrouped ? out_.columns() : out_.n; }

  __device__ float2 OfRows(const float* values) const {
    if (values == nullptr) return {};
    return {values[min(row_, out_.n - 1)], values[min(row_ + 1, out_.n - 1)]};
  }

  // As [token][row].
  template <int kGroups>
  __device__ std::array<float, 4 * kGroups> Finish(const Sums* sums, int token) const {
    std::array<float, 4 * kGroups> values;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      values[i] = static_cast<float>(sums[i / 4].strips[0].value[i % 2 * 2 + i / 2 % 2]);
      if (F::Decoder::kSumScale != 1) values[i] *= F::Decoder::kSumScale;
    }
    if (LimbShift() > 0) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        if (i % 4 < 2) values[i] = AddLimbs(out_, values[i], values[i + 2]);
      }
    }
    const float* scales = token_scales_ + token;
    const auto of_token = [scales](int i) {
      if (F::kGrouped) return scales[Distance(i / 2)];  // An expert's rows may start anywhere.
      const float2 two = *reinterpret_cast<const float2*>(scales + i / 4 * kMmaTokens);
      return i % 4 < 2 ? two.x : two.y;
    };
    ApplyEpilogue(
        out_, values, [this](int i) { return i % 2 == 0 ? channels_.x : channels_.y; }, of_token,
        [this](int i) { return i % 2 == 0 ? bias_.x : bias_.y; });
    return values;
  }

  // Both rows for each token.
  template <int kGroups>
  __device__ std::array<uint32_t, 2 * kGroups> Narrowed(const Sums* sums, int token) const {
    return NarrowPairs(out_.dtype, Finish<kGroups>(sums, token));
  }

  // Marks the runs that the sieve drops, and returns a bit for each value that is to be stored. A
  // warp's rows are one run, and every fourth lane has the same tokens.
  template <size_t kCount>
  __device__ uint32_t Sift(int token, const std::array<float2, kCount>& values) const {
    static_assert(Sieve::kRun * kWarpgroupWarps == F::Layout().rows() && kCount <= 16);
    const uint32_t first = (tile_.first_token + LaneToken(0) + token) >> LimbShift();
    const int pitch = kMmaTokens >> LimbShift();
    const float* bounds = out_.sieve.bounds + first;
    uint32_t kept = row_ < out_.n ? 0 : ~0U;  // A lane without rows could not mark its run.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float bound = bounds[i / 2 * pitch + i % 2];
      const auto [x, y] = values[i];
      const bool drops = (x < bound) & (y < bound) & (fminf(x, y) > -INFINITY);
      if (!drops) kept |= 1U << i;
    }
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) kept |= __shfl_xor_sync(~0U, kept, lanes);
    const uint32_t tokens = max(tokens_ - token, 0);
    const uint32_t count =
        min(tokens / kMmaTokens * 2 + min(tokens % kMmaTokens, 2U), uint32_t{kCount});
    const uint32_t results = ((1U << count) - 1) & (LimbShift() == 0 ? ~0U : 0x5555);
    // Each of those eight lanes marks one group of tokens.
    const int group = role_.lane / 4;
    const uint32_t dropped = (results & ~kept) >> 2 * group;
    uint8_t* mark = out_.sieve.MarkOf(first + group * pitch, row_);
    ptx::StoreIf((dropped & 1) != 0, mark, uint8_t{1});
    ptx::StoreIf((dropped & 2) != 0, mark + out_.sieve.pitch, uint8_t{1});
    return kept & results;
  }

  template <typename Element, typename Two, size_t kCount>
  __device__ void Store(int token, const std::array<Two, kCount>& values,
                        uint32_t kept = ~0U) const {
    const int even_tokens = tokens_ - token;
    const int odd_tokens = LimbShift() == 0 ? even_tokens : 0;
    const int columns = Columns();
    Element* even = static_cast<Element*>(out_.y) + y_ + int64_t{token >> LimbShift()} * columns;
    Element* odd = even + columns;
    const int64_t pitch = int64_t{kMmaTokens >> LimbShift()} * columns;
    const auto for_each = [&](const auto& store) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        store(Distance(i) < (i % 2 == 0 ? even_tokens : odd_tokens) && (kept >> i) % 2 != 0,
              (i % 2 == 0 ? even : odd) + i / 2 * pitch, values[i]);
      }
    };
    if (columns % 2 == 0) [[likely]] {
      return for_each([](bool wanted, Element* to, Two two) { ptx::StoreIf(wanted, to, two); });
    }
    for_each([&](bool wanted, Element* to, Two two) {
      const auto elements = BitCast<std::array<Element, 2>>(two);
      ptx::StoreIf(wanted, to, elements[0]);
      ptx::StoreIf(wanted && row_ + 1 < columns, to + 1, elements[1]);
    });
  }

  // Under a gate, a worker and its twin write the results of both.
  __device__ void Stage(const WgmmaSums<F, kTokens>& sums,
                        const StagedResults<F, kTokens>& staged) const {
    const bool gates = F::kGrouped && out_.gate;
    const int barrier = 2 + (gates ? role_.worker / 2 : role_.worker);
    const auto sync = [&] { ptx::SyncThreads(barrier, (gates ? 2 : 1) * kWarpgroupThreads); };
    const uint32_t places[] = {staged.At(role_.worker, LaneToken(0), row_ - panel_row_),
                               staged.At(role_.worker, LaneToken(0) + 1, row_ - panel_row_)};
    ptx::WaitForStores();
    sync();
#pragma unroll
    for (int first = 0; first < kTokens; first += kBoxesTokens) {
      if (first > 0 && first >= tile_.tokens) break;
#pragma unroll
      for (int token = first; token < std::min(first + kBoxesTokens, kTokens);
           token += kPassTokens) {
        const std::array pairs = Narrowed<kPassGroups>(&sums.cells[token / kMmaTokens], token);
#pragma unroll
        for (int i = 0; i < 2 * kPassGroups; ++i) {
          ptx::StoreShared(places[i % 2] + (token + i / 2 * kMmaTokens) * kStagedBytes, pairs[i]);
        }
      }
      if (gates) continue;
      ptx::FenceForTma();
      sync();
      staged.Send(role_.worker, first + role_.warp * kStagedBoxTokens, panel_row_);
    }
    if (!gates) return;
    sync();
    const int panel = role_.worker / 2 * 2;
    staged.SendGated(panel, tile_.Panel(args_, panel) * F::Layout().rows());
  }

  const TileArgs& args_;
  std::conditional_t<F::kGrouped, Epilogue, const Epilogue&> out_;
  const WarpgroupRole& role_;
  const WgmmaTile<F, kTokens>& tile_;
  int panel_row_;
  int row_;  // The first of this lane's two.
  float2 channels_;
  float2 bias_;
  // These count from the lane's first token.
  const float* token_scales_;
  int tokens_;
  int64_t y_;  // The index of its first result.
};

}  // namespace quantd::cuda
