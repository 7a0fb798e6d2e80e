#include "devices/self_test.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "devices/host/host_device.h"
#include "formats/presets.h"
#include "formats/status.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"

namespace quantd {
namespace {

using reference::MatrixKind;

struct Size {
  int64_t n;
  int64_t k;
};

// Neither extent fills a tile, and K is long enough to be split.
constexpr Size kShortSize = {136, 1200};
constexpr int64_t kShortRows[] = {1, 3, 13, 29, 50, 150};
constexpr int64_t kShortProducts = 1 << 17;
constexpr Size kRoutedSize = {72, 288};
constexpr int64_t kRoutedRows[] = {5, 150};

constexpr Size kLongSizes[] = {{1, 1}, {24, 100}, kShortSize, {128, 8192}, {1100, 520}};
constexpr int64_t kLongRows[] = {1, 8, 9, 17, 33, 65, 300};
constexpr Size kManyRowsSize = {136, 256};
constexpr int64_t kManyRows[] = {1030};
constexpr int64_t kLongProducts = 1 << 18;

// The types of x that reach each decoder of `kind`.
std::vector<DType> InputTypes(const MatrixKind& kind) {
  if (kind.scheme.preset == Preset::kNvfp4a16 || kind.scheme.preset == Preset::kMxfp4) {
    return {DType::kFloat16, DType::kBFloat16};
  }
  return {kind.float_type};
}

// Checks as many results of each call as take `products` products. Adds the kernels that ran to
// `kernels`.
absl::Status CheckGemms(const MatrixLoader& load, const MatrixKind& kind, const Quantized& matrix,
                        std::span<const DType> types, std::span<const int64_t> row_counts,
                        int64_t products, std::set<std::string>& kernels,
                        std::optional<DType> out_dtype = std::nullopt) {
  Trace trace;
  ABSL_ASSIGN_OR_RETURN(const Multiplier multiply, load(matrix));
  GemmOptions options;
  ABSL_ASSIGN_OR_RETURN(options.bias, reference::RandomTensor(DType::kFloat32, {matrix.n}, 2));
  for (const DType type : types) {
    for (const int64_t m : row_counts) {
      // Float32 shows the smallest errors, and 16-bit results take another epilogue in large tiles.
      options.out_dtype = out_dtype.value_or(m < 100 ? DType::kFloat32 : DType::kBFloat16);
      ABSL_ASSIGN_OR_RETURN(const Tensor x, reference::RandomTensor(type, {m, matrix.k}, m));
      ABSL_ASSIGN_OR_RETURN(const GemmCall call, MakeGemmCall(matrix, x, options));
      ABSL_ASSIGN_OR_RETURN(const Tensor y, multiply(ChainOf(call, &matrix), trace));
      kernels.insert(trace.kernel);
      ABSL_RETURN_IF_ERROR(Prefixed(
          absl::StrFormat("%s with M=%d, N=%d, K=%d: ", Describe(kind), m, matrix.n, matrix.k),
          reference::CheckGemm(matrix, call, y,
                               {products / matrix.k, Fp8SumInputs(trace.kernel)})));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckGemms(const MatrixLoader& load, const MatrixKind& kind, Size size,
                        std::span<const int64_t> row_counts, int64_t products,
                        std::set<std::string>& kernels) {
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, RandomMatrix(kind, size.n, size.k, 1));
  return CheckGemms(load, kind, matrix, InputTypes(kind), row_counts, products, kernels);
}

// Tensor cores take some types only in limbs.
absl::Status CheckEveryType(const MatrixLoader& load, const MatrixKind& kind,
                            std::set<std::string>& kernels) {
  if (ActivationTypeOf(kind.scheme.preset) != ActivationType::kFloat) return absl::OkStatus();
  constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
  const auto [m, n, k] = kUnsplitCheck;
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, RandomMatrix(kind, n, k, 1));
  return CheckGemms(load, kind, matrix, kTypes, {{3}}, kShortProducts / 8, kernels);
}

// The FP4 kernels choose a tile by the number of tokens and the type of y, and an odd N takes a
// second pass. The other extents go past the largest tile.
absl::Status CheckFp4Tiles(const MatrixLoader& load, const MatrixKind& kind,
                           std::set<std::string>& kernels) {
  constexpr int64_t kRows[] = {3, 300};
  for (const Size size : {Size{264, 320}, Size{7, 320}}) {
    ABSL_ASSIGN_OR_RETURN(const Quantized matrix, RandomMatrix(kind, size.n, size.k, 1));
    for (const DType out_dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
      ABSL_RETURN_IF_ERROR(CheckGemms(load, kind, matrix, InputTypes(kind), kRows, kShortProducts,
                                      kernels, out_dtype));
    }
  }
  return absl::OkStatus();
}

// With few tokens and with many. One of the experts gets none.
absl::Status CheckRoutes(const MatrixLoader& load, const MatrixKind& kind,
                         std::set<std::string>& kernels) {
  constexpr int64_t kExperts = 3;
  constexpr int32_t kIds[] = {2, 0, 2, -1, 2};
  const auto [n, k] = kRoutedSize;
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, RandomExperts(kind, kExperts, n, k, 1));
  ABSL_ASSIGN_OR_RETURN(const Multiplier multiply, load(matrix));
  LayerOptions layer{{&matrix}};
  ABSL_ASSIGN_OR_RETURN(layer.options.bias,
                        reference::RandomTensor(DType::kFloat32, {kExperts, matrix.n}, 2));
  for (const int64_t m : kRoutedRows) {
    ABSL_ASSIGN_OR_RETURN(const Tensor x,
                          reference::RandomTensor(kind.float_type, {m, matrix.k}, m));
    ABSL_ASSIGN_OR_RETURN(Tensor ids, Tensor::Zeros(DType::kInt32, {m}));
    for (int64_t i = 0; i < m; ++i) ids.mutable_data<int32_t>()[i] = kIds[i % std::ssize(kIds)];
    ABSL_ASSIGN_OR_RETURN(const ChainCall call, MakeChainCall({&layer, 1}, x, 0, {ids}));
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const Tensor y, multiply(call, trace));
    kernels.insert(trace.kernel);
    ABSL_RETURN_IF_ERROR(Prefixed(
        absl::StrFormat("%s with experts and M=%d: ", Describe(kind), m),
        reference::CheckRoutedGemm(matrix, call, y,
                                   {kShortProducts / 8 / matrix.k, Fp8SumInputs(trace.kernel)})));
  }
  return absl::OkStatus();
}

absl::Status CheckSameValues(std::string_view what, const Tensor& actual, const Tensor& expected) {
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (actual.FloatAt(i) != expected.FloatAt(i)) {
      return absl::InternalError(absl::StrFormat("%s: element %d is %.9g, expected %.9g", what, i,
                                                 actual.FloatAt(i), expected.FloatAt(i)));
    }
  }
  return absl::OkStatus();
}

