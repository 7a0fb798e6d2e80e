// A warp's part in multiplying the slabs of its warpgroup.
//
// A slab goes in batches of fragments. While the tensor cores work on one batch the warp decodes
// the next, also across the ends of steps.

#pragma once

#include "kernels/cuda/gemm/slab_scaler.cuh"
#include "kernels/cuda/gemm/sm90/lone_token.cuh"
#include "kernels/cuda/gemm/sm90/rings.cuh"
#include "kernels/cuda/gemm/sums.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
using WgmmaSums = WarpSums<typename F::Sum, 1, kTokens>;

// The two rows of a panel that a lane has. Taking them from all four strips gives each warp 16
// consecutive rows, so that its results are whole sectors of Y.
struct LaneRows {
  int strip;
  int lane;  // That which has them in the slabs and in a Cell.

  __device__ explicit LaneRows(const WarpgroupRole& role)
      : strip(role.lane / 8), lane(8 * role.warp + role.lane % 8) {}
  __device__ int first() const { return lane / 4 * 2 * kMaxStrips + 2 * strip; }
};

// What a warp keeps from tile to tile.
template <typename F, int kTokens>
struct WgmmaFeed {
  using D = typename F::Decoder;
  static constexpr int kParts = StepParts(F::Layout(), kTokens);
  static constexpr int kPartBytes = TokenBytes(F::Layout()) / kParts;
  // How many fragments' scales are loaded together.
  static constexpr int kBundle = F::Layout().bundles_params() ? kMaxStrips : 1;

  static constexpr bool kHasLoneToken = kTokens == kLoneTokenWidth;
  using Reader = std::conditional_t<kHasLoneToken, LoneTokenReader, TokenReader>;

  __device__ static Reader ReaderOf(const TileArgs& args, const WarpgroupRole& role,
                                    uint32_t shared) {
    if constexpr (kHasLoneToken) {
      return {args, shared, kPartBytes};
    } else {
      return {args, role, shared, role.k_slab * args.wgmma.stage_tokens * kPartBytes};
    }
  }

  __device__ WgmmaFeed(const TileArgs& args, const WarpgroupRole& role, uint32_t shared)
      : slabs(Ring::OfSlabs(args, shared, role.worker)), tokens(ReaderOf(args, role, shared)) {
    constexpr SlabLayout kLayout = F::Layout();
    const LaneRows rows(role);
    const int row = rows.first();
    // With swizzled rows, a lane names one of the rows that ldmatrix reads.
    const int named_row = 16 * role.warp + role.lane % 2 * 8 + role.lane % 8 / 2 * 2;
    codes_offset = ptx::KeepInRegister(
        kLayout.swizzles_rows
            ? kLayout.CodeBit(named_row + role.lane / 8 % 2, role.lane / 16 * 16) / 8
            : rows.strip * kUnitBytes + 16 * rows.lane);
    params_offset = ptx::KeepInRegister(row * D::kParamBytes * kBundle);
    // The word that mma.sp would take from this lane, or from the other lane pair for odd strips.
    const int quads = kLayout.fragment_codes() / 4;
    const int bit = kLayout.operand_bytes == 2
                        ? kLayout.MetaBit(row, role.lane % 2 * quads)
                        : kLayout.MetaBit(row + role.lane % 2, role.lane % 4 / 2 * quads);
    meta_offset = ptx::KeepInRegister(bit / 8);
  }

  Ring slabs;
  Reader tokens;
  // Where in a slab this lane reads.
  uint32_t codes_offset;
  uint32_t params_offset;
  uint32_t meta_offset;
  D decoder;
};

// For one segment. It works on the first kWidth tokens of the sums.
template <typename F, int kTokens, int kWidth>
class WgmmaMultiplier {
 public:
  using Sums = WgmmaSums<F, kTokens>;

  __device__ WgmmaMultiplier(const TileArgs& args, WgmmaFeed<F, kTokens>& feed, int first_slab,
                             int first_token)
      : args_(args), feed_(feed), slabs_(feed.slabs), tokens_(feed.tokens), decoder_(feed.decoder) {
    if constexpr (kKeepsTotals) slab_sums_ = {};
    if constexpr (Feed::kHasLoneToken) tokens_.Seek(first_slab);
    if constexpr (F::kScalesSums) scaler_.Begin(args_, first_slab, first_token);
  }

