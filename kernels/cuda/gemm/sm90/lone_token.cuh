// The activations of a GEMM on one token. They need no ring: the workers put the whole row into
// shared memory before they start. They can also quantize it on the way, which saves a launch.

#pragma once

#include <climits>

#include "kernels/cuda/gemm/quantize_token.cuh"
#include "kernels/cuda/gemm/sm90/rings.cuh"

namespace quantd::cuda {

// Stands in for TokenReader.
class LoneTokenReader {
 public:
  struct Place {
    __device__ uint32_t address() const { return at; }
    __device__ static int room() { return INT_MAX; }
    __device__ void WaitUntilFull() const {}
    __device__ void Count(int /*steps*/) const {}

    uint32_t at;
  };

  __device__ LoneTokenReader(const TileArgs& args, uint32_t shared, int token_bytes)
      : start_(shared), token_bytes_(token_bytes), step_bytes_(args.step_slabs * token_bytes) {}

  __device__ void Seek(int k_slab) { ring.at = start_ + k_slab * token_bytes_; }
  template <bool kInRun>
  __device__ void Leave() {
    ring.at += step_bytes_;
  }
  __device__ void Free() const {}

  Place ring;

 private:
  uint32_t start_;
  int token_bytes_;
  int step_bytes_;
};

// Puts the token into a block's shared memory, in two halves between which its workers can do other
// work. They all call both.
template <typename F>
class LoneTokenLoader {
 public:
  __device__ LoneTokenLoader(const TileArgs& args, uint4* memory) : args_(args), memory_(memory) {}

  // `segment` is the block's first.
  __device__ void Start(const WgmmaSegment<F, kLoneTokenWidth>& segment) const {
    if (Quantizes()) return;
    const bool splits = args_.wgmma.pairing == Pairing::kSplitsInputs;
    const int first = splits ? segment.first_step * args_.step_slabs : 0;
    const int end = splits ? min(first + segment.steps * args_.step_slabs, args_.panel_slabs)
                           : args_.panel_slabs;
    TakeTurn();
#pragma unroll 1
    for (int byte = first * kSlabBytes + 16 * threadIdx.x; byte < end * kSlabBytes;
         byte += 16 * Threads()) {
      ptx::CopyAsyncIf(true, ptx::SharedAddress(memory_) + byte, args_.x + byte,
                       byte < args_.x_row_bytes);
    }
    ptx::CommitCopies();
  }

  __device__ void End() const {
    if (!Quantizes()) {
      ptx::WaitForCopies(0);
    } else if constexpr (kCanQuantize) {
      TakeTurn();
      QuantizeLoneToken<F>(args_, memory_, Threads());
    }
    ptx::FenceForTma();
    ptx::SyncThreads(1, Threads());
  }

 private:
  static constexpr bool kCanQuantize = SizeOf(F::Decoder::kOperand) == 1;
  static constexpr int kSlabBytes = TokenBytes(F::Layout());  // Of x.

  __device__ bool Quantizes() const { return kCanQuantize && args_.quantizes_x(); }
  __device__ int Threads() const { return args_.workers * kWarpgroupThreads; }

  const TileArgs& args_;
  uint4* memory_;
};

}  // namespace quantd::cuda