// Dequantizes a random matrix, then quantizes the result, on `device` and on the reference.
absl::Status CheckRounding(Device& device, const MatrixKind& kind, const std::string& method) {
  const std::unique_ptr<Device> oracle = MakeReferenceDevice();
  Trace trace;
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, RandomMatrix(kind, kShortSize.n, kShortSize.k, 3));
  ABSL_ASSIGN_OR_RETURN(const Tensor expected, oracle->Dequantize(matrix, kind.float_type, trace));
  ABSL_ASSIGN_OR_RETURN(const Tensor actual, device.Dequantize(matrix, kind.float_type, trace));
  ABSL_RETURN_IF_ERROR(CheckSameValues("Dequantize", actual, expected));

  const QuantizeOptions options{
      .scheme = SpecOf(matrix.scheme), .method = method, .g_idx = matrix.g_idx};
  ABSL_ASSIGN_OR_RETURN(const QuantizeCall call, MakeQuantizeCall({expected}, options));
  const auto round_trip = [&](Device& rounder) -> absl::StatusOr<Tensor> {
    ABSL_ASSIGN_OR_RETURN(const auto results, rounder.Quantize(call, trace));
    return oracle->Dequantize(results.front().matrix, DType::kFloat32, trace);
  };
  ABSL_ASSIGN_OR_RETURN(const Tensor by_device, round_trip(device));
  ABSL_ASSIGN_OR_RETURN(const Tensor by_oracle, round_trip(*oracle));
  return CheckSameValues("Quantize by " + method, by_device, by_oracle);
}

}  // namespace

