// Y = X * W^T on mma.sync, for every format and for every GPU from sm80.
//
// We compute Y^T: weights are the A operand, decoded straight into registers, and tokens take the
// instruction's narrow side, in steps of 8.
//
//   HBM --loader.cuh--> ring of stages --Decoder--> A fragments --mma--> sums --reduce.cuh--> Y
//
// A stage holds a slab for each warp, and the activations that meet them. A warp multiplies its
// slab by all the tile's tokens, so a weight is decoded once and a fragment of X serves every
// strip. The ring runs on across the ends of tiles.
//
// Decoding and mma.sync compete for issue slots, and with 4-bit weights they need most of those
// that the memory's pace leaves. So a step is long, and does next to no arithmetic on addresses.
//
// Only the format and the number of tokens are compiled in. The shape of the tile, the depth of the
// ring, the group size and the split of K come from the plan.

#pragma once

#include <vector>

#include "kernels/cuda/gemm/quantize_token.cuh"
#include "kernels/cuda/gemm/slab_scaler.cuh"
#include "kernels/cuda/gemm/sm80/loader.cuh"
#include "kernels/cuda/gemm/sm80/reduce.cuh"

namespace quantd::cuda {

// Whether a variant can quantize a call's only token. That then lies whole behind the ring.
template <typename F, int kTokens>
inline constexpr bool kHasLoneToken =
    kTokens == kLoneTokenWidth && F::kSparsity == Sparsity::kDense &&
    SizeOf(F::Decoder::kOperand) == 1;

// Multiplies this warp's slab of a stage.
template <typename F, int kTokens>
class Multiplier {
 public:
  __device__ Multiplier(const TileArgs& args, const Role<1>& role, uint32_t ring) : args_(args) {
    const uint32_t slab = ring + role.worker * args.slab_bytes;
    codes_offset_ = ptx::KeepInRegister(slab + 16 * role.lane);
    meta_offset_ = ptx::KeepInRegister(slab + F::Layout().meta_offset() + role.lane * sizeof(Meta));
    params_offset_ =
        ptx::KeepInRegister(slab + role.lane / 4 * F::Layout().lane_rows() * D::kParamBytes);
    const int matrix = role.lane / 8 % (kGroupsPerLoad * kOperandWords);
    const int token = role.k_slab * kTokens + matrix / kOperandWords * kMmaTokens + role.lane % 8;
    tokens_offset_ = ptx::KeepInRegister(ring + args.tokens_offset + token * kPitch +
                                         16 * (matrix % kOperandWords));
    if (kHasLoneToken<F, kTokens> && args.quantizes_x()) {
      // All columns of the product take that token.
      lone_offset_ = ring + args.stages * args.stage_bytes + 16 * (matrix % kOperandWords);
      lone_step_bytes_ = args.step_slabs * TokenBytes(F::Layout());
    }
  }

  // Before the first step of a segment.
  __device__ void Begin(int first_slab, int first_token) {
    if constexpr (F::kScalesSums) scaler_.Begin(args_, first_slab, first_token);
    if (IsLone()) tokens_offset_ = lone_offset_ + first_slab * TokenBytes(F::Layout());
  }

  // Multiplies the `part`-th of kParts parts of the slab.
  template <int kParts>
  __device__ void MultiplyPart(int part, uint32_t stage, WorkerSums<F, kTokens>& sums) {
    if constexpr (F::kScalesSums && !F::kHasFloat32Scales) {
      WorkerSums<F, kTokens> unscaled{};
      AddProducts<kParts>(part, stage, unscaled);
      if (part == 0) scaler_.Advance(args_, decoder_);
      scaler_.Add(unscaled, sums);
    } else if constexpr (F::kHasFloat32Scales) {
      if constexpr (F::kScalesSums) {
        if (part == 0) scaler_.Advance(args_, decoder_);
      }
      constexpr int kPartGroups = F::Layout().slab_inputs() / kSmallestGroup / kParts;
#pragma unroll
      for (int group = 0; group < kPartGroups; ++group) {
        // The offset is never zero. Without a branch, the compiler would start on the next products
        // before it scales these, and registers would spill.
        const int index = part * kPartGroups + group;
        if (kTokens > kMmaTokens && args_.param_offsets[index] == 0) break;
        AddScaledProducts(index, stage, sums);
      }
    } else {
      AddProducts<kParts>(part, stage, sums);
    }
    if (kHasLoneToken<F, kTokens> && part + 1 == kParts) tokens_offset_ += lone_step_bytes_;
  }

 private:
  using D = typename F::Decoder;
  static constexpr int kOperandWords = F::kFragmentTokenBytes / 16;
  // One ldmatrix fetches four words: two groups of 8 tokens if the operand is dense.
  static constexpr int kGroupsPerLoad = kTokens == kMmaTokens ? 1 : 4 / kOperandWords;
  static constexpr int kPitch = TokenPitch(F::Layout());
  static constexpr int kMetaWords = kMaxStrips / SizeOf(D::kOperand);
  using Meta = ptx::Words<kMetaWords>;