  // For consecutive steps in which the worker has a slab.
  __device__ void Multiply(int steps, Sums& totals) {
    if constexpr (kHasSmallGroups) {
      if (args_.param_offsets[0] == args_.param_offsets[kMaxSlabGroups - 1]) {
        return MultiplyInRuns</*kOneGroup=*/true>(steps, totals);
      }
    }
    MultiplyInRuns<false>(steps, totals);
  }

  // For one such step.
  __device__ void Multiply(Sums& totals) { MultiplySlab<false, /*kInRun=*/false>(totals); }

  // For a step in which the worker has no slab.
  __device__ void Pass() {
    cute::warpgroup_wait<0>();
    tokens_.Free();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      tokens_.ring.WaitUntilFull();
      tokens_.template Leave</*kInRun=*/false>();
      tokens_.Free();
    }
  }

  // Makes the compiler hold the accumulators in their registers here.
  __device__ void Settle(Sums& totals) {
#pragma unroll
    for (int i = 0; i < kRunningTokens / 2; ++i)
      cute::warpgroup_fence_operand(At(Running(totals), i));
  }

  // Completes `totals`.
  __device__ void End(Sums& totals) {
    Drain(totals);
    // The assembler reserves the registers of a batch that runs on past the end of a step from
    // where they are first written. Without this use it would do so for the whole kernel, and for
    // every width at once.
#pragma unroll
    for (const Fragment& a : last_batch_) ptx::PretendToUse(args_.stages < 0, a);
  }

 private:
  using D = typename F::Decoder;
  using Feed = WgmmaFeed<F, kTokens>;
  static constexpr bool kKeepsTotals = F::kKeepsTotals;
  static constexpr bool kInHalves = kMultipliesInHalves<F, kWidth>;
  // Of the accumulators, which are the sums that the tensor cores add to.
  static constexpr int kRunningTokens = kInHalves ? kWidth / 2 : kWidth;
  using Accumulators = WgmmaSums<F, kRunningTokens>;
  // One instruction may not name more registers than a thread has when the kernel starts.
  static constexpr int kMmaWidth = kMostWorkers<F, kTokens> == 3 ? kWidth / 2 : kRunningTokens;
  using Mma = ptx::Wgmma<D::kOperand, kMmaWidth, F::kTwoOfFour>;
  static constexpr int kParts = Feed::kParts;
  static constexpr int kPartFragments = F::kFragments / kParts;
  // Two batches are in registers at once, except where three workers have no room for that and
  // cover each other's waits instead.
  static constexpr bool kHasOneBatch = kMostWorkers<F, kTokens> == 3;
  static constexpr bool kIsLowOnRegisters =
      kHasOneBatch ||
      (kTokens == 128 && (F::kTwoOfFour || (F::kGrouped && !kKeepsTotals &&
                                            (Feed::kBundle > 1 || F::Layout().picks_from_tables))));
  static constexpr int kBatch =
      kInHalves           ? F::kFragments
      : kIsLowOnRegisters ? 1
                          : std::min(F::kFragments / 2, kTokens >= (F::kHasFloat32Scales ? 32
                                                                    : kKeepsTotals       ? 64
                                                                                         : 128)
                                                            ? 2
                                                            : 4);
  // How many units of codes are loaded together: all of a slab's, if there are registers for that.
  static constexpr bool kHasRoomForCodes =
      kTokens < kMostWgmmaTokens
          ? (kTokens < 128 || kKeepsTotals) && !(F::kHasFloat32Scales && kTokens == 64)
          : F::Layout().picks_from_tables && !kKeepsTotals;
  static constexpr int kUnits = D::kCodeBits == 4 && kHasRoomForCodes ? F::Layout().depth() : 1;
  static constexpr int kBundle = Feed::kBundle;
  // Whether slabs with one scale a row have a loop of their own. It pays where decoding is the
  // limit.
  static constexpr bool kHasSmallGroups =
      D::kCodeBits == 4 && D::kParamInputs == kSmallestGroup && kBundle == 1 && kTokens < 128;
  static constexpr bool kInRuns = kParts == 1 && !F::kScalesSums;

  template <typename AnySums>
  __device__ static auto& At(AnySums& sums, int i) {
    return reinterpret_cast<typename Mma::Register&>(sums.cells[i / 4].strips[0].value[i % 4]);
  }

  __device__ auto& Running(Sums& totals) {
    if constexpr (kKeepsTotals) {
      return slab_sums_;
    } else {
      return totals;
    }
  }

  // Issue slots are short, so no step of a run asks whether it has come to the end of a ring.
  template <bool kOneGroup>
  __device__ void MultiplyInRuns(int steps, Sums& totals) {
#pragma unroll 1
    while (steps > 0) {
      const int run = kInRuns ? min(steps, min(slabs_.room(), tokens_.ring.room())) : 1;
      int left = run;
#pragma unroll 1
      do {
        if constexpr (kInHalves) {
          MultiplySlabInHalves(totals);
        } else {
          MultiplySlab<kOneGroup, kInRuns>(totals);
        }
      } while (--left > 0);
      if constexpr (kInRuns) {
        slabs_.Count(run);
        tokens_.ring.Count(run);
      }
      steps -= run;
    }
  }

  // With kOneGroup, all of a row in the slab has one scale.
  template <bool kOneGroup, bool kInRun>
  __device__ void MultiplySlab(Sums& totals) {
    auto& sums = Running(totals);
    const uint32_t slab = slabs_.address();
    slabs_.WaitUntilFull();
#pragma unroll
    for (int first = 0; first < F::kFragments; first += kBatch) {
      Fragment earlier[kBatch];
      auto& a = first + kBatch == F::kFragments ? last_batch_ : earlier;
      uint32_t meta[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Load<kOneGroup>(slab, first + i);
        a[i] = Decode(first + i);
        if constexpr (F::kTwoOfFour) {
          meta[i] =
              ptx::LoadShared<1>(slab + feed_.meta_offset + (first + i) * F::kFragmentMetaBytes)[0];
        }
        // Or the compiler may sink the decoding between the products, which then run one by one.
#pragma unroll
        for (uint32_t& word : a[i].word) cute::warpgroup_fence_operand(word);
      }
      const bool starts_part = first % kPartFragments == 0;
      if (starts_part) tokens_.ring.WaitUntilFull();
      if (kKeepsTotals && first == 0) Drain(totals);
      StartBatch(first, a, meta, sums);
      if (first + kBatch == F::kFragments) {
        slabs_.empty().Arrive();
        kInRun ? slabs_.Step() : slabs_.Advance();
        if constexpr (F::kScalesSums) scaler_.Advance(args_, decoder_);
        if constexpr (F::kHasFloat32Scales) row_scales_ = {decoder_.scales[0], decoder_.scales[1]};
      }
      cute::warpgroup_wait<kHasOneBatch ? 0 : 1>();
      if (starts_part && !kHasOneBatch && !(kKeepsTotals && first == 0)) tokens_.Free();
      if ((first + kBatch) % kPartFragments == 0) {
        tokens_.template Leave<kInRun>();
        if (kHasOneBatch) tokens_.Free();
      }
    }
  }

  // The whole slab is one batch, which meets the first half of the tokens and then the second. The
  // other worker keeps the tensor cores busy while this one adds to its totals. There is no room
  // for a second batch, so each fragment is decoded as soon as the last product has let go of it.
  __device__ void MultiplySlabInHalves(Sums& totals) {
    static_assert(kInRuns && kBatch == 4);
    const uint32_t slab = slabs_.address();
    slabs_.WaitUntilFull();
    // Codes that need no decoding go straight to the fragments, which are still in use.
    constexpr bool kLoadsAhead = D::kCodeBits == 4;
    if (kLoadsAhead) Load<false>(slab, 0);
    auto& a = last_batch_;
    const uint32_t meta[kBatch] = {};
    const auto decode = [&]<int kIndex>() {
      cute::warpgroup_wait<kBatch - 1 - kIndex>();
      if (!kLoadsAhead || kIndex > 0) Load<false>(slab, kIndex);
      a[kIndex] = Decode(kIndex);
#pragma unroll
      for (uint32_t& word : a[kIndex].word) cute::warpgroup_fence_operand(word);
      // This passes at once. Its branch keeps the assembler from putting all the waits first.
      if (kLoadsAhead && kIndex + 1 < kBatch) slabs_.WaitUntilFull();
    };
    decode.template operator()<0>();
    decode.template operator()<1>();
    decode.template operator()<2>();
    decode.template operator()<3>();
    tokens_.Free();
    Promote(totals, kRunningTokens);
    tokens_.ring.WaitUntilFull();
    StartBatch(0, a, meta, slab_sums_);
    slabs_.empty().Arrive();
    slabs_.Step();
    cute::warpgroup_wait<0>();
    Promote(totals, 0);
    StartBatch(0, a, meta, slab_sums_, kRunningTokens);
    tokens_.template Leave</*kInRun=*/true>();
  }

  // Waits for the products under way.
  __device__ void Drain(Sums& totals) {
    cute::warpgroup_wait<0>();
    tokens_.Free();
    Promote(totals, kWidth - kRunningTokens);
  }

  // Adds finished accumulators to the totals of their tokens, unless they are the totals.
  __device__ void Promote(Sums& totals, int first_token) {
    auto& sums = Running(totals);
    Settle(totals);
    if constexpr (F::kScalesSums) {
      static_assert(kKeepsTotals);
      scaler_.Add(sums, totals);
    } else if constexpr (F::kHasFloat32Scales) {
#pragma unroll
      for (int i = 0; i < kRunningTokens / 2; ++i) {
        At(totals, i) = fmaf(At(sums, i), i % 4 < 2 ? row_scales_.x : row_scales_.y, At(totals, i));
      }
    } else if constexpr (kKeepsTotals) {
#pragma unroll
      for (int i = 0; i < kRunningTokens / 2; ++i) {
        At(totals, first_token / 2 + i) += At(sums, i);
        // Or the compiler may put this off, and need other registers for the next products.
        if (kInHalves) cute::warpgroup_fence_operand(At(totals, first_token / 2 + i));
      }
    }
  }

  // The codes and scales that start with a fragment.
  template <bool kOneGroup>
  __device__ void Load(uint32_t slab, int fragment) {
    const int unit = fragment / F::kUnitFragments;
    if constexpr (F::Layout().swizzles_rows) {
      codes_[0] = ptx::LoadMatrices<4>((slab + feed_.codes_offset) ^ fragment * kFragmentRowBytes);
    } else if (fragment % (kUnits * F::kUnitFragments) == 0) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        codes_[i] =
            ptx::LoadShared<4>(slab + feed_.codes_offset + (unit + i) * kMaxStrips * kUnitBytes);
      }
    }
    if (F::StartsGroup(fragment) && fragment % (kOneGroup ? F::kFragments : kBundle) == 0) {
      decoder_.LoadStripParams(slab + feed_.params_offset + F::ParamOffset(args_, fragment),
                               args_.has_second_plane);
    }
  }

  __device__ Fragment Decode(int fragment) const {
    const int unit = fragment / F::kUnitFragments;
    const int word = fragment % F::kUnitFragments * 4 / F::kUnitFragments;
    return decoder_.Decode(&codes_[unit % kUnits][word], fragment % kBundle);
  }

  template <typename AnySums>
  __device__ void StartBatch(int first, const Fragment (&a)[kBatch], const uint32_t (&meta)[kBatch],
                             AnySums& sums, int first_token = 0) const {
    constexpr int kBox = BoxBytes(F::Layout());
    const uint32_t address = tokens_.ring.address() + first_token * kBox;
    const uint64_t tokens =
        Feed::kHasLoneToken ? ptx::DescribeRow(address) : ptx::DescribeOperand<kBox>(address);
    constexpr bool kIsNarrowest = kTokens == (F::kGrouped ? kLeastGroupedTokens : kWidthStep);
    const uint32_t box_tokens = Feed::kHasLoneToken ? 1
                                : kIsNarrowest      ? args_.wgmma.stage_tokens
                                                    : kTokens;
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int byte = (first + i) % kPartFragments * F::kFragmentTokenBytes;
#pragma unroll
      for (int token = 0; token < kRunningTokens; token += kMmaWidth) {
        Mma::Start(a[i],
                   tokens + ((byte / kBox * box_tokens + token) * (kBox / 16) + byte % kBox / 16),
                   meta[i], /*adds=*/!kKeepsTotals || first + i > 0,
                   [&sums, token](int index) -> auto& { return At(sums, token / 2 + index); });
      }
      if (first_token > 0 || i + 1 == kBatch) cute::warpgroup_commit_batch();
    }
  }

  const TileArgs& args_;
  Feed& feed_;
  Ring& slabs_;
  typename Feed::Reader& tokens_;
  D& decoder_;
  ptx::Words<4> codes_[kUnits];
  Fragment last_batch_[kBatch] = {};
  Accumulators slab_sums_;
  ScalerOf<F, kWidth> scaler_;
  float2 row_scales_ = {};  // Of slab_sums_, with float32 scales.
};

}  // namespace quantd::cuda
