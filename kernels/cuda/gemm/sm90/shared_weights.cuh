// The workers of fp8 for many tokens, which compute Y and not its transpose.
//
// Codes that need no decoding can be the operand that wgmma reads from shared memory. A worker then
// takes 64 tokens by both panels, and a lane has only two tokens in its accumulators. So the scales
// of block-wise FP8 cost it four loads a slab, where the transposed product needs one for every
// other accumulator.

#pragma once

#include <array>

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

  __device__ void Multiply(int steps, TokenReader& reader) {
    const auto start = [&](Product& product) {
      reader.ring.WaitUntilFull();
      Start(reader.ring.address(), product);
    };
    const auto leave = [&] { reader.Leave</*kInRun=*/false>(); };
    Product even;
    if (!HasTokens()) {
#pragma unroll 1
      for (; steps > 0; --steps) {
        reader.ring.WaitUntilFull();
        leave();
        reader.Free();
      }
    } else if constexpr (kWorkers == kMostSharingWorkers) {
      // While it adds one product to the totals, the other workers have the tensor cores.
#pragma unroll 1
      for (; steps > 0; --steps) {
        start(even);
        leave();
        cute::warpgroup_wait<0>();
        reader.Free();
        Add(even);
      }
    } else {
      // One other worker is too few for that, but two have the registers to start a product early.
      Product odd;
      const auto step = [&](Product& last, Product& next) {
        start(next);
        cute::warpgroup_wait<1>();
        reader.Free();
        leave();
        Add(last);
      };
      const auto end = [&](Product& last) {
        cute::warpgroup_wait<0>();
        reader.Free();
        Add(last);
      };
      start(even);
      leave();
#pragma unroll 1
      for (; steps > 2; steps -= 2) {
        step(even, odd);
        step(odd, even);
      }
      if (steps == 1) return end(even);
      step(even, odd);
      end(odd);
    }
  }

  // For two blocks that split K. The second passes its totals through its rings, which are no
  // longer needed. True in the first, which then has the whole sums.
  __device__ bool JoinSplits(uint32_t rings) {
    const bool is_first = cute::block_rank_in_cluster() == 0;
    const auto for_each = [&](uint32_t start, const auto& body) {
      if (!HasTokens()) return;
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        body(&totals_[4 * i],
             start + (i * kWorkers * kWarpgroupThreads + threadIdx.x) * sizeof(float4));
      }
    };
    SyncWorkers<kWarpgroupWarps>(args_);
    if (!is_first) {
      for_each(rings, [](const float* v, uint32_t address) {
        ptx::StoreShared(address, BitCast<ptx::Words<4>>(std::array{v[0], v[1], v[2], v[3]}));
      });
    }
    ptx::ArriveWithCluster();
    ptx::WaitForCluster();
    if (!is_first) return false;
    for_each(ptx::InBlock(rings, 1), [](float* v, uint32_t address) {
      const ptx::Words<4> part = ptx::LoadInCluster(address);
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] += BitsToFloat(part[i]);
    });
    return true;
  }

  // A warp has whole boxes of the staged results, so it waits for no other.
  __device__ void Write(const CUtensorMap& y, uint32_t shared) const {
    const Epilogue& out = tile_.EpilogueOf(args_);
    if (WarpsToken() >= tile_.tokens) return;
    if (!args_.wgmma.stages_y) [[unlikely]]
      return Store(out);
    const StagedResults<F, kTokens> staged(args_, tile_, y, shared);
    ptx::WaitForStores();
    __syncwarp();
    const auto stage = [&](int panel, const Pairs& pairs) {
#pragma unroll
      for (int i = 0; i < kPanelSums / 2; i += 4) {
        const int row = 4 * i + role_.lane / 16 * 8;
        ptx::StoreMatrices(staged.At(panel, WarpsToken() + role_.lane % 16, row), &pairs[i]);
      }
      ptx::FenceForTma();
      __syncwarp();
      staged.Send(panel, WarpsToken(), PanelsRow(panel));
    };
    Pairs pairs = NarrowPairs(out.dtype, Finish(out, 0));
    if (!F::kGrouped || !out.gate) stage(0, pairs);
    if (PanelsRow(1) >= out.n) return;
    const Pairs second = NarrowPairs(out.dtype, Finish(out, 1));
    if (F::kGrouped && out.gate) {
      GatePairs(out, pairs, second);
      stage(0, pairs);
    } else {
      stage(1, second);
    }
  }

 private:
  static constexpr int kWorkers = kMostWorkers<F, kTokens>;
  // Of a lane, as [panel][group of 8 rows][its token][its row].
  static constexpr int kPanelSums = 32;
  static constexpr int kSums = kSharedPanels * kPanelSums;
  static constexpr int kTokenBytes = TokenBytes(F::Layout());
  using Pairs = std::array<uint32_t, kPanelSums / 2>;

  // Of a step.
  struct Product {
    float sums[kSums];
    float factors[kSharedPanels][2];  // With block-wise scales, for each of the lane's tokens.
  };

  __device__ int FirstToken() const { return role_.worker * kWorkerTokens; }
  __device__ int WarpsToken() const { return FirstToken() + kStagedBoxTokens * role_.warp; }
  __device__ int PanelsRow(int panel) const {
    return tile_.Panel(args_, panel) * F::Layout().rows();
  }
  __device__ bool HasTokens() const { return FirstToken() < tile_.tokens; }
  __device__ int LanesToken(int index) const { return WarpsToken() + 8 * index + role_.lane / 4; }

  __device__ void Start(uint32_t address, Product& product) const {
    const SharedStage<F> stage(args_, address);
    const uint64_t tokens = ptx::DescribeOperand<kTokenBytes>(address + FirstToken() * kTokenBytes);
    const uint64_t weights = ptx::DescribeOperand<kTokenBytes>(stage.codes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < F::kFragments; ++i) {
      const int offset = i * kFragmentRowBytes / 16;
      ptx::StartSharedWgmma(tokens + offset, weights + offset, /*adds=*/i > 0, product.sums,
                            std::make_integer_sequence<int, kSums>());
    }
    cute::warpgroup_commit_batch();
    auto& factors = product.factors;
    if constexpr (F::kScalesSums) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t of_token = FloatToBits(1);
        ptx::LoadSharedIf(args_.span_scales != nullptr,
                          stage.token_scales() + 4 * (tile_.first_token % 4 + LanesToken(i)),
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
  }

  __device__ void Add(Product& product) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float& sum = product.sums[i];
      cute::warpgroup_fence_operand(sum);
      totals_[i] = F::kScalesSums
                       ? fmaf(sum, product.factors[i / kPanelSums][i / 2 % 2], totals_[i])
                       : totals_[i] + sum;
      cute::warpgroup_fence_operand(totals_[i]);
    }
  }

  // The lane's results, as [group of 8 rows][its token][its row].
  __device__ std::array<float, kPanelSums> Finish(const Epilogue& out, int panel) const {
    std::array<float, kPanelSums> values;
#pragma unroll
    for (int i = 0; i < kPanelSums; ++i) {
      // SlabLayout::CodeBit puts neighbouring rows into neighbouring groups.
      values[i] = totals_[panel * kPanelSums + i / 8 * 8 + i % 2 * 4 + (i & 2) + i / 4 % 2];
    }
    const int first = PanelsRow(panel) + role_.lane % 4 * 2;
    const auto of_rows = [&](const float* factors) {
      const int rows = factors != nullptr ? out.n - first : 0;
      return [own = factors + first, rows](int i) {
        return i / 4 * 8 + i % 2 < rows ? own[i / 4 * 8 + i % 2] : 0.0F;
      };
    };
    const float* scales = out.token_scales + tile_.first_token + LanesToken(0);
    ApplyEpilogue</*kAddsZero=*/false>(
        out, values, of_rows(out.channel_scales), [scales](int i) { return scales[i / 2 % 2 * 8]; },
        of_rows(out.bias));
    return values;
  }

  // Without staging.
  __device__ void Store(const Epilogue& out) const {
#pragma unroll
    for (int panel = 0; panel < kSharedPanels; ++panel) {
      const std::array values = Finish(out, panel);
      const int first = PanelsRow(panel) + role_.lane % 4 * 2;
      const auto store = [&]<typename Element>(const std::array<Element, kPanelSums>& results) {
        Element* own = static_cast<Element*>(out.y) + first +
                       int64_t{tile_.first_token + LanesToken(0)} * out.n;
#pragma unroll
        for (int i = 0; i < kPanelSums; ++i) {
          const int row = i / 4 * 8 + i % 2;
          const int index = i / 2 % 2;
          ptx::StoreIf(LanesToken(index) < tile_.tokens && row < out.n - first,
                       own + int64_t{8 * index} * out.n + row, results[i]);
        }
      };
      if (out.dtype == DType::kFloat32) {
        store(values);
      } else {
        store(BitCast<std::array<uint16_t, kPanelSums>>(NarrowPairs(out.dtype, values)));
      }
    }
  }

  const TileArgs& args_;
  const WarpgroupRole& role_;
  const WgmmaTile<F, kTokens>& tile_;
  float totals_[kSums] = {};
};

}  // namespace quantd::cuda