  __device__ bool IsLone() const { return kHasLoneToken<F, kTokens> && lone_step_bytes_ > 0; }

  template <int kParts>
  __device__ void AddProducts(int part, uint32_t stage, WorkerSums<F, kTokens>& sums) {
    constexpr int kPartFragments = F::kFragments / kParts;
#pragma unroll
    for (int fragment = part * kPartFragments; fragment < (part + 1) * kPartFragments; ++fragment) {
      Meta meta;
      Fragment a[F::kStrips];
      Decode(fragment, stage, a, meta);
      // The compiler runs so far ahead with the longest decoders that registers spill. This stops
      // it.
      if constexpr (D::kDecoding == Decoding::kInt4ToE4m3 ||
                    (D::kDecoding == Decoding::kE2m1 && kTokens == 64)) {
        __syncwarp();
      }
      MultiplyFragments(a, meta,
                        (IsLone() ? 0 : stage) + tokens_offset_ + fragment * F::kFragmentTokenBytes,
                        sums);
    }
  }

  // Those of the slab's `index`-th kSmallestGroup inputs. A few tokens at a time, so that the sums
  // which wait for their scales take few registers.
  __device__ void AddScaledProducts(int index, uint32_t stage, WorkerSums<F, kTokens>& sums) {
    constexpr int kCount = kSmallestGroup / F::kFragmentInputs;
    Meta meta[kCount];
    Fragment a[kCount][F::kStrips];
#pragma unroll
    for (int i = 0; i < kCount; ++i) Decode(index * kCount + i, stage, a[i], meta[i]);
    const uint32_t tokens = stage + tokens_offset_ + index * kCount * F::kFragmentTokenBytes;
#pragma unroll
    for (int first = 0; first < kTokens / kMmaTokens; first += kGroupsPerLoad) {
      WorkerSums<F, kGroupsPerLoad * kMmaTokens> unscaled{};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        MultiplyFragments(a[i], meta[i],
                          tokens + first * kMmaTokens * kPitch + i * F::kFragmentTokenBytes,
                          unscaled);
      }
#pragma unroll
      for (int group = 0; group < kGroupsPerLoad; ++group) {
        AddScaled(unscaled.cells[group], first + group, sums);
      }
    }
  }

  // `cell` is that of a group of tokens, for the inputs whose scales the decoder holds.
  __device__ void AddScaled(const Cell<float, kMaxStrips>& cell, int group,
                            WorkerSums<F, kTokens>& sums) const {
    float2 factors = {1, 1};
    if constexpr (F::kScalesSums) factors = scaler_.FactorsOf(group);
#pragma unroll
    for (int i = 0; i < 4 * kMaxStrips; ++i) {
      float sum = cell.strips[i / 4].value[i % 4];
      float scale = decoder_.ScaleOf(i / 2);
      if constexpr (F::kScalesSums) {
        // A scale below 1 comes first and any other last, so only a result can overflow.
        sum = sum * fminf(scale, 1) * (i % 2 == 0 ? factors.x : factors.y);
        scale = fmaxf(scale, 1);
      }
      float& total = sums.cells[group].strips[i / 4].value[i % 4];
      total = fmaf(sum, scale, total);
    }
  }

  // Fragments must be taken in their order.
  __device__ void Decode(int fragment, uint32_t stage, Fragment (&a)[F::kStrips], Meta& meta) {
    const int in_unit = fragment % F::kUnitFragments;
#pragma unroll
    for (int strip = 0; strip < F::kStrips && in_unit == 0; ++strip) {
      const int unit = fragment / F::kUnitFragments * F::kStrips + strip;
      codes_[strip] = ptx::LoadShared<4>(stage + codes_offset_ + unit * kUnitBytes);
    }
    if (F::StartsGroup(fragment)) {
      decoder_.LoadParams(stage + params_offset_ + F::ParamOffset(args_, fragment),
                          args_.has_second_plane);
    }
    if constexpr (F::kTwoOfFour) {
      meta = ptx::LoadShared<kMetaWords>(stage + meta_offset_ + fragment * F::kFragmentMetaBytes);
    }
#pragma unroll
    for (int strip = 0; strip < F::kStrips; ++strip) {
      a[strip] = decoder_.Decode(&codes_[strip][in_unit * 4 / F::kUnitFragments], strip);
    }
  }

