#include <quantd/kernels.h>

#include <cstring>
#include <utility>
#include <vector>

#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/cpu/gemm.h"
#include "library/arguments.h"
#include "library/weight.h"
#include "ops/host_chain.h"
#include "ops/routes.h"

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

// Turns the ids that are no expert's into -1, and returns where they were.
absl::StatusOr<std::vector<int64_t>> DropStrayIds(Tensor& ids, int64_t experts) {
  ABSL_ASSIGN_OR_RETURN(Tensor valid, Tensor::Zeros(DType::kInt32, ids.shape()));
  std::vector<int64_t> strays;
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ExpertIdAt(ids, i);
    const bool is_stray = id < -1 || id >= experts;
    if (is_stray) strays.push_back(i);
    valid.mutable_data<int32_t>()[i] = is_stray ? -1 : static_cast<int32_t>(id);
  }
  ids = std::move(valid);
  return strays;
}

class WeightOnCpu final : public Weight {
 public:
  // A stack has several matrices.
  WeightOnCpu(const Quantized& outline, std::vector<HostMatrix> matrices)
      : Weight(outline, QUANTD_CPU, absl::StrCat("cpu_", Name(outline.scheme.preset))),
        matrices_(std::move(matrices)) {}

  const std::vector<HostMatrix>& matrices() const { return matrices_; }

  absl::Status Run(const Call& call) const override {
    auto layers = call.layers;
    std::vector<const HostMatrix*> weights;
    for (size_t i = 0; i < layers.size(); ++i) {
      layers[i].matrices.clear();
      for (const HostMatrix& weight : static_cast<const WeightOnCpu*>(call.weights[i])->matrices_) {
        layers[i].matrices.push_back(&weight.matrix);
        weights.push_back(&weight);
      }
    }
    if (call.bias) {
      ABSL_ASSIGN_OR_RETURN(const Tensor bias, TensorOf(*call.bias));
      layers.front().options.bias = bias.Reshaped(WithExperts(outline().experts, {outline().n}));
    }
    ABSL_ASSIGN_OR_RETURN(const Tensor x, TensorOf(call.x));
    ABSL_ASSIGN_OR_RETURN(RowOptions rows, RowOptionsOf(call, TensorOf));
    std::vector<int64_t> strays;
    if (rows.expert_ids) {
      ABSL_ASSIGN_OR_RETURN(strays, DropStrayIds(*rows.expert_ids, outline().experts));
    }
    ABSL_ASSIGN_OR_RETURN(const ChainCall chain,
                          MakeChainCall(layers, x, call.chain.params.top_k, rows));
    ABSL_ASSIGN_OR_RETURN(ChainResult result,
                          RunHostChain(weights, chain, cpu::Gemm, absl::OkStatus));
    for (const int64_t stray : strays) {
      const int64_t first = stray / chain.params.routes * call.y.columns;
      for (int64_t i = first; i < first + call.y.columns; ++i) {
        StoreFloat(result.y.dtype(), result.y.mutable_data(), i, QuietNan());
      }
    }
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
