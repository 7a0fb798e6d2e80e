// The workers of fp8 for many tokens, which compute Y and not its transpose.
//
// Codes that need no decoding can be the operand that wgmma reads from shared memory. A worker then
// takes 64 tokens by both panels, and a lane has only two tokens in its accumulators. So the scales
// of block-wise FP8 cost it four loads a slab, where the transposed product needs one for every
// other accumulator.

#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/gemm/shared_tiles.cuh"
#include "kernels/cuda/gemm/sm90/producers.cuh"
#include "kernels/cuda/gemm/sm90/staged_results.cuh"

namespace quantd::cuda {

// For one segment.
template <typename F, int kTokens>
class SharedWeightsWorker {
 public:
  __device__ SharedWeightsWorker(const TileArgs& args, const WarpgroupRole& role,
                                 const WgmmaTile<F, kTokens>& tile)
      : args_(args), role_(role), tile_(tile) {}

  // While it adds the sums of one turn to the totals, the other worker has the tensor cores.
  __device__ void Multiply(int steps, TokenReader& reader) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      reader.ring.WaitUntilFull();
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (HasTokens(turn)) MultiplyTurn(reader.ring.address(), turn);
      }
      reader.Leave</*kInRun=*/false>();
      reader.Free();
    }
  }

  // For two blocks that split K. The second passes its totals through its rings, which are no
  // longer needed. True in the first, which then has the whole sums.
  __device__ bool JoinSplits(void* rings) {
    const bool is_first = cute::block_rank_in_cluster() == 0;
    auto* own = static_cast<float4*>(rings) + threadIdx.x;
    const auto for_each = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < kTurns * kSums / 4; ++i) {
        if (HasTokens(4 * i / kSums)) body(&totals_[0][0] + 4 * i, i * 2 * kWarpgroupThreads);
      }
    };
    SyncWorkers<kWarpgroupWarps>(args_);
    if (!is_first) for_each([&](float* v, int at) { own[at] = {v[0], v[1], v[2], v[3]}; });
    ptx::ArriveWithCluster();
    ptx::WaitForCluster();
    if (!is_first) return false;
    const float4* other = cooperative_groups::cluster_group::map_shared_rank(own, 1);
    for_each([&](float* v, int at) {
      const float4 part = other[at];
      v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
    });
    return true;
  }

  __device__ void Write(const CUtensorMap& y, uint32_t shared) const {
    const Epilogue& out = tile_.EpilogueOf(args_);
    if (!args_.wgmma.stages_y) {
      return Finish(out, [&](int panel, int token, int row, float2 pair) {
        const int column = tile_.Panel(args_, panel) * F::Layout().rows() + row;
        if (token < tile_.tokens) StorePair(out, tile_.first_token + token, column, pair);
      });
    }
    const StagedResults<F, kTokens> staged(args_, role_, tile_, shared);
    const auto stage = [&]<DType kType>() {
      Finish(out, [&](int panel, int token, int row, float2 pair) {
        ptx::StoreShared(staged.At(panel, token, row), Half2<kType>::Of(pair.x, pair.y).bits);
      });
    };
    staged.WaitForRoom();
    if (out.dtype == DType::kFloat16) {
      stage.template operator()<DType::kFloat16>();
    } else {
      stage.template operator()<DType::kBFloat16>();
    }
    staged.Flush(y);
  }

 private:
  static constexpr int kTurns = kTokens / kWorkerTokens / 2;
  // Of a lane, as [panel][group of 8 rows][its token][its row].
  static constexpr int kSums = kSharedPanels * 32;
  static constexpr int kTokenBytes = TokenBytes(F::Layout());

  __device__ int FirstToken(int turn) const { return (2 * turn + role_.worker) * kWorkerTokens; }
  __device__ bool HasTokens(int turn) const { return FirstToken(turn) < tile_.tokens; }
  __device__ int LanesToken(int turn, int index) const {
    return FirstToken(turn) + 16 * role_.warp + 8 * index + role_.lane / 4;
  }

  __device__ void MultiplyTurn(uint32_t address, int turn) {
    const SharedStage<F> stage(args_, address);
    const uint64_t tokens =
        ptx::DescribeOperand<kTokenBytes>(address + FirstToken(turn) * kTokenBytes);
    const uint64_t weights = ptx::DescribeOperand<kTokenBytes>(stage.codes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < F::kFragments; ++i) {
      const int offset = i * kFragmentRowBytes / 16;
      ptx::StartSharedWgmma(tokens + offset, weights + offset, /*adds=*/i > 0, sums_,
                            std::make_integer_sequence<int, kSums>());
    }
    cute::warpgroup_commit_batch();

    float factors[kSharedPanels][2];
    if constexpr (F::kScalesSums) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t of_token = FloatToBits(1);
        ptx::LoadSharedIf(args_.span_scales != nullptr,
                          stage.token_scales() + 4 * (tile_.first_token % 4 + LanesToken(turn, i)),
                          of_token);
#pragma unroll
        for (int panel = 0; panel < kSharedPanels; ++panel) {
          const uint32_t of_panel =
              ptx::LoadShared<1>(stage.weight_scales() + panel * stage.kWeightScaleBytes)[0];
          factors[panel][i] = BitsToFloat(of_token) * BitsToFloat(of_panel);
          cute::warpgroup_fence_operand(factors[panel][i]);
        }
      }
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      cute::warpgroup_fence_operand(sums_[i]);
      float& total = totals_[turn][i];
      total = F::kScalesSums ? fmaf(sums_[i], factors[i / 32][i / 2 % 2], total) : total + sums_[i];
    }
  }

  // Calls put(panel, token, row, results) for each two rows of this lane, all within the tile.
  template <typename Put>
  __device__ void Finish(const Epilogue& out, const Put& put) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!HasTokens(turn)) break;
      float factors[2] = {out.alpha, out.alpha};
      if (out.token_scales != nullptr) {
        factors[0] *= out.token_scales[tile_.first_token + LanesToken(turn, 0)];
        factors[1] *= out.token_scales[tile_.first_token + LanesToken(turn, 1)];
      }
