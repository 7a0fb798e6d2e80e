#include "server/rpc/handlers.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/status.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "wire/raw_messages.h"
#include "wire/wire.h"

namespace quantd::rpc {
namespace {

using engine::WeightKey;

// These two keep a reply under gRPC's default limit of 4 MiB.
constexpr int kMaxTensorsInList = 1024;
constexpr int kMaxPageSize = 1000;

absl::Status CheckCount(std::string_view field, size_t count) {
  if (count <= kMaxTensorsInList) return absl::OkStatus();
  return InvalidArgument(field, " has ", count, " entries; send at most ", kMaxTensorsInList,
                         " in one call");
}

// Whether every layout that has a tensor of this name keeps the weights' codes in it.
bool HoldsCodes(std::string_view name) {
  constexpr std::string_view kNames[] = {"B", "blocks", "qweight", "weight", "weight_packed"};
  return std::ranges::count(kNames, name) > 0;
}

// The `matrix` of a request, inline or kept.
template <typename Request>
absl::StatusOr<Quantized> ReadMatrix(Exchange& call, const Request& request) {
  if (request.has_quantized()) return call.Read(request.quantized(), "quantized");
  if (!request.has_weight()) {
    return InvalidArgument("matrix is not set; set either quantized or weight");
  }
  ABSL_ASSIGN_OR_RETURN(const WeightKey key, ReadKey(request.weight()));
  ABSL_ASSIGN_OR_RETURN(const auto weight, call.engine().GetTensors(key, call));
  return weight.second.matrix;
}

absl::StatusOr<engine::WeightOptions> ReadOptions(Exchange& call, const v1::WeightOptions& message,
                                                  std::string_view bias_field) {
  engine::WeightOptions options{
      .name = message.name(), .request_id = message.request_id(), .replicas = message.replicas()};
  if (message.has_replaces()) options.replaces = message.replaces();
  if (message.has_bias()) {
    ABSL_ASSIGN_OR_RETURN(options.bias, call.Read(message.bias(), bias_field));
  }
  return options;
}

// The weight that an earlier try of this create made, if any. It is looked up before any tensor is
// read, since the buffers of that try may be gone.
absl::StatusOr<std::optional<engine::Weight>> FindRepeated(Exchange& call,
                                                           const v1::WeightOptions& options) {
  return call.engine().FindRepeated(options.request_id(), call);
}

void Describe(const engine::Weight& weight, v1::Weight& message) {
  message.set_id(weight.id);
  message.set_name(weight.name);
  *message.mutable_scheme() = wire::ToProto(weight.scheme);
  if (weight.experts > 0) message.add_shape(weight.experts);
  message.add_shape(weight.n);
  message.add_shape(weight.k);
  message.set_has_bias(weight.has_bias);
  message.set_size_bytes(weight.size_bytes);
  message.set_replicas(static_cast<int32_t>(weight.replicas));
  message.mutable_devices()->Assign(weight.devices.begin(), weight.devices.end());
  const std::chrono::nanoseconds time = weight.create_time.time_since_epoch();
  message.mutable_create_time()->set_seconds(time.count() / std::nano::den);
  message.mutable_create_time()->set_nanos(static_cast<int32_t>(time.count() % std::nano::den));
}

void Describe(const QuantizeLoss& loss, v1::QuantizeLoss& message) {
  message.set_relative_rms_error(loss.relative_rms_error);
  message.set_max_abs_error(loss.max_abs_error);
  message.set_dropped_nonzeros(loss.dropped_nonzeros);
}

absl::StatusOr<std::vector<Tensor>> ReadSources(Exchange& call,
                                                const v1::QuantizeRequest& request) {
  ABSL_RETURN_IF_ERROR(CheckCount("sources", request.sources_size()));
  std::vector<Tensor> sources(request.sources_size());
  for (int i = 0; i < request.sources_size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(sources[i],
                          call.Read(request.sources(i), absl::StrCat("sources[", i, "]")));
  }
  return sources;
}

absl::StatusOr<QuantizeOptions> ReadOptions(Exchange& call, const v1::QuantizeRequest& request) {
  QuantizeOptions options{.rule = request.rule(),
                          .method = request.method(),
                          .prune_share = request.prune_share(),
                          .act_order = request.act_order(),
                          .damping = request.damping(),
                          .positive_scales = request.positive_scales()};
  ABSL_ASSIGN_OR_RETURN(options.scheme, wire::FromProto(request.scheme()));
  ABSL_ASSIGN_OR_RETURN(options.scale_dtype, wire::FromProto(request.scale_dtype(), "scale_dtype"));
  if (request.has_tensor_scale()) options.tensor_scale = request.tensor_scale();
  if (request.has_g_idx()) {
    ABSL_ASSIGN_OR_RETURN(options.g_idx, call.Read(request.g_idx(), "g_idx"));
  }
  if (request.has_hessian()) {
    ABSL_ASSIGN_OR_RETURN(options.hessian, call.Read(request.hessian(), "hessian"));
  }
  if (request.has_input_absmax()) options.input_absmax = request.input_absmax();
  return options;
}

absl::Status QuantizeAndKeep(Exchange& call, const v1::QuantizeRequest& request,
                             v1::QuantizeResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(std::optional<engine::Weight> weight, FindRepeated(call, request.keep()));
  if (!weight) {
    ABSL_ASSIGN_OR_RETURN(const QuantizeOptions options, ReadOptions(call, request));
    ABSL_ASSIGN_OR_RETURN(const auto keep, ReadOptions(call, request.keep(), "keep.bias"));
    ABSL_ASSIGN_OR_RETURN(std::vector<Tensor> sources, ReadSources(call, request));
    ABSL_ASSIGN_OR_RETURN(weight,
                          call.engine().QuantizeAndKeep(std::move(sources), options, keep, call));
  }
  for (const QuantizeLoss& loss : weight->losses) {
    Describe(loss, *reply.add_results()->mutable_loss());
  }
  if (!weight->note.empty()) reply.add_notes(weight->note);
  Describe(*weight, *reply.mutable_weight());
  return absl::OkStatus();
}

void Describe(const engine::DeviceStats& device, v1::DeviceInfo& message) {
  const DeviceInfo& info = *device.info;
  message.set_name(info.name);
  message.set_model(info.model);
  message.set_compute_capability(info.compute_capability);
  message.set_kernel_capability(info.kernel_capability);
  message.set_memory_total_bytes(info.memory_total_bytes);
  message.set_memory_used_bytes(device.memory_used_bytes);
  message.set_memory_budget_bytes(device.budget_bytes);
  for (const std::string& kernel : info.disabled_kernels) message.add_disabled_kernels(kernel);
}

void Describe(const PresetInfo& info, v1::SchemeInfo& message) {
  message.set_name(info.name);
  message.set_codes(Name(CodeTypeOf(info.preset)));
  message.set_activations(Name(ActivationTypeOf(info.preset)));
  for (const int size : info.group_sizes) message.add_group_sizes(size);
  for (const Sparsity sparsity : info.sparsities) message.add_sparsities(wire::ToProto(sparsity));
  for (const std::string_view rule : RulesOf(info.preset)) message.add_rules(rule);
  for (const std::string_view layout : LayoutsOf(info.preset)) message.add_layouts(layout);
}

void Describe(const KernelSupport& support, v1::KernelSupport& message) {
  message.set_scheme(Name(support.preset));
  message.set_sparsity(wire::ToProto(support.sparsity));
  message.set_compute_capability(support.compute_capability);
  message.set_kernel(support.kernel);
  message.set_native(support.native);
  message.set_run_on_hardware(support.run_on_hardware);
}

}  // namespace

absl::Status Handle(Exchange& call, const v1::QuantizeRequest& request,
                    v1::QuantizeResponse& reply) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery()));
  if (request.has_keep()) return QuantizeAndKeep(call, request, reply);
  ABSL_ASSIGN_OR_RETURN(const QuantizeOptions options, ReadOptions(call, request));
  ABSL_ASSIGN_OR_RETURN(std::vector<Tensor> sources, ReadSources(call, request));
  ABSL_ASSIGN_OR_RETURN(const std::vector<QuantizeResult> results,
                        call.engine().Quantize(std::move(sources), options, call));
  if (!results.front().note.empty()) reply.add_notes(results.front().note);
  for (const QuantizeResult& result : results) {
    v1::QuantizeResult& message = *reply.add_results();
    Describe(result.loss, *message.mutable_loss());
    message.mutable_loss()->set_source_norm(result.loss.source_norm);
    ABSL_RETURN_IF_ERROR(call.Write(result.matrix, *message.mutable_quantized()));
  }
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::PackRequest& request, v1::PackResponse& reply) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery()));
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, ReadMatrix(call, request));
  ABSL_ASSIGN_OR_RETURN(const Packed packed, engine::Engine::Pack(matrix, request.layout(), call));
  for (const auto& [name, tensor] : packed.tensors) {
    ABSL_RETURN_IF_ERROR(call.Write(tensor, (*reply.mutable_tensors())[name]));
  }
  reply.mutable_notes()->Assign(packed.notes.begin(), packed.notes.end());
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::UnpackRequest& request, v1::UnpackResponse& reply) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery()));
  ABSL_RETURN_IF_ERROR(CheckCount("tensors", request.tensors().size()));
  ABSL_RETURN_IF_ERROR(ByteSize(DType::kUInt8, request.shape()).status());
  const Shape shape(request.shape().begin(), request.shape().end());
  ABSL_ASSIGN_OR_RETURN(const SchemeSpec scheme, wire::FromProto(request.scheme()));
  TensorMap tensors;
  for (const auto& [name, tensor] : request.tensors()) {
    const std::string field = absl::StrCat("tensors[", Quoted(name), "]");
    ABSL_ASSIGN_OR_RETURN(
        tensors[name], HoldsCodes(name) ? call.ReadBits(tensor, field) : call.Read(tensor, field));
  }
  ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked,
                        engine::Engine::Unpack(tensors, request.layout(), shape, scheme, call));
  reply.mutable_notes()->Assign(unpacked.notes.begin(), unpacked.notes.end());
  return call.Write(unpacked.matrix, *reply.mutable_quantized());
}

