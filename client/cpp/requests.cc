#include "client/cpp/requests.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "wire/wire.h"

namespace quantd::client {

// Metadata must be short and printable, which names need not.
std::string RouteOf(const WeightRef& weight) {
  constexpr size_t kMaxBytes = 128;
  std::string route = (weight.name().empty() ? weight.key() : weight.name()).substr(0, kMaxBytes);
  std::ranges::replace_if(route, [](char c) { return !absl::ascii_isgraph(c); }, '_');
  return route;
}

std::string RouteOf(const Matrix& matrix) {
  const auto* weight = std::get_if<WeightRef>(&matrix);
  return weight != nullptr ? RouteOf(*weight) : RandomToken();
}

std::string RouteOf(const WeightOptions& options) {
  return options.name.empty() ? RandomToken() : RouteOf(WeightRef::ByName(options.name));
}

v1::WeightRef ToProto(const WeightRef& weight) {
  v1::WeightRef message;
  weight.is_id() ? message.set_id(weight.key()) : message.set_name(weight.key());
  return message;
}

absl::StatusOr<v1::QuantizeRequest> SendQuantize(Operation& operation,
                                                 const std::vector<Tensor>& sources,
                                                 const QuantizeOptions& options) {
  v1::QuantizeRequest request;
  *request.mutable_scheme() = wire::ToProto(options.scheme);
  request.set_rule(options.rule);
  request.set_method(options.method);
  request.set_prune_share(options.prune_share);
  if (options.scale_dtype) request.set_scale_dtype(wire::ToProto(*options.scale_dtype));
  if (options.tensor_scale) request.set_tensor_scale(*options.tensor_scale);
  request.set_act_order(options.act_order);
  request.set_damping(options.damping);
  request.set_positive_scales(options.positive_scales);
  if (options.input_absmax) request.set_input_absmax(*options.input_absmax);
  if (options.hessian) {
    ABSL_RETURN_IF_ERROR(operation.Send(*options.hessian, *request.mutable_hessian()));
  }
  if (options.g_idx) {
    ABSL_RETURN_IF_ERROR(operation.Send(*options.g_idx, *request.mutable_g_idx()));
  }
  for (const Tensor& source : sources) {
    ABSL_RETURN_IF_ERROR(operation.Send(source, *request.add_sources()));
  }
  return request;
}

absl::Status WrongResultCount() {
  return absl::InternalError("the reply does not have one result for each source");
}

}  // namespace quantd::client
