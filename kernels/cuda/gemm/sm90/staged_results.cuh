// A tile's 16-bit results on their way through shared memory: a box for each panel, as
// [token][row], swizzled as TMA expects. That also spreads a warp over all banks.
//
// All blocks end their tiles at about the same time, and L2 takes microseconds to swallow that. So
// TMA writes the boxes under the next tile. It writes only whole ones, which would spoil the next
// expert's rows, so in a grouped GEMM the workers copy them. They apply a gate on the way.

#pragma once

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/rings.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
class StagedResults {
 public:
  __device__ StagedResults(const TileArgs& args, const WarpgroupRole& role,
                           const WgmmaTile<F, kTokens>& tile, uint32_t shared)
      : args_(args), role_(role), tile_(tile), shared_(shared) {}

  // Where the `panel`-th of the tile has a token's result for a row. Only the token's last three
  // bits take part in the swizzle.
  __device__ uint32_t At(int panel, int token, int row) const {
    return shared_ + args_.wgmma.scratch_offset + panel * args_.wgmma.staged_bytes +
           token * kStagedBytes + (2 * row ^ 16 * (token % 8));
  }

  // Until the last tile's results have left.
  __device__ void WaitForRoom() const {
    if (!F::kGrouped && Thread() == 0) ptx::WaitForStores();
    Sync();
  }

  // Each worker writes the panel of its number.
  __device__ void Flush(const CUtensorMap& y) const {
    if (!F::kGrouped) ptx::FenceForTma();
    Sync();
    const Epilogue& out = args_.epilogue;
    const int row = tile_.Panel(args_, role_.worker) * F::Layout().rows();
    if (row >= out.n) return;
    if constexpr (!F::kGrouped) {
      if (Thread() == 0) ptx::StoreBox(At(role_.worker, 0, 0), y, tile_.first_token, 2 * row);
    } else if (!out.gate) {
      CopyOut(row, out.n, 0, 1, [&](int token, int piece_row) {
        return ptx::LoadShared<4>(At(role_.worker, token, piece_row));
      });
    } else if (out.dtype == DType::kFloat16) {
      GateOut<DType::kFloat16>();
    } else {
      GateOut<DType::kBFloat16>();
    }
  }

 private:
  static constexpr int kPieceRows = 8;  // What a thread copies at once.
  static constexpr int kTokenThreads = kStagedBytes / 16;
  static constexpr int kRoundTokens = kWarpgroupThreads / kTokenThreads;

  __device__ static int Thread() { return threadIdx.x % kWarpgroupThreads; }

  // Among the workers that use the same boxes.
  __device__ void Sync() const {
    const bool in_twos = F::kSharesWeights || (F::kGrouped && args_.epilogue.gate);
    ptx::SyncThreads(2 + (in_twos ? role_.worker / 2 : role_.worker),
                     (in_twos ? 2 : 1) * kWarpgroupThreads);
  }

  // To the columns of y from `first`, in every `turns`-th round of tokens.
  template <typename Piece>
  __device__ void CopyOut(int first, int columns, int turn, int turns, const Piece& piece) const {
    const int row = Thread() % kTokenThreads * kPieceRows;
    if (first + row >= columns) return;
    auto* y = static_cast<uint16_t*>(args_.epilogue.y) + int64_t{tile_.first_token} * columns +
              first + row;
#pragma unroll 2
    for (int token = turn * kRoundTokens + Thread() / kTokenThreads; token < tile_.tokens;
         token += turns * kRoundTokens) {
      const ptx::Words<4> words = piece(token, row);
      *reinterpret_cast<uint4*>(y + int64_t{token} * columns) = {words[0], words[1], words[2],
                                                                 words[3]};
    }
  }

  // The workers of a gate's panel and of its twin take turns.
  template <DType kType>
  __device__ void GateOut() const {
    const int gates = role_.worker / 2 * 2;
    CopyOut(tile_.Panel(args_, gates) * F::Layout().rows(), args_.epilogue.n / 2, role_.worker % 2,
            2, [&](int token, int row) {
              ptx::Words<4> words = ptx::LoadShared<4>(At(gates, token, row));
              const ptx::Words<4> ups = ptx::LoadShared<4>(At(gates + 1, token, row));
#pragma unroll
              for (int i = 0; i < 4; ++i) {
                words[i] = GatePair<kType>(args_.epilogue.gate, words[i], ups[i]);
              }
              return words;
            });
  }

  const TileArgs& args_;
  const WarpgroupRole& role_;
  const WgmmaTile<F, kTokens>& tile_;
  uint32_t shared_;
};

}  // namespace quantd::cuda