absl::Status Handle(Exchange& call, const v1::DequantizeRequest& request,
                    v1::DequantizeResponse& reply) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery()));
  ABSL_ASSIGN_OR_RETURN(const std::optional<DType> dtype,
                        wire::FromProto(request.dtype(), "dtype"));
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, ReadMatrix(call, request));
  ABSL_ASSIGN_OR_RETURN(const Tensor tensor, call.engine().Dequantize(matrix, dtype, call));
  return call.Write(tensor, *reply.mutable_tensor());
}

absl::Status Handle(Exchange& call, const v1::CreateWeightRequest& request,
                    v1::CreateWeightResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(std::optional<engine::Weight> weight,
                        FindRepeated(call, request.options()));
  if (!weight) {
    ABSL_ASSIGN_OR_RETURN(const auto options, ReadOptions(call, request.options(), "options.bias"));
    std::vector<Quantized> blocks;
    for (const v1::Quantized& message : request.blocks()) {
      ABSL_ASSIGN_OR_RETURN(Quantized block,
                            call.Read(message, absl::StrCat("blocks[", blocks.size(), "]")));
      blocks.push_back(std::move(block));
    }
    ABSL_ASSIGN_OR_RETURN(weight, call.engine().CreateWeight(blocks, options, call));
  }
  Describe(*weight, *reply.mutable_weight());
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::GetWeightRequest& request,
                    v1::GetWeightResponse& reply) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery()));
  ABSL_ASSIGN_OR_RETURN(const WeightKey key, ReadKey(request.weight()));
  if (!request.include_tensors()) {
    ABSL_ASSIGN_OR_RETURN(const engine::Weight weight, call.engine().GetWeight(key, call));
    Describe(weight, *reply.mutable_weight());
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const auto found, call.engine().GetTensors(key, call));
  const auto& [weight, tensors] = found;
  Describe(weight, *reply.mutable_weight());
  if (call.tenant() == nullptr || call.tenant()->owner == weight.owner)
    reply.set_owner(weight.owner);
  ABSL_RETURN_IF_ERROR(call.Write(tensors.matrix, *reply.mutable_quantized()));
  return tensors.bias ? call.Write(*tensors.bias, *reply.mutable_bias()) : absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::ListWeightsRequest& request,
                    v1::ListWeightsResponse& reply) {
  if (request.page_size() < 0) {
    return InvalidArgument("page_size is ", request.page_size(), "; use 0 to ", kMaxPageSize);
  }
  const size_t size =
      request.page_size() == 0 ? kMaxPageSize : std::min(request.page_size(), kMaxPageSize);
  ABSL_ASSIGN_OR_RETURN(const engine::WeightPage page,
                        call.engine().ListWeights(request.page_token(), size, call));
  reply.set_next_page_token(page.next_token);
  for (const engine::Weight& weight : page.weights) Describe(weight, *reply.add_weights());
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::DeleteWeightRequest& request,
                    v1::DeleteWeightResponse& /*reply*/) {
  ABSL_ASSIGN_OR_RETURN(const WeightKey key, ReadKey(request.weight()));
  return call.engine().DeleteWeight(key, call);
}