#pragma unroll
      for (int pair = 0; pair < kSums / 4; ++pair) {
        // SlabLayout::CodeBit puts neighbouring rows into neighbouring groups.
        const int row = pair % 8 * 8 + role_.lane % 4 * 2;
        const int column = tile_.Panel(args_, pair / 8) * F::Layout().rows() + row;
        const auto of_rows = [&](const float* values, float absent) {
          if (values == nullptr) return float2{absent, absent};
          return float2{values[min(column, out.n - 1)], values[min(column + 1, out.n - 1)]};
        };
        const float2 channels = of_rows(out.channel_scales, 1);
        const float2 bias = of_rows(out.bias, 0);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float* sum = &totals_[turn][pair / 2 * 8 + 2 * i + pair % 2];
          float2 results = {fmaf(sum[0] * channels.x, factors[i], bias.x),
                            fmaf(sum[4] * channels.y, factors[i], bias.y)};
          if (out.rectifies) results = {Rectify(results.x), Rectify(results.y)};
          put(pair / 8, LanesToken(turn, i), row, results);
        }
      }
    }
  }

  __device__ static void StorePair(const Epilogue& out, int token, int column, float2 pair) {
    const int64_t at = int64_t{token} * out.n + column;
    if (out.dtype == DType::kFloat32) {
      if (column < out.n) static_cast<float*>(out.y)[at] = pair.x;
      if (column + 1 < out.n) static_cast<float*>(out.y)[at + 1] = pair.y;
      return;
    }
    const uint32_t both = Narrow(out.dtype, pair.x, pair.y);
    if (column < out.n) static_cast<uint16_t*>(out.y)[at] = both;
    if (column + 1 < out.n) static_cast<uint16_t*>(out.y)[at + 1] = both >> 16;
  }

  const TileArgs& args_;
  const WarpgroupRole& role_;
  const WgmmaTile<F, kTokens>& tile_;
  float sums_[kSums] = {};
  float totals_[kTurns][kSums] = {};
};

}  // namespace quantd::cuda
