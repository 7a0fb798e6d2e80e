// Client's calls that make, find and delete the daemon's weights.

#include <utility>

#include "client/cpp/client.h"
#include "client/cpp/operation.h"
#include "client/cpp/replies.h"
#include "client/cpp/requests.h"
#include "formats/status.h"
#include "wire/wire.h"

namespace quantd::client {
namespace {

absl::Status SendOptions(Operation& operation, const WeightOptions& options,
                         const std::string& request_id, v1::WeightOptions& message) {
  message.set_name(options.name);
  message.set_request_id(request_id);
  message.set_replicas(options.replicas);
  if (options.replaces) {
    ABSL_RETURN_IF_ERROR(operation.connection().CheckKnows("replaces"));
    message.set_replaces(*options.replaces);
  }
  return options.bias ? operation.Send(*options.bias, *message.mutable_bias()) : absl::OkStatus();
}

// Quantizes `rows` into buffers, as the next block of `create`.
absl::Status AddBlock(Operation& operation, const Tensor& rows, const QuantizeOptions& options,
                      v1::CreateWeightRequest& create, PutReply& result) {
  ABSL_ASSIGN_OR_RETURN(auto request, SendQuantize(operation, {rows}, options));
  request.set_delivery(v1::DELIVERY_BUFFER);
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.Call(&Stub::Quantize, request));
  if (reply->results_size() != 1) return WrongResultCount();
  const v1::Quantized& block = *create.add_blocks() = reply->results(0).quantized();
  result.losses.push_back(LossesOf(*reply).front());
  result.notes = ToVector(reply->notes());
  operation.DropInputs();
  if (block.tensor_scale().value() == create.blocks(0).tensor_scale().value()) {
    return absl::OkStatus();
  }
  return InvalidArgument("tensor_scale is not set, so each chunk got its own; give one for all");
}

}  // namespace

absl::StatusOr<PutReply> Client::Put(const std::vector<Quantized>& blocks,
                                     const WeightOptions& options) const {
  const std::string request_id = RandomToken();
  return Run(*connection_, RouteOf(options), [&](Operation& op) -> absl::StatusOr<PutReply> {
    v1::CreateWeightRequest request;
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_options()));
    for (const Quantized& block : blocks) {
      ABSL_RETURN_IF_ERROR(op.Send(block, *request.add_blocks()));
    }
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::CreateWeight, request));
    ABSL_ASSIGN_OR_RETURN(Weight weight, FromProto(reply->weight()));
    return PutReply{.weight = std::move(weight), .run = op.Describe(reply->run())};
  });
}

absl::StatusOr<PutReply> Client::Put(const FetchReply& fetched, WeightOptions options) const {
  if (!options.bias) options.bias = fetched.bias;
  return Put(std::vector{fetched.matrix}, options);
}

absl::StatusOr<PutReply> Client::QuantizeAndPut(const std::vector<Tensor>& sources,
                                                const QuantizeOptions& quantize,
                                                const WeightOptions& options) const {
  const std::string request_id = RandomToken();
  return Run(*connection_, RouteOf(options), [&](Operation& op) -> absl::StatusOr<PutReply> {
    ABSL_ASSIGN_OR_RETURN(auto request, SendQuantize(op, sources, quantize));
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_keep()));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Quantize, request));
    ABSL_ASSIGN_OR_RETURN(Weight weight, FromProto(reply->weight()));
    return PutReply{std::move(weight), LossesOf(*reply), op.Describe(reply->run()),
                    ToVector(reply->notes())};
  });
}

