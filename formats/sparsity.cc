#include "formats/sparsity.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd {
namespace {

// Access to codes of one width. A quad of them is a whole number of bytes, and so is a pair.
template <int kBits, uint64_t kZero = 0>
struct Codes {
  static constexpr int kQuadBytes = kBits / 2;
  static constexpr int kPairBytes = kBits / 4;
  static constexpr uint64_t kMask = (uint64_t{1} << kBits) - 1;
  static constexpr uint64_t kZeroQuad = kZero * (kBits == 4 ? 0x1111 : 0x01010101);

  static uint64_t Load(const std::byte* from, int bytes) {
    uint64_t run = 0;
    std::memcpy(&run, from, bytes);
    return run;
  }
  static uint64_t At(uint64_t run, uint32_t position) {
    return (run >> (kBits * position)) & kMask;
  }
  static uint32_t NonzeroMask(uint64_t quad) {
    // A negative zero counts as zero.
    constexpr uint64_t kValueBits = kBits == 16 ? 0x7FFF : kMask;
    const auto bit = [&](uint32_t i) {
      return (At(quad ^ kZeroQuad, i) & kValueBits) != 0 ? 1U << i : 0U;
    };
    return bit(0) | bit(1) | bit(2) | bit(3);
  }
};

template <typename Function>
auto WithCodes(Preset preset, const Function& function) {
  if (CodeBits(preset) == 4) return function(Codes<4, kInt4Zero>{});
  if (preset == Preset::kW8a16) return function(Codes<8, kUInt8Zero>{});
  return CodeBits(preset) == 8 ? function(Codes<8>{}) : function(Codes<16>{});
}

template <typename C>
absl::Status KeepTwoOfFour(const Quantized& dense, Quantized& sparse) {
  ABSL_ASSIGN_OR_RETURN(sparse.codes, Tensor::Zeros(dense.codes.dtype(),
                                                    CodesShape(sparse.scheme, dense.n, dense.k)));
  ABSL_ASSIGN_OR_RETURN(Tensor positions,
                        Tensor::Zeros(DType::kUInt8, {dense.n, CeilDiv(dense.k, 8)}));
  const int64_t quads = dense.k / 4;
  // Returns how many quads it took: all, or those before the first that is too full.
  const auto compress_row = [&](int64_t n) {
    const std::byte* from = dense.codes.data<std::byte>() + n * quads * C::kQuadBytes;
    std::byte* to = sparse.codes.mutable_data<std::byte>() + n * quads * C::kPairBytes;
    uint8_t* nibbles = positions.mutable_data<uint8_t>() + n * positions.dim(1);
    for (int64_t i = 0; i < quads; ++i) {
      const uint64_t quad = C::Load(from + i * C::kQuadBytes, C::kQuadBytes);
      const uint32_t kept = KeptPositionsFor(C::NonzeroMask(quad));
      if (kept == 0) return i;
      const uint64_t pair = C::At(quad, kept & 3) | C::At(quad, kept >> 2) * (C::kMask + 1);
      std::memcpy(to + i * C::kPairBytes, &pair, C::kPairBytes);
      nibbles[i / 2] |= kept << (4 * (i % 2));
    }
    return quads;
  };
  if (const std::optional<int64_t> n =
          FindFirst(dense.n, dense.k, [&](int64_t row) { return compress_row(row) < quads; })) {
    return InvalidArgument("codes has more than two non-zeros among the four weights from ",
                           ShapeText({{*n, 4 * compress_row(*n)}}), "; prune it to 2:4 first");
  }
  sparse.kept_positions = std::move(positions);
  return absl::OkStatus();
}

// Fills the codes of the blocks that `sparse` lists.
void CopyBlocks(const Quantized& dense, Quantized& sparse) {
  const QuantizedView w = sparse.View();
  const int64_t side = w.scheme.block_size;
  const int64_t width = SizeOf(sparse.codes.dtype());
  const auto* from = dense.codes.data<std::byte>();
  auto* to = sparse.codes.mutable_data<std::byte>();
  ParallelFor(w.n, w.k, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      for (int64_t i = w.block_row_starts[n / side]; i < w.block_row_starts[n / side + 1]; ++i) {
        std::memcpy(to + (i * side + n % side) * side * width,
                    from + (n * w.k + w.block_columns[i] * side) * width, side * width);
      }
    }
  });
}

// One flag for each block, row by row.
template <typename C>
std::vector<uint8_t> FindNonzeroBlocks(const Quantized& dense, int64_t side) {
  const int64_t columns = dense.k / side;
  const auto* codes = dense.codes.data<std::byte>();
  const auto is_nonzero = [&](int64_t block) {
    for (int64_t row = 0; row < side; ++row) {
      const int64_t first = ((block / columns * side + row) * columns + block % columns) * side / 4;
      for (int64_t i = first; i < first + side / 4; ++i) {
        if (C::NonzeroMask(C::Load(codes + i * C::kQuadBytes, C::kQuadBytes)) != 0) return true;
      }
    }
    return false;
  };
  std::vector<uint8_t> flags(dense.n / side * columns);
  ParallelFor(std::ssize(flags), side * side, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) flags[block] = is_nonzero(block);
  });
  return flags;
}

template <typename C>
absl::Status KeepBlocks(const Quantized& dense, Quantized& sparse) {
  const int64_t side = sparse.scheme.block_size;
  const int64_t columns = dense.k / side;
  const std::vector<uint8_t> stored = FindNonzeroBlocks<C>(dense, side);
  const int64_t count = std::ranges::count(stored, 1);
  ABSL_ASSIGN_OR_RETURN(sparse.codes, Tensor::Zeros(dense.codes.dtype(), {count, side, side}));
  ABSL_ASSIGN_OR_RETURN(Tensor starts, Tensor::Zeros(DType::kInt64, {dense.n / side + 1}));
  ABSL_ASSIGN_OR_RETURN(Tensor indices, Tensor::Zeros(DType::kInt64, {count}));
  for (int64_t block = 0, next = 0; block < std::ssize(stored); ++block) {
    if (stored[block] != 0) indices.mutable_data<int64_t>()[next++] = block % columns;
    starts.mutable_data<int64_t>()[block / columns + 1] = next;
  }
  sparse.block_row_starts = std::move(starts);
  sparse.block_columns = std::move(indices);
  CopyBlocks(dense, sparse);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Quantized> ToSparse(const Quantized& dense, Sparsity sparsity, int block_size) {
  if (dense.scheme.sparsity != Sparsity::kDense) {
    return InvalidArgument("scheme is ", Describe(dense.scheme), "; give a dense matrix");
  }
  SchemeSpec spec = SpecOf(dense.scheme);
  spec.sparsity = sparsity;
  spec.block_size = block_size;
  Quantized sparse = dense;
  ABSL_ASSIGN_OR_RETURN(sparse.scheme, ResolveScheme(spec, dense.n, dense.k));
  if (sparsity == Sparsity::kDense) return sparse;
  if (dense.g_idx) return InvalidArgument("g_idx is given, but a sparse matrix has none");
  ABSL_RETURN_IF_ERROR(WithCodes(dense.scheme.preset, [&]<typename C>(C) {
    return sparsity == Sparsity::kBlock ? KeepBlocks<C>(dense, sparse)
                                        : KeepTwoOfFour<C>(dense, sparse);
  }));
  return sparse;
}

}  // namespace quantd
