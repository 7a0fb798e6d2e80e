#include "server/engine/engine.h"

#include <chrono>
#include <utility>

#include "formats/stack.h"
#include "formats/status.h"
#include "server/engine/random_id.h"

namespace quantd::engine {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

// Of UTF-8 text: U+0000 to U+001F, and U+007F to U+009F.
bool HasControlCharacter(std::string_view text) {
  unsigned char previous = 0;
  for (const unsigned char byte : text) {
    if (byte < 0x20 || byte == 0x7F || (previous == 0xC2 && byte < 0xA0)) return true;
    previous = byte;
  }
  return false;
}

absl::Status CheckWeightOptions(const WeightOptions& options, int64_t n, const Limits& limits) {
  if (std::ssize(options.name) > limits.max_name_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat("name has ", options.name.size(),
                                                     " bytes; use at most ", limits.max_name_bytes,
                                                     ", or raise the daemon's --max-name-bytes"));
  }
  if (HasControlCharacter(options.name)) {
    return InvalidArgument("name is ", Quoted(options.name), "; leave out the control characters");
  }
  if (options.request_id.size() > kMaxRequestIdBytes) {
    return InvalidArgument("request_id has ", options.request_id.size(), " bytes; use at most ",
                           kMaxRequestIdBytes);
  }
  return options.bias ? PlanBias(*options.bias, n).status() : absl::OkStatus();
}

// What the codes of a plan take at the least. Block sparsity may keep no block at all.
absl::StatusOr<int64_t> LeastCodeBytes(std::span<const Tensor> sources, const SchemeSpec& scheme) {
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(scheme.name));
  if (scheme.sparsity == Sparsity::kBlock) return 0;
  int64_t weights = 0;
  for (const Tensor& source : sources) weights += source.size();
  return weights / (scheme.sparsity == Sparsity::kTwoOfFour ? 2 : 1) * CodeBits(preset) / 8;
}

absl::StatusOr<std::vector<QuantizeResult>> RunQuantize(DeviceQueue& queue,
                                                        const QuantizePlan& plan, Call& call) {
  return queue.Run(call,
                   [&](Device& device, Trace& trace) { return device.Quantize(plan, trace); });
}

// The layout's name enters the trace, and so the metrics, only once it has proved to be one.
template <typename Codec>
auto RunCodec(std::string_view verb, std::string_view layout, Call& call, const Codec& codec) {
  const Clock::time_point start = Clock::now();
  auto result = codec();
  if (result.ok()) {
    call.run() = {
        .device = "host",
        .trace = {.kernel = absl::StrCat(verb, layout), .kernel_seconds = SecondsSince(start)}};
  }
  return result;
}

}  // namespace

Engine::Engine(std::vector<std::unique_ptr<Device>> devices, const Limits& limits)
    : limits_(limits),
      pool_(std::move(devices)),
      buffers_(limits.max_buffer_bytes, limits.buffer_lease) {}

absl::StatusOr<std::vector<QuantizeResult>> Engine::Quantize(std::vector<Tensor> sources,
                                                             const QuantizeOptions& options,
                                                             Call& call) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, LeastCodeBytes(sources, options.scheme));
  ABSL_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanQuantize(std::move(sources), options));
  ABSL_RETURN_IF_ERROR(call.ExpectResult(/*elements=*/bytes / 2, bytes));
  return RunQuantize(pool_.LeastLoaded(), plan, call);
}

absl::StatusOr<WeightLease> Engine::QuantizeAndKeep(std::vector<Tensor> sources,
                                                    const QuantizeOptions& options,
                                                    const WeightOptions& keep, Call& call) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, LeastCodeBytes(sources, options.scheme));
  ABSL_RETURN_IF_ERROR(limits_.CheckTensor("the weight", bytes));
  ABSL_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanQuantize(sources, options));
  int64_t n = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].dim(1) != sources[0].dim(1)) {
      return InvalidArgument(
          "sources[", i, "].shape is ", ShapeText(sources[i].shape()),
          ", but keep stacks the sources by rows; give them all K = ", sources[0].dim(1));
    }
    n += sources[i].dim(0);
  }
  ABSL_RETURN_IF_ERROR(Prefixed("keep.", CheckWeightOptions(keep, n, limits_)));

  Weight weight{.queue = &pool_.Roomiest()};
  ABSL_ASSIGN_OR_RETURN(std::vector<QuantizeResult> results,
                        RunQuantize(*weight.queue, plan, call));
  std::vector<Quantized> blocks;
  for (QuantizeResult& result : results) {
    blocks.push_back(std::move(result.matrix));
    weight.losses.push_back(result.loss);
  }
  ABSL_ASSIGN_OR_RETURN(weight.matrix, blocks.size() == 1 ? blocks.front() : StackRows(blocks));
  blocks.clear();

  const std::string kernel = call.run().trace.kernel;
  absl::StatusOr<WeightLease> lease = Publish(std::move(weight), keep, call);
  call.run().trace.kernel = kernel;
  return lease;
}