absl::Status Handle(Exchange& call, const v1::CreateBufferRequest& request,
                    v1::CreateBufferResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(*reply.mutable_id(), call.new_buffers().AddScratch(request.size_bytes()));
  reply.set_lease_seconds(call.engine().limits().buffer_lease.count());
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::WriteBufferRequest& chunk,
                    v1::WriteBufferResponse& reply) {
  return Handle(call, chunk, absl::MakeCordFromExternal(chunk.data(), [] {}), reply);
}

absl::Status Handle(Exchange& call, const v1::WriteBufferRequest& chunk, const absl::Cord& data,
                    v1::WriteBufferResponse& reply) {
  // Found anew for each chunk, so that a stream that stalls keeps no memory alive.
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<engine::Buffer> buffer, call.FindBuffer(chunk.id()));
  ABSL_RETURN_IF_ERROR(buffer->Write(chunk.offset(), data.size(), [&](std::span<std::byte> to) {
    wire::CopyCord(data, to.data());
  }));
  reply.set_written_bytes(reply.written_bytes() + data.size());
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::ReadBufferRequest& request, Tensor& range) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<engine::Buffer> buffer,
                        call.FindBuffer(request.id()));
  if (request.size_bytes() > buffer->size()) {
    return InvalidArgument("size_bytes is ", request.size_bytes(), ", but the buffer has ",
                           buffer->size(), "; use 0 to read to its end");
  }
  const uint64_t rest = buffer->size() - std::min(request.offset(), buffer->size());
  const auto size = static_cast<int64_t>(request.size_bytes() == 0 ? rest : request.size_bytes());
  ABSL_ASSIGN_OR_RETURN(range, buffer->View(request.offset(), DType::kUInt8, {size}));
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::DeleteBufferRequest& request,
                    v1::DeleteBufferResponse& /*reply*/) {
  call.engine().buffers().Delete(request.id(), call.tenant());
  return absl::OkStatus();
}

