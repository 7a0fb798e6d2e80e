// A tile's 16-bit results on their way through shared memory, as [panel][token][row], swizzled as
// TMA expects. That also spreads a warp over all banks.
//
// All blocks end their tiles at about the same time, and L2 takes microseconds to swallow that. So
// TMA writes the results while the workers go on, a box of kStagedBoxTokens for each warp.

#pragma once

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/rings.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
class StagedResults {
 public:
  __device__ StagedResults(const TileArgs& args, const WgmmaTile<F, kTokens>& tile,
                           const CUtensorMap& y, uint32_t shared)
      : args_(args), tile_(tile), y_(y), start_(shared + args.wgmma.scratch_offset) {}

  // Where the `panel`-th of the tile has a token's result for a row. Only the token's last three
  // bits take part in the swizzle.
  __device__ uint32_t At(int panel, int token, int row) const {
    return start_ + panel * args_.wgmma.staged_bytes + token * kStagedBytes +
           (2 * row ^ 16 * (token % 8));
  }

  // A warp sends the box from `token` to the columns of y from `first`. Its writers must have
  // called ptx::FenceForTma, and then met this warp.
  __device__ void Send(int panel, int token, int first) const {
    if (token >= tile_.tokens) return;
    if (F::kGrouped && token + kStagedBoxTokens > tile_.tokens) {
      // A whole box would spoil the next expert's rows.
      return CopyOut<32>(token, first,
                         [&](int at, int row) { return ptx::LoadShared<4>(At(panel, at, row)); });
    }
    if (ptx::Elected())
      ptx::StoreBox(At(panel, token, 0), y_, tile_.first_token + token, 2 * first);
  }

  // Two workers write the gate of the panel `gates` and of the next.
  __device__ void SendGated(int gates, int first) const {
    CopyOut<2 * kWarpgroupThreads>(0, first, [&](int token, int row) {
      const auto load = [&](int panel) {
        return BitCast<std::array<uint32_t, 4>>(ptx::LoadShared<4>(At(panel, token, row)));
      };
      std::array words = load(gates);
      GatePairs(args_.epilogue, words, load(gates + 1));
      return words;
    });
  }

 private:
  static constexpr int kPieceRows = 8;  // What a thread copies at once.
  static constexpr int kTokenThreads = kStagedBytes / 16;

  // So many threads write the tile's tokens from `first_token` on.
  template <int kThreads, typename Piece>
  __device__ void CopyOut(int first_token, int first, const Piece& piece) const {
    const int columns = args_.epilogue.columns();
    const int row = threadIdx.x % kTokenThreads * kPieceRows;
    if (first + row >= columns) return;
    auto* y = static_cast<uint16_t*>(args_.epilogue.y) + int64_t{tile_.first_token} * columns +
              first + row;
#pragma unroll 2
    for (int token = first_token + threadIdx.x % kThreads / kTokenThreads; token < tile_.tokens;
         token += kThreads / kTokenThreads) {
      const auto words = piece(token, row);
      *reinterpret_cast<uint4*>(y + int64_t{token} * columns) = {words[0], words[1], words[2],
                                                                 words[3]};
    }
  }

  const TileArgs& args_;
  const WgmmaTile<F, kTokens>& tile_;
  const CUtensorMap& y_;
  uint32_t start_;
};

}  // namespace quantd::cuda