absl::StatusOr<PutReply> Client::PutRows(int64_t count,
                                         absl::FunctionRef<absl::StatusOr<Tensor>(int64_t)> chunk,
                                         const QuantizeOptions& quantize,
                                         const WeightOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const ServerInfo info, GetServerInfo());
  const std::chrono::duration<double> renewal(info.buffer_lease_seconds / 3);
  const std::string request_id = RandomToken();
  return Run(*connection_, RouteOf(options), [&](Operation& op) -> absl::StatusOr<PutReply> {
    v1::CreateWeightRequest request;
    PutReply result;
    Clock::time_point renewed = Clock::now();
    for (int64_t i = 0; i < count; ++i) {
      ABSL_ASSIGN_OR_RETURN(const Tensor rows, chunk(i));
      ABSL_RETURN_IF_ERROR(
          Prefixed(absl::StrCat("chunk ", i, ": "), AddBlock(op, rows, quantize, request, result)));
      if (Clock::now() - renewed < renewal) continue;
      renewed = Clock::now();
      ABSL_RETURN_IF_ERROR(op.RenewResults());
    }
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_options()));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::CreateWeight, request));
    ABSL_ASSIGN_OR_RETURN(result.weight, FromProto(reply->weight()));
    result.run = op.Describe(reply->run());
    return result;
  });
}

absl::StatusOr<Weight> Client::Get(const WeightRef& weight) const {
  v1::GetWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  return Run(*connection_, RouteOf(weight), [&](Operation& op) -> absl::StatusOr<Weight> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::GetWeight, request));
    return FromProto(reply->weight());
  });
}

absl::StatusOr<FetchReply> Client::Fetch(const WeightRef& weight) const {
  v1::GetWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  request.set_include_tensors(true);
  return Run(*connection_, RouteOf(weight), [&](Operation& op) -> absl::StatusOr<FetchReply> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::GetWeight, request));
    FetchReply result{.owner = reply->owner()};
    ABSL_ASSIGN_OR_RETURN(result.weight, FromProto(reply->weight()));
    ABSL_ASSIGN_OR_RETURN(result.matrix, op.Receive(reply->quantized()));
    if (reply->has_bias()) {
      ABSL_ASSIGN_OR_RETURN(result.bias, op.Receive(reply->bias()));
    }
    return result;
  });
}

absl::StatusOr<std::vector<Weight>> Client::List() const {
  return Run(*connection_, RandomToken(), [](Operation& op) -> absl::StatusOr<std::vector<Weight>> {
    std::vector<Weight> weights;
    v1::ListWeightsRequest request;
    do {
      ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::ListWeights, request));
      for (const v1::Weight& weight : reply->weights()) {
        ABSL_ASSIGN_OR_RETURN(weights.emplace_back(), FromProto(weight));
      }
      request.set_page_token(reply->next_page_token());
    } while (!request.page_token().empty());
    return weights;
  });
}

// By id where it can, since a name may have a new holder by the time of a retry.
absl::Status Client::Delete(const WeightRef& weight) const {
  v1::DeleteWeightRequest request;
  v1::WeightRef& target = *request.mutable_weight();
  if (weight.is_id()) target = ToProto(weight);
  bool was_sent = false;  // An attempt whose reply was lost may have done it.
  return Retry(*connection_, RouteOf(weight), connection_->NewDeadline(), [&](Operation& op) {
    for (std::string tried;; target.Clear()) {
      if (!target.has_id()) {
        v1::GetWeightRequest get;
        *get.mutable_weight() = ToProto(weight);
        const auto holder = op.Call(&Stub::GetWeight, get);
        if (was_sent && (holder.ok() || absl::IsNotFound(holder.status()))) return absl::OkStatus();
        if (!holder.ok() && !IsUnreadable(holder.status())) return holder.status();
        holder.ok() ? target.set_id((*holder)->weight().id()) : target.set_name(weight.key());
      }
      const bool is_repeat = std::exchange(was_sent, true);
      absl::Status status = op.Call(&Stub::DeleteWeight, request).status();
      if (!absl::IsNotFound(status)) return status;
      if (is_repeat) return absl::OkStatus();
      if (weight.is_id() || std::exchange(tried, target.id()) == target.id()) return status;
      was_sent = false;  // The name has changed hands since it was looked up.
    }
  });
}

}  // namespace quantd::client
