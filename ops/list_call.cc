#include "ops/list_call.h"

#include <utility>

#include "formats/status.h"
#include "ops/mask.h"

namespace quantd {

absl::StatusOr<ListCall> MakeListCall(const LayerOptions& layer, const Tensor& x, int64_t top_k,
                                      const RowOptions& rows) {
  ABSL_RETURN_IF_ERROR(CheckTopK(top_k));
  int64_t n = 0;
  for (const Quantized* matrix : layer.matrices) n += matrix->n;
  if (n > kMaxRows) {
    return InvalidArgument("weights have ", n, " rows in all; use at most ", kMaxRows);
  }
  std::optional<Tensor> bias;
  if (layer.options.bias) {
    ABSL_ASSIGN_OR_RETURN(bias, WidenBias(*layer.options.bias, n));
  }
  std::optional<Tensor> mask;
  if (rows.mask && x.rank() > 0) {
    ABSL_ASSIGN_OR_RETURN(mask, CheckMask(*rows.mask, n, x.shape()));
  }

  ListCall list;
  int64_t first = 0;
  for (const Quantized* matrix : layer.matrices) {
    LayerOptions own{{matrix}, layer.options, layer.nonlinearity};
    if (bias) own.options.bias = bias->Rows(first, matrix->n);
    RowOptions own_rows = rows;
    if (mask) {
      ABSL_ASSIGN_OR_RETURN(const Tensor bits, SliceMask(*mask, first, matrix->n));
      Shape shape = rows.mask->shape();
      shape.back() = bits.dim(1);
      own_rows.mask = bits.Reshaped(std::move(shape));
    }
    absl::StatusOr<ChainCall> call = MakeChainCall({&own, 1}, x, top_k, own_rows);
    if (!call.ok()) {
      return Prefixed(absl::StrCat("weights[", list.parts.size(), "]: "), call.status());
    }
    list.out_dtype = std::exchange(call->params.out_dtype, DType::kFloat32);
    list.y_shape = call->y_shape;
    list.parts.push_back({*std::move(call), first});
    first += matrix->n;
  }
  return list;
}

}  // namespace quantd