absl::StatusOr<WeightLease> Engine::CreateWeight(std::span<const Quantized> blocks,
                                                 const WeightOptions& options, Call& call) {
  if (blocks.empty()) return InvalidArgument("blocks is empty; give at least one matrix");
  int64_t n = 0;
  int64_t code_bytes = 0;
  for (const Quantized& block : blocks) {
    n += block.n;
    code_bytes += block.codes.size_bytes();
  }
  ABSL_RETURN_IF_ERROR(limits_.CheckTensor("the weight", code_bytes));
  ABSL_RETURN_IF_ERROR(Prefixed("options.", CheckWeightOptions(options, n, limits_)));
  ABSL_ASSIGN_OR_RETURN(Quantized matrix, StackRows(blocks));
  return Publish({.matrix = std::move(matrix), .queue = &pool_.Roomiest()}, options, call);
}

absl::StatusOr<WeightLease> Engine::Publish(Weight weight, const WeightOptions& options,
                                            Call& call) {
  std::optional<Tensor> wide_bias;
  if (options.bias) {
    ABSL_ASSIGN_OR_RETURN(weight.bias, options.bias->Clone());
    ABSL_ASSIGN_OR_RETURN(wide_bias, PlanBias(*options.bias, weight.matrix.n));
  }
  ABSL_ASSIGN_OR_RETURN(weight.resident, weight.queue->Run(call, [&](Device& device, Trace& trace) {
    return device.Load(weight.matrix, wide_bias, trace);
  }));
  // A caller who has gone would never learn the id, and must not retire the name's holder.
  ABSL_RETURN_IF_ERROR(call.CheckWanted());
  weight.id = RandomId();
  weight.name = options.name;
  weight.request_id = options.request_id;
  weight.create_time = std::chrono::system_clock::now();
  return weights_.Insert(std::make_shared<const Weight>(std::move(weight)));
}

absl::Status Engine::AdmitResult(std::string_view field, DType dtype, const Shape& shape,
                                 Call& call) const {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(dtype, shape));
  if (bytes > limits_.max_tensor_bytes) {
    return limits_.CheckTensor(absl::StrCat(field, ", ", Name(dtype), " ", ShapeText(shape), ","),
                               bytes);
  }
  return call.ExpectResult(bytes / SizeOf(dtype), bytes);
}

absl::StatusOr<Tensor> Engine::Dequantize(const Quantized& matrix, std::optional<DType> dtype,
                                          Call& call) {
  ABSL_ASSIGN_OR_RETURN(const DType planned, PlanDequantize(matrix, dtype));
  ABSL_RETURN_IF_ERROR(AdmitResult("the result", planned, {matrix.n, matrix.k}, call));
  return pool_.LeastLoaded().Run(call, [&](Device& device, Trace& trace) {
    return device.Dequantize(matrix, planned, trace);
  });
}

absl::StatusOr<Tensor> Engine::Gemm(const Weight& weight, const Tensor& x,
                                    const GemmOptions& options, Call& call) {
  return Multiply(*weight.queue, weight.matrix, weight.resident.get(), x, options, call);
}

absl::StatusOr<Tensor> Engine::Gemm(const Quantized& matrix, const Tensor& x,
                                    const GemmOptions& options, Call& call) {
  return Multiply(pool_.LeastLoaded(), matrix, /*resident=*/nullptr, x, options, call);
}

absl::StatusOr<Tensor> Engine::Multiply(DeviceQueue& queue, const Quantized& matrix,
                                        const ResidentWeight* resident, const Tensor& x,
                                        const GemmOptions& options, Call& call) const {
  ABSL_ASSIGN_OR_RETURN(const GemmCall plan, PlanGemm(matrix, x, options));
  ABSL_RETURN_IF_ERROR(AdmitResult("y", plan.out_dtype, plan.y_shape, call));
  if (plan.m() == 0) {
    call.run().device = queue.device().info().name;
    return Tensor::Zeros(plan.out_dtype, plan.y_shape);
  }
  const auto multiply = [&](Device& device, Trace& trace) -> absl::StatusOr<Tensor> {
    if (resident != nullptr) return device.Gemm(*resident, plan, trace);
    ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<ResidentWeight> loaded,
                          device.Load(matrix, std::nullopt, trace));
    return device.Gemm(*loaded, plan, trace);
  };
  ABSL_ASSIGN_OR_RETURN(const Tensor y, queue.Run(call, multiply));
  return y.Reshaped(plan.y_shape);
}

absl::StatusOr<Packed> Engine::Pack(const Quantized& matrix, std::string_view layout, Call& call) {
  return RunCodec("pack_", layout, call, [&] { return quantd::Pack(matrix, layout); });
}

absl::StatusOr<Unpacked> Engine::Unpack(const TensorMap& tensors, std::string_view layout,
                                        const Shape& shape, const SchemeSpec& scheme, Call& call) {
  return RunCodec("unpack_", layout, call,
                  [&] { return quantd::Unpack(tensors, layout, shape, scheme); });
}

}  // namespace quantd::engine