MatrixLoader LoaderOf(Device& device) {
  return [&device](const Quantized& matrix) -> absl::StatusOr<Multiplier> {
    Trace unused;
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<ResidentWeight> weight,
                          device.Load(matrix, std::nullopt, unused));
    return [&device, weight](const ChainCall& call, Trace& trace) -> absl::StatusOr<Tensor> {
      const std::array<const ResidentWeight*, 1> weights = {weight.get()};
      ABSL_ASSIGN_OR_RETURN(const ChainResult result,
                            device.Chain(weights, call, absl::OkStatus, trace));
      return result.y;
    };
  };
}

absl::Status CheckKernel(const Kernel& kernel, int capability,
                         std::span<const std::string> disabled, const MatrixLoader& load) {
  std::set<std::string> kernels;
  bool has_routed = false;
  for (const MatrixKind& kind : reference::EveryMatrixKind()) {
    if (&ChooseKernel(kind.scheme, kind.float_type, capability, disabled, kind.scale_spread) !=
        &kernel) {
      continue;
    }
    ABSL_RETURN_IF_ERROR(CheckGemms(load, kind, kShortSize, kShortRows, kShortProducts, kernels));
    const auto [m, n, k] = kUnsplitCheck;
    ABSL_RETURN_IF_ERROR(CheckGemms(load, kind, {n, k}, {{m}}, kShortProducts / 8, kernels));
    ABSL_RETURN_IF_ERROR(CheckEveryType(load, kind, kernels));
    if (kernel.mainloop == Mainloop::kFp4) {
      ABSL_RETURN_IF_ERROR(CheckFp4Tiles(load, kind, kernels));
    }
    if (kind.scheme.sparsity == Sparsity::kDense && !std::exchange(has_routed, true)) {
      ABSL_RETURN_IF_ERROR(CheckRoutes(load, kind, kernels));
    }
  }
  return absl::OkStatus();
}

bool RunSelfTest(Device& device, std::ostream& report) {
  const DeviceInfo& info = device.info();
  report << info.name << ": " << info.model;
  if (info.compute_capability != 0) {
    report << ", sm" << info.compute_capability << ", with the kernels of sm"
           << info.kernel_capability;
  }
  report << "\n";
  if (!info.disabled_kernels.empty()) {
    report << "  switched off at start-up: " << absl::StrJoin(info.disabled_kernels, ", ") << "\n";
  }
  const std::vector<MatrixKind> kinds = reference::EveryMatrixKind();
  const MatrixLoader load = LoaderOf(device);
  int failures = 0;
  for (const MatrixKind& kind : kinds) {
    std::set<std::string> kernels;
    absl::Status status = CheckRounding(device, kind, "rtn");
    if (status.ok()) status = CheckRounding(device, kind, "mse");
    for (const Size size : kLongSizes) {
      if (status.ok()) status = CheckGemms(load, kind, size, kLongRows, kLongProducts, kernels);
    }
    if (status.ok())
      status = CheckGemms(load, kind, kManyRowsSize, kManyRows, kLongProducts, kernels);
    if (status.ok()) status = CheckEveryType(load, kind, kernels);
    if (status.ok() && kind.scheme.sparsity == Sparsity::kDense) {
      status = CheckRoutes(load, kind, kernels);
    }
    report << absl::StrFormat("  %-42s %-33s %s\n", Describe(kind), absl::StrJoin(kernels, ","),
                              status.ok() ? "ok" : absl::StrCat("FAILED: ", status.message()))
           << std::flush;
    failures += status.ok() ? 0 : 1;
  }
  report << "  " << std::ssize(kinds) - failures << " of " << kinds.size()
         << " kinds of matrix agree with the reference\n";
  return failures == 0 && info.disabled_kernels.empty();
}

}  // namespace quantd