  template <int kSumTokens>
  __device__ static void MultiplyFragments(const Fragment (&a)[F::kStrips], const Meta& meta,
                                           uint32_t tokens, WorkerSums<F, kSumTokens>& sums) {
#pragma unroll
    for (int first = 0; first < kSumTokens / kMmaTokens; first += kGroupsPerLoad) {
      const auto b =
          ptx::LoadMatrices<kGroupsPerLoad * kOperandWords>(tokens + first * kMmaTokens * kPitch);
#pragma unroll
      for (int group = 0; group < kGroupsPerLoad; ++group) {
#pragma unroll
        for (int strip = 0; strip < F::kStrips; ++strip) {
          auto& totals = sums.cells[first + group].strips[strip].value;
          const uint32_t* operand = &b[group * kOperandWords];
          const int word = strip * kMetaWords / kMaxStrips;
          if constexpr (!F::kTwoOfFour) {
            Mma<D::kOperand>(totals, a[strip], operand);
          } else if (strip % 2 == 0) {
            SparseMma<D::kOperand, 0>(totals, a[strip], operand, meta[word]);
          } else {
            SparseMma<D::kOperand, 1>(totals, a[strip], operand, meta[word]);
          }
        }
      }
    }
  }

  const TileArgs& args_;
  D decoder_;
  ScalerOf<F, kTokens> scaler_;
  ptx::Words<4> codes_[F::kStrips];
  // Where this lane reads in the first stage.
  uint32_t codes_offset_;
  uint32_t meta_offset_;
  uint32_t params_offset_;
  uint32_t tokens_offset_;
  // Where it reads in a lone token at first, and how far on in each step.
  uint32_t lone_offset_ = 0;
  int lone_step_bytes_ = 0;
};

template <typename F, int kTokens>
__global__ void __maxnreg__(RegistersFor(kTokens)) WarpGemm(const __grid_constant__ TileArgs args) {
  extern __shared__ uint4 ring[];
  // Stages are named by their offset in it.
  const uint32_t last_stage = (args.stages - 1) * args.stage_bytes;
  const Role<1> role(args);
  Segment<F, kTokens> segment(args);
  if (!segment.Exists(args)) return;

  Loader<F, kTokens> loader(args, role, ptx::SharedAddress(ring), segment);
#pragma unroll 1
  for (uint32_t stage = 0; stage != last_stage; stage += args.stage_bytes) {
    loader.LoadStep(stage);
  }

  if constexpr (kHasLoneToken<F, kTokens>) {
    static_assert(!F::kScalesSums, "no barrier lies between writing and reading its spans' scales");
    if (args.quantizes_x()) {
      QuantizeLoneToken<F>(args, ring + args.stages * args.stage_bytes / sizeof(uint4), blockDim.x);
    }
  }
  Multiplier<F, kTokens> multiplier(args, role, ptx::SharedAddress(ring));
  // A large stage takes long to issue. The two warps of a scheduler do it at different points of
  // the step, so that one of them can always multiply. Sums are scaled part by part, so then all
  // tiles need the same parts to give the same bits.
  constexpr int kParts = kTokens >= 2 * kMmaTokens || F::kScalesSums ? 2 : 1;
  uint32_t stage = 0;
  uint32_t free_stage = last_stage;
  do {
    const Tile<F, kTokens> tile = segment.TileOf(args);
    tile.PrefetchFactors(args, threadIdx.x);
    WorkerSums<F, kTokens> sums{};
    multiplier.Begin(segment.FirstSlab(args, role), tile.first_token);
    // The last step of a tile may have no slab for this warp, and the last tile no panel.
    const int idle_steps = segment.steps - segment.StepsWithSlab(args, role, tile);
#pragma unroll 1
    for (int steps = segment.steps; steps > 0; --steps) {
      // Past this barrier the stage has landed, and every warp has left the one before it.
      ptx::WaitForCopies(args.stages - 2);
      __syncthreads();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (kParts == 1 || part == role.worker / 4) loader.LoadStep(free_stage);
        if (steps > idle_steps) multiplier.template MultiplyPart<kParts>(part, stage, sums);
      }
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + args.stage_bytes;
    }
    FinishTile(args, role, segment, tile, sums, ring + free_stage / sizeof(uint4));
  } while (segment.Next(args));
  FinishSharedTiles<F, kTokens>(args, role, ring);
}

// Compiles a format for the sizes of tile that plan.cc may choose.
template <typename F>
void Compile(std::vector<TileKernel>& kernels) {
  const auto compile = [&]<typename Variant, int... kTokens>() {
    (kernels.push_back(DescribeVariant<Variant>(Mainloop::kWarp, kTokens, kMostWarps,
                                                WarpGemm<Variant, kTokens>)),
     ...);
  };
  constexpr int kMost = MostWarpTokens(F::kKeepsTotals || F::kScalesSums);
  compile.template operator()<F, 16, kMost>();
  if constexpr (!F::kBlockSparse) compile.template operator()<F, 8>();
  if constexpr (!F::kBlockSparse && kMost > 32) compile.template operator()<F, 32>();
  if constexpr (F::kSparsity == Sparsity::kDense) {
    if constexpr (kMost > 48) compile.template operator()<F, 48>();
    compile.template operator()<Grouped<F>, 16, kMost>();
  }
}

}  // namespace quantd::cuda