absl::Status Handle(Exchange& call, const v1::GetServerInfoRequest& /*request*/,
                    v1::GetServerInfoResponse& reply) {
  reply.set_version(QUANTD_VERSION);
  reply.set_instance_id(call.engine().instance_id());
  for (const engine::DeviceStats& device : call.engine().stats().devices) {
    Describe(device, *reply.add_devices());
  }
  for (const PresetInfo& info : Presets()) Describe(info, *reply.add_schemes());
  for (const KernelSupport& support : SupportMatrix()) Describe(support, *reply.add_kernels());
  const engine::Limits& limits = call.engine().limits();
  reply.mutable_limits()->set_max_message_bytes(limits.max_message_bytes);
  reply.mutable_limits()->set_max_tensor_bytes(limits.max_tensor_bytes);
  reply.mutable_limits()->set_max_buffer_bytes(limits.max_buffer_bytes);
  reply.mutable_limits()->set_max_name_bytes(static_cast<uint32_t>(limits.max_name_bytes));
  reply.mutable_limits()->set_max_output_bytes(limits.max_output_bytes);
  reply.mutable_limits()->set_buffer_lease_seconds(limits.buffer_lease.count());
  reply.set_has_store(call.engine().has_store());
  return absl::OkStatus();
}

}  // namespace quantd::rpc
