// How a team of threads reads a row of activations and writes it as operands, a piece for each
// thread.

#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/layout/slab_codec.h"

namespace quantd::cuda {

inline constexpr int kMostRowThreads = 1024;
inline constexpr int kPiece = 8;  // The columns that a thread handles at once.
inline constexpr int kHeldPieces = 4;
inline constexpr int64_t kMostRowBlocks = 1 << 16;
inline constexpr int kBlocksToFillGpu = 128;
// Magnitudes are compared as integers, in which infinity and NaN come last.
inline constexpr uint32_t kInfinityBits = 0x7F800000;

template <DType kType>
struct alignas(std::min(kPiece* SizeOf(kType), 16)) Piece {
  uint32_t words[kPiece * SizeOf(kType) / 4];

  __device__ float operator[](int i) const { return LoadFloat(kType, words, i); }

  template <bool kFiniteOnly>
  __device__ uint32_t LargestBits() const {
    uint32_t largest = 0;
    if constexpr (SizeOf(kType) == 2) {
#pragma unroll
      for (const uint32_t word : words) largest = __vmaxu2(largest, word & 0x7FFF7FFF);
      const auto bits = static_cast<uint16_t>(max(largest >> 16, largest & 0xFFFF));
      largest = FloatToBits(LoadFloat(kType, &bits, 0));
      if (!kFiniteOnly || largest < kInfinityBits) return largest;
      largest = 0;
    }
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const uint32_t bits = FloatToBits((*this)[i]) & 0x7FFFFFFF;
      if (!kFiniteOnly || bits < kInfinityBits) largest = max(largest, bits);
    }
    return largest;
  }
};

// Unsigned, which saves most of the instructions.
__device__ inline uint64_t PieceAt(uint32_t token, uint32_t columns, uint32_t column) {
  return uint64_t{token} * (columns / kPiece) + column / kPiece;
}

// A kernel that gathers routed rows holds the next one back until the routes are there: a grouped
// GEMM reads them as it starts. Any other lets it fetch its first weights meanwhile. Returns the
// number of rows. Without kMayScatter, RoutedRows::of_routes must be null.
template <bool kMayScatter>
__device__ int BeginRows(const ActivationArgs& args) {
  if (!args.routed.gathers) ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  if (args.routed.gathers) ptx::LetNextKernelStart();
  if (kMayScatter && args.routed.of_routes != nullptr) return args.rows();
  return args.routed.count != nullptr ? *args.routed.count : static_cast<int>(args.m);
}

// Where the operands of a row go: to the row of its number, or to those of a token's routes.
class Targets {
 public:
  __device__ explicit Targets(int row, const RoutedRows& routed = {})
      : row_(row), routed_(routed.of_routes), top_(routed.top) {}

  template <typename Write>
  __device__ void ForEach(const Write& write) const {
    if (routed_ == nullptr) return write(row_);
#pragma unroll 4
    for (int i = 0; i < top_; ++i) {
      if (const int row = routed_[row_ * top_ + i]; row >= 0) write(row);
    }
  }

 private:
  int row_;
  const int32_t* routed_;
  int top_;
};

// Where the operands of a row come from.
struct RowSource {
  __device__ RowSource(const ActivationArgs& args, int row)
      : token(args.routed.RowOfX(row)),
        inputs{.order = args.order, .columns = args.ordered_columns} {
    if (args.order != nullptr && args.routed.experts != nullptr) {
      inputs.order += int64_t{args.routed.experts[row]} * args.ordered_columns;
    }
  }

  int token;
  SlabSource inputs;
};

// With kGathers, x is reordered or its rows are not aligned.
template <DType kSource, bool kGathers>
__device__ Piece<kSource> LoadPiece(const ActivationArgs& args, const RowSource& row, int column) {
  const int token = row.token;
  Piece<kSource> piece{};
  if constexpr (kGathers) {
    constexpr int kBytes = SizeOf(kSource);
    using Bits = std::conditional_t<kBytes == 1, uint8_t,
                                    std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const int input = row.inputs.InputOf(column + i);
      const uint32_t bits =
          input < 0 ? 0 : static_cast<const Bits*>(args.x)[int64_t{token} * args.k + input];
      piece.words[i * kBytes / 4] |= bits << (i * kBytes % 4 * 8);
    }
  } else if (column < args.k) {
    piece = static_cast<const Piece<kSource>*>(args.x)[PieceAt(token, args.k, column)];
  }
  return piece;
}

template <DType kType>
__device__ void CopyPiece(const Operands& out, const Targets& targets, int column,
                          const Piece<kType>& piece) {
  targets.ForEach([&](int row) {
    static_cast<Piece<kType>*>(out.data)[PieceAt(row, out.columns, column)] = piece;
  });
}

