#include "kernels/reference/random.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd::reference {
namespace {

// SplitMix64's finalizer. Elements depend only on their index, so threads can fill them in any
// order.
uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}
uint64_t Bits(uint64_t seed, int64_t index) { return Mix(Mix(seed) + index * 0x9E3779B97F4A7C15); }

// From 0 up to 1.
float Unit(uint64_t bits) { return static_cast<float>(bits >> 40) * 0x1p-24F; }

// Makes tensors from independent streams of one seed.
class Generator {
 public:
  explicit Generator(uint64_t seed) : seed_(Mix(seed)) {}

  uint64_t NextSeed() { return ++seed_; }

  // Each element is value(random bits).
  template <typename Value>
  absl::StatusOr<Tensor> Make(DType dtype, Shape shape, const Value& value) {
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, std::move(shape)));
    const uint64_t seed = NextSeed();
    ParallelFor(tensor.size(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if constexpr (std::is_same_v<decltype(value(0)), float>) {
          StoreFloat(dtype, tensor.mutable_data(), i, value(Bits(seed, i)));
        } else {
          tensor.mutable_data<decltype(value(0))>()[i] = value(Bits(seed, i));
        }
      }
    });
    return tensor;
  }

  absl::StatusOr<Tensor> Uniform(DType dtype, Shape shape, float low, float high) {
    return Make(dtype, std::move(shape),
                [=](uint64_t bits) { return low + (high - low) * Unit(bits); });
  }

  absl::StatusOr<Tensor> Bytes(DType dtype, Shape shape, int modulus = 256) {
    return Make(dtype, std::move(shape),
                [=](uint64_t bits) { return static_cast<uint8_t>(bits % modulus); });
  }

 private:
  uint64_t seed_;
};

template <typename T>
absl::StatusOr<Tensor> FromVector(DType dtype, const std::vector<T>& values) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, {std::ssize(values)}));
  std::ranges::copy(values, tensor.mutable_data<T>());
  return tensor;
}

// Keeps about half of the blocks, and none of the second block row. Returns the shape of the codes.
absl::StatusOr<Shape> AddBlocks(Generator& random, Quantized& matrix) {
  const int side = matrix.scheme.block_size;
  const uint64_t seed = random.NextSeed();
  std::vector<int64_t> starts = {0};
  std::vector<int64_t> columns;
  for (int64_t row = 0; row < matrix.n / side; ++row) {
    for (int64_t column = 0; column < matrix.k / side && row != 1; ++column) {
      if (columns.empty() || Bits(seed, row * matrix.k + column) % 2 == 0)
        columns.push_back(column);
    }
    starts.push_back(std::ssize(columns));
  }
  ABSL_ASSIGN_OR_RETURN(matrix.block_row_starts, FromVector(DType::kInt64, starts));
  ABSL_ASSIGN_OR_RETURN(matrix.block_columns, FromVector(DType::kInt64, columns));
  return Shape{std::ssize(columns), side, side};
}

void ClearSpareNibbles(Tensor& rows, int64_t nibbles_per_row) {
  for (int64_t row = 1; row <= rows.dim(0) && nibbles_per_row % 2 != 0; ++row) {
    rows.mutable_data<uint8_t>()[row * rows.dim(1) - 1] &= 0xF;
  }
}

absl::Status AddCodes(Generator& random, DType float_type, Quantized& matrix) {
  Shape shape = {matrix.n, matrix.k};
  if (matrix.scheme.sparsity == Sparsity::kBlock) {
    ABSL_ASSIGN_OR_RETURN(shape, AddBlocks(random, matrix));
  } else if (matrix.scheme.sparsity == Sparsity::kTwoOfFour) {
    shape[1] /= 2;
    const auto two_quads = [](uint64_t bits) {
      constexpr uint8_t kLegal[] = {4, 8, 9, 12, 13, 14};
      return static_cast<uint8_t>(kLegal[bits % 6] | kLegal[bits / 6 % 6] << 4);
    };
    ABSL_ASSIGN_OR_RETURN(Tensor kept,
                          random.Make(DType::kUInt8, {matrix.n, CeilDiv(matrix.k, 8)}, two_quads));
    ClearSpareNibbles(kept, matrix.k / 4);
    matrix.kept_positions = kept;
  }
  if (CodeBits(matrix.scheme.preset) == 16) {
    ABSL_ASSIGN_OR_RETURN(matrix.codes, RandomTensor(float_type, shape, random.NextSeed(), 0.05F));
  } else if (matrix.scheme.preset == Preset::kFp8) {
    const auto not_nan = [](uint64_t bits) {
      return static_cast<uint8_t>(bits % 0x7F | (bits >> 32 & 0x80));
    };
    ABSL_ASSIGN_OR_RETURN(matrix.codes, random.Make(DType::kE4m3, shape, not_nan));
  } else if (CodeBits(matrix.scheme.preset) == 8) {
    ABSL_ASSIGN_OR_RETURN(matrix.codes,
                          random.Bytes(CodesType(matrix.scheme.preset, float_type), shape));
  } else {
    ABSL_ASSIGN_OR_RETURN(matrix.codes,
                          random.Bytes(DType::kUInt8, {shape[0], CeilDiv(shape[1], 2)}));
    ClearSpareNibbles(matrix.codes, shape[1]);
  }
  return absl::OkStatus();
}

