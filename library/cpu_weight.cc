#include <quantd/kernels.h>

#include <cstring>
#include <utility>
#include <vector>

#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/cpu/gemm.h"
#include "library/weight.h"
#include "ops/host_chain.h"

namespace quantd::library {
namespace {

// The two have one shape. The elements of `to` may be the narrower integers.
void CopyOnCpu(const Strided& to, const Strided& from) {
  const bool by_rows = to.dtype == from.dtype && to.HasWholeRows() && from.HasWholeRows();
  ParallelFor(to.rows, to.columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < (by_rows ? 1 : to.columns); ++column) {
        std::memcpy(to.data + row * to.row_pitch + column * to.column_pitch,
                    from.data + row * from.row_pitch + column * from.column_pitch,
                    by_rows ? to.row_bytes() : SizeOf(to.dtype));
      }
    }
  });
}

Strided ViewOf(const Tensor& tensor) {
  return Strided::RowMajor(const_cast<void*>(tensor.data()), tensor.dtype(), tensor.dim(0),
                           tensor.dim(1));
}

// Shares the memory where it can.
absl::StatusOr<Tensor> TensorOf(const Strided& matrix) {
  const Shape shape = {matrix.rows, matrix.columns};
  if (matrix.IsRowMajor()) {
    const auto size = static_cast<size_t>(matrix.rows * matrix.row_bytes());
    return Tensor::Wrap(matrix.dtype, shape, {matrix.data, size}, /*owner=*/nullptr);
  }
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(matrix.dtype, shape));
  CopyOnCpu(ViewOf(tensor), matrix);
  return tensor;
}

class WeightOnCpu final : public Weight {
 public:
  // A stack has several matrices.
  WeightOnCpu(const Quantized& outline, std::vector<HostMatrix> matrices)
      : Weight(outline, QUANTD_CPU, absl::StrCat("cpu_", Name(outline.scheme.preset))),
        matrices_(std::move(matrices)) {}

  const std::vector<HostMatrix>& matrices() const { return matrices_; }

  absl::Status Gemm(const Call& call) const override {
    LayerOptions layer{.options = call.options};
    std::vector<const HostMatrix*> weights;
    for (const HostMatrix& weight : matrices_) {
      layer.matrices.push_back(&weight.matrix);
      weights.push_back(&weight);
    }
    if (call.bias) {
      ABSL_ASSIGN_OR_RETURN(const Tensor bias, TensorOf(*call.bias));
      layer.options.bias = bias.Reshaped({bias.size()});
    }
    ABSL_ASSIGN_OR_RETURN(const Tensor x, TensorOf(call.x));
    ABSL_ASSIGN_OR_RETURN(const ChainCall chain,
                          MakeChainCall({&layer, 1}, x, call.chain.params.top_k));
    ABSL_ASSIGN_OR_RETURN(const ChainResult result,
                          RunHostChain(weights, chain, cpu::Gemm, absl::OkStatus));
    CopyOnCpu(call.y, ViewOf(result.y));
    if (call.indices) CopyOnCpu(*call.indices, ViewOf(*result.indices));
    return absl::OkStatus();
  }

 private:
  std::vector<HostMatrix> matrices_;
};

}  // namespace

absl::StatusOr<WeightRef> LoadOnCpu(const Quantized& matrix, const std::optional<Tensor>& bias) {
  ABSL_ASSIGN_OR_RETURN(const Quantized copy, StackRows({&matrix, 1}));
  return std::make_shared<WeightOnCpu>(copy, std::vector<HostMatrix>{{copy, bias}});
}

absl::StatusOr<WeightRef> StackOnCpu(std::span<const WeightRef> parts, const Quantized& outline) {
  std::vector<HostMatrix> matrices;
  for (const WeightRef& part : parts) {
    const std::vector<HostMatrix>& own = static_cast<const WeightOnCpu&>(*part).matrices();
    matrices.insert(matrices.end(), own.begin(), own.end());
  }
  return std::make_shared<WeightOnCpu>(outline, std::move(matrices));
}

}  // namespace quantd::library