template <DType kType, typename Value>
__device__ void StorePiece(const Operands& out, const Targets& targets, int column,
                           const Value& value) {
  Piece<kType> piece;
  if constexpr (kType == DType::kE4m3 && ptx::kHasFp8) {
#pragma unroll
    for (int i = 0; i < kPiece; i += 4) {
      piece.words[i / 4] = ptx::ToE4m3Quad(value(i), value(i + 1), value(i + 2), value(i + 3));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) StoreFloat(kType, piece.words, i, value(i));
  }
  CopyPiece(out, targets, column, piece);
}

// The threads that share a row: the first so many of a block.
struct Team {
  __device__ static Team OfBlock() {
    __shared__ uint32_t of_warp[kMostRowThreads / 32];
    return {static_cast<int>(blockDim.x), 0, of_warp};
  }

  // Every thread gets the result.
  __device__ uint32_t Largest(uint32_t own) const {
    uint32_t largest = __reduce_max_sync(~0U, own);
    if (threads == 32) return largest;
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
    ptx::SyncThreads(barrier, threads);
    const unsigned lane = threadIdx.x % 32;
    largest = __reduce_max_sync(~0U, lane < threads / 32 ? of_warp[lane] : 0);
    ptx::SyncThreads(barrier, threads);
    return largest;
  }

  int threads;
  int barrier;        // Its number.
  uint32_t* of_warp;  // In shared memory.
};

// A thread's pieces of a row.
template <DType kSource, bool kGathers>
class RowPieces {
 public:
  __device__ RowPieces(const ActivationArgs& args, int row, const Team& team)
      : args_(args), source_(args, row), threads_(team.threads) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = Load(i);
  }

  template <bool kFiniteOnly>
  __device__ uint32_t LargestBits() const {
    uint32_t largest = 0;
#pragma unroll
    for (const auto& piece : held_)
      largest = max(largest, piece.template LargestBits<kFiniteOnly>());
#pragma unroll 1
    for (int i = kHeld; Column(i) < args_.ordered_columns; ++i) {
      largest = max(largest, Load(i).template LargestBits<kFiniteOnly>());
    }
    return largest;
  }

  __device__ void ReplaceByZeros() {
#pragma unroll
    for (auto& piece : held_) piece = {};
    zeros_ = true;
  }

  // Calls write(column, piece) for those that this block writes.
  template <typename Write>
  __device__ void ForEach(const Write& write) const {
    // Not unrolled: with few rows, fetching code is what takes the time.
#pragma unroll 1
    for (int i = blockIdx.y; Column(i) < args_.operands.columns; i += gridDim.y) {
      Piece<kSource> piece = held_[0];
#pragma unroll
      for (int j = 1; j < kHeld; ++j) {
        if (i == j) piece = held_[j];
      }
      if (i >= kHeld && !zeros_) piece = Load(i);
      write(Column(i), piece);
    }
  }

 private:
  static constexpr int kHeld = kGathers ? 1 : kHeldPieces / CeilDiv(SizeOf(kSource), 2);

  __device__ int Column(int i) const { return (i * threads_ + threadIdx.x) * kPiece; }
  __device__ Piece<kSource> Load(int i) const {
    return LoadPiece<kSource, kGathers>(args_, source_, Column(i));
  }

  const ActivationArgs& args_;
  RowSource source_;
  int threads_;
  bool zeros_ = false;
  Piece<kSource> held_[kHeld];
};

inline bool MustGather(const ActivationArgs& args) {
  return args.order != nullptr || args.k % kPiece != 0;
}

// Rows that leave the GPU room take more threads, since one thread's pieces follow each other. Very
// few are shared among several blocks instead.
inline int RowThreads(const ActivationArgs& args) {
  const int pieces = CeilDiv(args.ordered_columns, kPiece);
  const int64_t rounds = CeilDiv(int64_t{args.rows()} * pieces, kBlocksToFillGpu * kMostRowThreads);
  const int own = args.rows() * kHeldPieces <= kBlocksToFillGpu
                      ? kHeldPieces
                      : static_cast<int>(std::min<int64_t>(rounds, kHeldPieces));
  return std::min(RoundUp(CeilDiv(pieces, own), 32), kMostRowThreads);
}

template <typename... Arguments>
cudaError_t LaunchOnRows(void (*kernel)(ActivationArgs, Arguments...), dim3 grid, int threads,
                         Launcher launcher, const ActivationArgs& args, const Arguments&... more) {
  // A GEMM can start beside it only where shared memory has all of L1's room.
  constexpr int kMostRowsBesideGemm = 2048;
  cudaFuncSetAttribute(
      kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
      args.m < kMostRowsBesideGemm ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault);
  return launcher.Launch(kernel, grid, threads, args, more...);
}

}  // namespace quantd::cuda
