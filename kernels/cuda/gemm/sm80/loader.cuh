// Copies the steps of a block into stages, some steps ahead of their use. Each warp copies its own
// slab, and the warps that need the same activations copy a share of them each.

#pragma once

#include "kernels/cuda/gemm/work.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
class Loader {
 public:
  __device__ Loader(const TileArgs& args, const Role<1>& role, uint32_t ring,
                    const Segment<F, kTokens>& first)
      : args_(args), role_(role), segment_(first) {
    const int token = role.panel * kShareTokens + role.lane / kTokenLanes;
    slab_offset_ = ptx::KeepInRegister(ring + role.worker * args.slab_bytes + 16 * role.lane);
    tokens_offset_ =
        ptx::KeepInRegister(ring + args.tokens_offset + (role.k_slab * kTokens + token) * kPitch +
                            16 * (role.lane % kTokenLanes));
    tail_bytes_ = ptx::KeepInRegister(args.slab_bytes - 16 * role.lane);
    EnterSegment();
  }

  // Commits a group of copies each time, an empty one after the block's last step.
  __device__ void LoadStep(uint32_t stage) {
    if (steps_ > idle_steps_) LoadSlab(stage + slab_offset_);
    if (tokens_ > 0) LoadTokens(stage + tokens_offset_);
    ptx::CommitCopies();

    w_ += args_.step_slabs * args_.slab_bytes;
    if constexpr (F::kBlockSparse) {
      runs_ += args_.step_slabs * kSlabRuns;
    } else {
      x_byte_ += args_.step_slabs * kTokenBytes;
    }
    if (--steps_ > 0) return FindRun();
    tokens_ = 0;
    if (segment_.Next(args_)) EnterSegment();
  }

 private:
  static constexpr int kTokenBytes = TokenBytes(F::Layout());
  static constexpr int kPitch = TokenPitch(F::Layout());
  static constexpr int kSlabRuns = F::Layout().slab_inputs() / kRunInputs;
  static constexpr int kRunBytes = kRunInputs * F::Layout().operand_bytes;
  // One instruction copies kRoundTokens tokens. They are dealt out in shares, so that with four
  // panels in a tile each warp takes one and does not loop.
  static constexpr int kTokenLanes = kTokenBytes / 16;
  static constexpr int kRoundTokens = 32 / kTokenLanes;
  static constexpr int kShareTokens =
      F::kBlockSparse ? kTokens : RoundUp(CeilDiv(kTokens, 4), kRoundTokens);

  __device__ void EnterSegment() {
    const Tile<F, kTokens> tile = segment_.TileOf(args_);
    const int panel = tile.first_panel + role_.panel;
    const int slab = segment_.FirstSlab(args_, role_);
    const int64_t index = F::kBlockSparse ? args_.panel_starts[panel] + slab : 0;
    w_ = F::kBlockSparse ? args_.slabs + index * args_.slab_bytes : tile.SlabAt(args_, panel, slab);
    w_ += 16 * role_.lane;
    steps_ = segment_.steps;
    idle_steps_ = steps_ - segment_.StepsWithSlab(args_, role_, tile);

    const int token = role_.panel * kShareTokens + role_.lane / kTokenLanes;
    const int byte = 16 * (role_.lane % kTokenLanes);
    x_ = args_.x + int64_t{tile.first_token + token} * args_.x_row_bytes;
    tokens_ = kTokens == kLoneTokenWidth && args_.quantizes_x() ? 0 : tile.tokens - token;
    x_byte_ = slab * kTokenBytes + byte;
    if constexpr (F::kBlockSparse) runs_ = args_.runs + index * kSlabRuns + byte / kRunBytes;
    FindRun();
  }

  // A block-sparse panel lists where its activations are. Looking a step ahead hides the load.
  __device__ void FindRun() {
    if constexpr (F::kBlockSparse) {
      x_byte_ = (steps_ > idle_steps_ ? *runs_ : -1) * kRunBytes + 16 * role_.lane % kRunBytes;
    }
  }

  __device__ void LoadSlab(uint32_t to) const {
    constexpr SlabLayout kLargest = F::Layout();
#pragma unroll
    for (int at = 0; at < kLargest.slab_bytes(); at += kUnitBytes) {
      ptx::CopyAsyncIf(at + kUnitBytes <= kLargest.params_offset() || at < tail_bytes_, to + at,
                       w_ + at);
    }
  }

  // Inputs beyond K become zeros. Tokens beyond M are left as they are, since each column of the
  // product depends on its own token only.
  __device__ void LoadTokens(uint32_t to) const {
    const bool inside = x_byte_ < static_cast<uint32_t>(args_.x_row_bytes);
    const std::byte* from = x_ + (inside ? x_byte_ : 0);
    const int stride = kShareTokens << args_.panel_shift;
    int tokens = tokens_;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int token = 0; token < kShareTokens; token += kRoundTokens) {
        ptx::CopyAsyncIf(token == 0 || token < tokens, to + token * kPitch,
                         from + int64_t{token} * args_.x_row_bytes, inside);
      }
      if (F::kBlockSparse || (tokens -= stride) <= 0) break;
      to += stride * kPitch;
      from += int64_t{stride} * args_.x_row_bytes;
    }
  }

  const TileArgs& args_;
  const Role<1>& role_;
  Segment<F, kTokens> segment_;
  uint32_t slab_offset_;
  uint32_t tokens_offset_;
  int tail_bytes_;  // From this lane's first byte to the end of a slab.

  int steps_;  // Left in the segment; the last idle_steps_ have no slab for this warp.
  int idle_steps_;
  const std::byte* w_;
  const std::byte* x_;  // The row of this lane's first token.
  uint32_t x_byte_;
  int tokens_;  // From that one to the end of the tile.
  const int32_t* runs_;
};

}  // namespace quantd::cuda
