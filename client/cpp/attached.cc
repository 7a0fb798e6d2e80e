// The one file of the client that calls libquantd_kernels.so, so only programs that attach link it.

#include "client/cpp/attached.h"

#include <algorithm>
#include <chrono>
#include <string>

#include "client/cpp/client.h"
#include "client/cpp/connection.h"
#include "formats/status.h"

namespace quantd::client {
namespace {

absl::Status StatusOf(quantd_status code) {
  if (code == QUANTD_OK) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(code), quantd_last_error()};
}

quantd_tensor ToC(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  quantd_tensor view{tensor->data(), QUANTD_FLOAT32 + static_cast<int>(tensor->dtype()),
                     tensor->rank()};
  std::copy_n(tensor->shape().begin(), std::min<int64_t>(view.rank, std::ssize(view.shape)),
              view.shape);
  return view;
}

quantd_scale ToC(const std::optional<TensorScale>& scale) {
  return scale ? quantd_scale{scale->value, scale->divides ? 1 : 0} : quantd_scale{};
}

absl::Status LoadCopy(const FetchReply& fetched, int device, quantd_weight** handle) {
  const Quantized& q = fetched.matrix;
  const std::string scheme(Name(q.scheme.preset));
  const quantd_matrix matrix{.scheme = scheme.c_str(),
                             .n = q.n,
                             .k = q.k,
                             .group_size = q.scheme.group_size,
                             .sparsity = static_cast<int32_t>(q.scheme.sparsity),
                             .block_size = q.scheme.block_size,
                             .codes = ToC(q.codes),
                             .scales = ToC(q.scales),
                             .zeros = ToC(q.zeros),
                             .offsets = ToC(q.offsets),
                             .g_idx = ToC(q.g_idx),
                             .channel_scales = ToC(q.channel_scales),
                             .kept_positions = ToC(q.kept_positions),
                             .block_row_starts = ToC(q.block_row_starts),
                             .block_columns = ToC(q.block_columns),
                             .tensor_scale = ToC(q.tensor_scale),
                             .input_scale = ToC(q.input_scale),
                             .bias = ToC(fetched.bias),
                             .experts = static_cast<int32_t>(q.experts),
                             .input_group_size = q.scheme.input_group_size,
                             .expert_scales = ToC(q.expert_scales)};
  return StatusOf(quantd_weight_load(&matrix, device, handle));
}

}  // namespace

Attached::Attached(Weight weight, bool shared, quantd_weight* handle)
    : weight_(std::move(weight)), shared_(shared), handle_(handle, quantd_weight_close) {}

absl::Status Attached::Gemm(const quantd_gemm_args& args) const {
  return StatusOf(quantd_gemm(handle(), &args));
}

absl::Status Attached::Moe(const Attached& down, const quantd_moe_args& args) const {
  return StatusOf(quantd_moe(handle(), down.handle(), &args));
}

absl::StatusOr<Attached> Client::Attach(const WeightRef& weight, std::optional<int> device) const {
  if (!device) device = quantd_gpu_count() > 0 ? 0 : QUANTD_CPU;
  quantd_weight* handle = nullptr;
  const ClientOptions& options = connection_->options();
  if (device != QUANTD_CPU && !options.local_socket.empty()) {
    ABSL_ASSIGN_OR_RETURN(Weight found, Get(weight));
    const std::chrono::duration<double> timeout =
        options.timeout.value_or(std::chrono::milliseconds(0));
    if (quantd_weight_map(options.local_socket.c_str(), connection_->Token().c_str(),
                          found.id.c_str(), *device, timeout.count(), &handle) == QUANTD_OK) {
      return Attached(std::move(found), /*shared=*/true, handle);
    }
  }
  ABSL_ASSIGN_OR_RETURN(FetchReply fetched, Fetch(weight));
  ABSL_RETURN_IF_ERROR(LoadCopy(fetched, *device, &handle));
  return Attached(std::move(fetched.weight), /*shared=*/false, handle);
}

}  // namespace quantd::client