absl::Status AddScales(Generator& random, const MatrixKind& kind, Quantized& matrix) {
  const Shape groups = ScalesShape(matrix.scheme, matrix.n, matrix.k);
  switch (matrix.scheme.preset) {
    case Preset::kW4a16: {
      // Of either sign, where mse makes them so.
      const bool has_sign = matrix.scheme.symmetric && matrix.scheme.sparsity == Sparsity::kDense;
      const auto scale = [=](uint64_t bits) {
        return (0.004F + 0.026F * Unit(bits)) * (has_sign && bits % 2 == 1 ? -1.0F : 1.0F);
      };
      ABSL_ASSIGN_OR_RETURN(matrix.scales, random.Make(kind.float_type, groups, scale));
      if (matrix.scheme.symmetric) break;
      ABSL_ASSIGN_OR_RETURN(matrix.zeros, random.Bytes(DType::kUInt8, groups, 16));
      break;
    }
    case Preset::kW4a8: {
      ABSL_ASSIGN_OR_RETURN(matrix.channel_scales,
                            random.Uniform(DType::kFloat32, {matrix.n}, 5e-4F, 2e-3F));
      if (matrix.scheme.group_size == kPerChannel) break;
      ABSL_ASSIGN_OR_RETURN(matrix.scales,
                            random.Uniform(DType::kFloat16, groups, 2, kind.saturates ? 40 : 16));
      break;
    }
    case Preset::kW4afp8: {
      // From e4m3's subnormals to beyond its largest value.
      const auto scale = [](uint64_t bits) {
        return std::ldexp(1 + Unit(bits), static_cast<int>(bits % 17) - 10);
      };
      ABSL_ASSIGN_OR_RETURN(matrix.scales, random.Make(DType::kFloat16, groups, scale));
      matrix.tensor_scale = {0.0007F, false};
      if (matrix.scheme.symmetric) break;
      ABSL_ASSIGN_OR_RETURN(matrix.offsets, random.Uniform(DType::kFloat16, groups, -4, 4));
      break;
    }
    case Preset::kNvfp4:
    case Preset::kNvfp4a16: {
      ABSL_ASSIGN_OR_RETURN(matrix.scales, random.Bytes(DType::kE4m3, groups, 0x7F));
      matrix.tensor_scale = {3000, true};
      break;
    }
    case Preset::kMxfp4:
    case Preset::kMxfp4afp8: {
      const auto exponent = [&kind](uint64_t bits) {
        const bool is_small = kind.scale_spread > 0 && bits % 3 == 0;
        return static_cast<uint8_t>(is_small ? 124 - kind.scale_spread : 117 + bits % 8);
      };
      ABSL_ASSIGN_OR_RETURN(matrix.scales, random.Make(DType::kUInt8, groups, exponent));
      break;
    }
    case Preset::kW8a8:
    case Preset::kW8a16:
    case Preset::kFp8: {
      ABSL_ASSIGN_OR_RETURN(matrix.scales, random.Uniform(kind.float_type, groups, 5e-4F, 2e-3F));
      if (matrix.scheme.symmetric) break;
      ABSL_ASSIGN_OR_RETURN(matrix.zeros, random.Bytes(DType::kUInt8, groups));
      break;
    }
    case Preset::kW16a16:
      break;
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ShuffledGroups(uint64_t seed, int64_t k, int group_size) {
  std::vector<int32_t> groups(k);
  for (int64_t i = 0; i < k; ++i) {
    groups[i] = static_cast<int32_t>(i / group_size);
    std::swap(groups[i], groups[Bits(seed, i) % (i + 1)]);
  }
  return FromVector(DType::kInt32, groups);
}

}  // namespace

std::string Describe(const MatrixKind& kind) {
  const Preset preset = kind.scheme.preset;
  const bool has_choice = IsWeightOnlyInteger(preset) || preset == Preset::kW16a16;
  return absl::StrCat(Describe(kind.scheme), has_choice ? " " : "",
                      has_choice ? Name(kind.float_type) : "", kind.act_order ? " act-order" : "",
                      kind.saturates ? " saturating" : "",
                      kind.scale_spread > 0 ? absl::StrCat(" spread ", kind.scale_spread) : "");
}

std::vector<MatrixKind> EveryMatrixKind() {
  using enum Preset;
  using enum Sparsity;
  using enum DType;
  const Scheme in_spans{
      .preset = kMxfp4afp8, .group_size = kMxfp4GroupSize, .input_group_size = kFp8BlockSize};
  std::vector<MatrixKind> kinds = {
      {{kW4a16, 128}},
      {{kW4a16, 64, false}},
      {{kW4a16, 32}, kBFloat16},
      {{kW4a16, 32, false}, kBFloat16},
      {{kW4a16, kPerChannel, false}, kBFloat16},
      {{kW4a16, 32, false}, kFloat32},
      {{kW4a16, 128}, kFloat32},
      {.scheme = {kW4a16, 32, false}, .act_order = true},
      {.scheme = {kW4a16, 128}, .float_type = kBFloat16, .act_order = true},
      {{kW4a16, 128, true, kTwoOfFour}},
      {{kW4a16, 32, true, kTwoOfFour}, kBFloat16},
      {{kW4a16, kPerChannel, true, kTwoOfFour}},
      {{kW4a16, 128, true, kTwoOfFour}, kFloat32},
      {{kW4a8, kPerChannel}},
      {{kW4a8, 128}},
      {.scheme = {kW4a8, 128}, .saturates = true},
      {{kW4afp8, kPerChannel}},
      {{kW4afp8, 128, false}},
      {{kNvfp4, kNvfp4GroupSize}},
      {{kNvfp4a16, kNvfp4GroupSize}},
      {{kW8a16, 128}},
      {{kW8a16, 32, false}, kBFloat16},
      {{kW8a16, kPerChannel, false}, kFloat32},
      {{kW8a16, 128}, kFloat32},
      {.scheme = {kW8a16, 64, false}, .act_order = true},
      {{kW8a16, kPerChannel}, kBFloat16},
      {{kW8a16, 128, true, kTwoOfFour}},
      {{kW8a16, 32, true, kTwoOfFour}, kBFloat16},
      {{kW8a16, 64, true, kTwoOfFour}, kFloat32},
      {{kFp8, kPerChannel}, kBFloat16},
      {{kFp8, kPerTensor}},
      {{kFp8, kFp8BlockSize}, kFloat32},
      {{kMxfp4, kMxfp4GroupSize}, kBFloat16},
      {{kMxfp4afp8, kMxfp4GroupSize}, kBFloat16},
      {in_spans},
      {.scheme = {kMxfp4, kMxfp4GroupSize}, .float_type = kBFloat16, .scale_spread = 24},
      {.scheme = {kMxfp4afp8, kMxfp4GroupSize}, .scale_spread = 14},
      {.scheme = {kMxfp4afp8, kMxfp4GroupSize}, .scale_spread = 24},
      {.scheme = in_spans, .scale_spread = 14},
      {.scheme = in_spans, .scale_spread = 24},
  };
  for (const auto& [preset, type] :
       {std::pair(kW8a8, kFloat16), std::pair(kW16a16, kFloat16), std::pair(kW16a16, kBFloat16)}) {
    kinds.push_back({{preset}, type});
    kinds.push_back({{preset, kPerChannel, true, kTwoOfFour}, type});
    for (const int side : {16, 32, type == kBFloat16 ? 128 : 64}) {
      kinds.push_back({{preset, kPerChannel, true, kBlock, side}, type});
    }
  }
  return kinds;
}

absl::StatusOr<Tensor> RandomTensor(DType dtype, Shape shape, uint64_t seed, float deviation) {
  return Generator(seed).Make(dtype, std::move(shape), [=](uint64_t bits) {
    // The sum of four uniform numbers from 0 to 1 has mean 2 and variance 1/3.
    const uint64_t sum =
        (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (static_cast<float>(sum) * 0x1p-16F - 2) * std::sqrt(3.0F) * deviation;
  });
}

absl::StatusOr<Quantized> RandomMatrix(const MatrixKind& kind, int64_t n, int64_t k,
                                       uint64_t seed) {
  const Scheme& scheme = kind.scheme;
  Quantized matrix;
  matrix.n = RoundUp(n, std::max(scheme.block_size, 1));
  matrix.k =
      RoundUp(k, std::max({scheme.block_size, scheme.sparsity == Sparsity::kTwoOfFour ? 4 : 1,
                           CodeTypeOf(scheme.preset) == CodeType::kE2m1 ? scheme.group_size : 1}));
  ABSL_ASSIGN_OR_RETURN(matrix.scheme, ResolveScheme(SpecOf(scheme), matrix.n, matrix.k));
  Generator random(seed);
  ABSL_RETURN_IF_ERROR(AddCodes(random, kind.float_type, matrix));
  ABSL_RETURN_IF_ERROR(AddScales(random, kind, matrix));
  if (kind.act_order && matrix.scheme.group_size != kPerChannel) {
    ABSL_ASSIGN_OR_RETURN(matrix.g_idx,
                          ShuffledGroups(random.NextSeed(), matrix.k, scheme.group_size));
  }
  return matrix;
}

absl::StatusOr<Quantized> RandomExperts(const MatrixKind& kind, int64_t experts, int64_t n,
                                        int64_t k, uint64_t seed) {
  std::vector<Quantized> matrices(experts);
  for (int64_t i = 0; i < experts; ++i) {
    ABSL_ASSIGN_OR_RETURN(matrices[i], RandomMatrix(kind, n, k, Bits(seed, i)));
    if (std::optional<TensorScale>& scale = matrices[i].tensor_scale) {
      scale->value *= 0.5F + Unit(Bits(seed, i));
    }
  }
  return StackExperts(matrices);
}

}  // namespace quantd::reference
