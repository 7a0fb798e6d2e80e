// What producers and consumers of the warpgroup mainloop share: the rings, and the walk over K.

#pragma once

#include "kernels/cuda/gemm/sm90/hopper.cuh"
#include "kernels/cuda/gemm/work.cuh"

namespace quantd::cuda {

inline constexpr int kWarpgroupThreads = 32 * kWarpgroupWarps;
using WarpgroupRole = Role<kWarpgroupWarps>;

// Marks a format's variant with three workers on the widest tile.
template <typename F>
struct LowRegisters : F {};
// Marks that of shared_weights.cuh.
template <typename F>
struct SharedWeights : F {
  static constexpr bool kSharesWeights = true;
};

template <typename F, int kTokens>
inline constexpr int kMostWorkers = MostWorkers(kTokens, F::kKeepsTotals);
template <typename F, int kTokens>
inline constexpr int kMostWorkers<LowRegisters<F>, kTokens> = 3;
template <typename F, int kTokens>
inline constexpr int kMostWorkers<SharedWeights<F>, kTokens> = kTokens / kWorkerTokens;

// Beside the totals of the widest FP8 tile, registers hold accumulators for only half its tokens.
template <typename F, int kWidth>
inline constexpr bool kMultipliesInHalves =
    F::kFp8 && !F::kSharesWeights && kWidth > kMostWgmmaTokens / 2;

// Block-sparse panels are walked as dense ones, so that they can share their activations. A worker
// sits out the steps in which its block is zero.
template <typename F>
using Walked = std::conditional_t<F::kGrouped, Grouped<Format<typename F::Decoder>>,
                                  Format<typename F::Decoder>>;
template <typename F, int kTokens>
using WgmmaTile = Tile<Walked<F>, kTokens>;
template <typename F, int kTokens>
using WgmmaSegment = Segment<Walked<F>, kTokens>;

// Workers set up the barriers, in the other block too if it will use them. Every warp first says
// that it has done its part, and waits only as late as it can, since all have other work to do.
__device__ inline void AnnounceBarriers(const TileArgs& args, bool is_worker) {
  __syncwarp();
  if (args.wgmma.pairing == Pairing::kSharesTokens) return cute::cluster_arrive_relaxed();
  if (is_worker) ptx::PassBarrier(0, blockDim.x);
}
__device__ inline void WaitForBarriers(const TileArgs& args, bool is_worker = false) {
  __syncwarp();
  if (args.wgmma.pairing == Pairing::kSharesTokens) return cute::cluster_wait();
  ptx::SyncThreads(is_worker ? 1 : 0, blockDim.x - (is_worker ? kWarpgroupThreads : 0));
}

// The next kernel may start only once this one can run. Otherwise any number of them could queue up
// on the multiprocessors, each waiting for the one ahead.
__device__ inline void TakeTurn() {
  ptx::WaitForPreviousKernel();
  ptx::LetNextKernelStart();
}

// A place in a ring. Each stage has a "full" barrier, which counts the bytes of its copies, and an
// "empty" one, at which its readers arrive: each thread for a slab, and each warp for tokens, which
// only the tensor cores read.
class Ring {
 public:
  // address() is then `offset` bytes into a stage.
  __device__ static Ring OfTokens(const TileArgs& args, uint32_t shared, int offset = 0) {
    return {shared + offset, shared + args.wgmma.barriers_offset, args.wgmma.token_stages,
            args.wgmma.token_stage_bytes};
  }
  __device__ static Ring OfSlabs(const TileArgs& args, uint32_t shared, int worker) {
    const int first = worker * args.stages;
    return {shared + args.slabs_offset + first * args.slab_bytes,
            shared + args.wgmma.barriers_offset + 16 * (args.wgmma.token_stages + first),
            args.stages, args.slab_bytes};
  }

  // A warp sets up only one barrier at a time, and slowly, so all workers' warps take a share. So
  // many `producers` fill each stage.
  __device__ static void InitBarriers(const TileArgs& args, const WarpgroupRole& role,
                                      uint32_t shared, int producers) {
    const int blocks = args.wgmma.pairing == Pairing::kSharesTokens ? 2 : 1;
    const int token_stages = args.wgmma.token_stages;
    if (!ptx::Elected()) return;
#pragma unroll 1
    for (int stage = role.worker * kWarpgroupWarps + role.warp;
         stage < token_stages + args.workers * args.stages;
         stage += args.workers * kWarpgroupWarps) {
      const Ring ring(0, shared + args.wgmma.barriers_offset + 16 * stage, 0, 0);
      ring.full().Init(producers);
      ring.empty().Init(stage < token_stages ? kWarpgroupWarps * blocks * args.workers
                                             : kWarpgroupThreads);
    }
    ptx::PublishBarriers();
  }

  __device__ uint32_t address() const { return address_; }
  __device__ ptx::Barrier full() const { return {barriers_}; }
  __device__ ptx::Barrier empty() const { return {full().address + 8}; }
  __device__ void WaitUntilFull() const { full().Wait(parity_); }
  // Passes at once in the first lap.
  __device__ void WaitUntilEmpty() const { empty().Wait(parity_ ^ 1); }

  __device__ void Advance() {
    Step();
    Count(1);
  }

  // The same in two parts: Step up to room() times, then Count those steps.
  __device__ int room() const { return room_; }
  __device__ void Step() {
    address_ += stage_bytes_;
    barriers_ += 16;
  }
  __device__ void Count(int steps) {
    room_ -= steps;
    if (room_ > 0) return;
    room_ = stages_;
    address_ -= stages_ * stage_bytes_;
    barriers_ -= stages_ * 16;
    parity_ ^= 1;
  }

 private:
  __device__ Ring(uint32_t first, uint32_t barriers, int stages, int stage_bytes)
      : address_(first),
        barriers_(barriers),
        stages_(stages),
        stage_bytes_(stage_bytes),
        room_(stages) {}

  uint32_t address_;
  uint32_t barriers_;
  int stages_;
  int stage_bytes_;
  int room_;
  uint32_t parity_ = 0;  // Flips with each lap.
};

// A warp's end of the ring of tokens. A stage is freed later than it is left, once the last
// products that read it are done.
class TokenReader {
 public:
  __device__ TokenReader(const TileArgs& args, const WarpgroupRole& role, uint32_t shared,
                         int offset)
      : ring(Ring::OfTokens(args, shared, offset)) {
    // Lane 0 frees tokens in its own block, and lane 1 in the other of a pair.
    to_block_ = role.lane == 0 ? 0 : kNowhere;
    if (role.lane == 1 && args.wgmma.pairing == Pairing::kSharesTokens) {
      to_block_ = ptx::InBlock(shared, ~blockIdx.x % 2) - shared;
    }
    to_block_ = ptx::KeepInRegister(to_block_);
  }

  template <bool kInRun>
  __device__ void Leave() {
    left_ = ring.empty().address;
    kInRun ? ring.Step() : ring.Advance();
  }
  __device__ void Free() {
    ptx::Barrier{left_ + to_block_}.ArriveInClusterIf(left_ != 0 && to_block_ != kNowhere);
    left_ = 0;
  }

  Ring ring;

 private:
  static constexpr uint32_t kNowhere = 1;

  uint32_t left_ = 0;
  uint32_t to_block_;
};

}  // namespace quantd::cuda
