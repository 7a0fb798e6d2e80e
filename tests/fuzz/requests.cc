// Sends requests through the daemon's parser, handlers, engine and CPU device, without a socket.

#include <utf8_validity.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/log/check.h"
#include "absl/log/globals.h"
#include "absl/strings/str_cat.h"
#include "devices/open_devices.h"
#include "formats/experts.h"
#include "google/protobuf/text_format.h"
#include "kernels/reference/random.h"
#include "server/rpc/handlers.h"
#include "server/rpc/parse.h"
#include "tests/fuzz/damage.h"
#include "tests/fuzz/targets.h"
#include "wire/wire.h"

namespace quantd::fuzz {
namespace {

using google::protobuf::Message;

// Small enough that whatever they admit is quick.
constexpr engine::Limits kLimits = {
    .max_tensor_bytes = 1 << 20, .max_output_bytes = 1 << 20, .max_buffer_bytes = 4 << 20};

template <typename Request>
Request FromText(const std::string& text) {
  Request request;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

absl::Status WriteInline(const Tensor& tensor, v1::Tensor& message) {
  wire::WriteData(tensor, message);
  return absl::OkStatus();
}

void WriteRandom(DType dtype, const Shape& shape, v1::Tensor& message) {
  wire::WriteData(*reference::RandomTensor(dtype, shape, 1), message);
}

// An engine with a few weights and a buffer, and valid requests of every kind for it.
class Service {
 public:
  Service() : engine_(OpenDevices({.devices = "cpu"}).value().devices, kLimits) {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);  // Protobuf logs each bad string.
    words_.insert(words_.end(), {"rtn", "mse"});
    for (const PresetInfo& info : Presets()) {
      words_.emplace_back(info.name);
      for (const std::string_view rule : RulesOf(info.preset)) words_.emplace_back(rule);
      for (const std::string_view layout : LayoutsOf(info.preset)) words_.emplace_back(layout);
    }
    for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
      AddSeeds(*reference::RandomMatrix(kind, 8, 256, 1));
      if (kind.scheme.sparsity == Sparsity::kDense) {
        AddSeeds(*reference::RandomExperts(kind, 2, 8, 256, 1));
      }
    }
    first_without_a_matrix_ = seeds_.size();
    AddSeedsWithoutAMatrix();
    AddSeedsWithRoutesOrMasks();
    RestoreWeights();
    expected_ = Canary();
  }

  bool Try(Choices& choices) {
    const std::string buffer = MakeBuffer();
    words_[0] = buffer;
    const auto few = std::span(seeds_).subspan(first_without_a_matrix_);
    const Seed& seed = choices.OneIn(3) ? choices.From(few) : choices.From(seeds_);
    const std::unique_ptr<Message> request(seed.request->New());
    request->CopyFrom(*seed.request);
    if (seed.bind) seed.bind(*request, buffer);
    for (int steps = choices.Of({0, 1, 1, 2, 2, 3, 5, 9}); steps > 0; --steps) {
      Damage(*request, words_, choices);
    }
    std::string bytes = request->SerializeAsString();
    if (choices.OneIn(16)) choices.Scribble(std::as_writable_bytes(std::span(bytes)));
    const bool served = rpc::Parse(absl::Cord(bytes), *request).ok() && Serve(seed, *request);

    engine_.buffers().Delete(buffer);
    CHECK_EQ(engine_.stats().buffer_bytes, 0) << *request;
    if (served && seed.changes_weights) RestoreWeights();
    CHECK_EQ(engine_.stats().weights, std::ssize(weights_)) << *request;
    CHECK(Canary() == expected_) << *request;
    return served;
  }

 private:
  struct Seed {
    std::shared_ptr<const Message> request;
    std::function<absl::Status(rpc::Exchange&, const Message&)> serve;
    std::function<void(Message&, const std::string& buffer_id)> bind;
    bool changes_weights = false;
  };

  // The reply's buffers are not committed, so they must go with the call.
  bool Serve(const Seed& seed, const Message& request) {
    rpc::Exchange call(engine_, absl::OkStatus);
    const absl::Status status = seed.serve(call, request);
    if (status.ok()) return true;
    CHECK(absl::IsInvalidArgument(status) || absl::IsNotFound(status) || absl::IsAborted(status) ||
          absl::IsResourceExhausted(status) || absl::IsFailedPrecondition(status))
        << status;
    // It travels in a header, which gRPC limits to 8 KiB after escaping.
    CHECK(status.message().size() > 10 && status.message().size() < 2700) << status;
    CHECK(utf8_range::IsStructurallyValid(status.message())) << status;
    return false;
  }

  template <typename Reply, typename Request>
  Reply Call(const Request& request) {
    rpc::Exchange call(engine_, absl::OkStatus);
    Reply reply;
    CHECK_OK(Handle(call, request, reply));
    CHECK_OK(call.Commit());
    return reply;
  }

  template <typename Reply, typename Request>
  Seed& Add(const Request& request) {
    const auto serve = [](rpc::Exchange& call, const Message& message) {
      Reply reply;
      absl::Status status = Handle(call, static_cast<const Request&>(message), reply);
      if constexpr (std::is_base_of_v<Message, Reply>) {
        if (status.ok()) CHECK_LE(reply.ByteSizeLong(), size_t{4} << 20);
      }
      return status;
    };
    return seeds_.emplace_back(std::make_shared<Request>(request), serve);
  }

  template <typename Reply, typename Request>
  void AddForBuffer(const std::string& text) {
    Add<Reply>(FromText<Request>(text)).bind = [](Message& message, const std::string& id) {
      static_cast<Request&>(message).set_id(id);
    };
  }

  void AddWeight(const std::string& name, const Quantized& matrix) {
    v1::CreateWeightRequest& create = weights_[name];
    CHECK_OK(wire::ToProto(matrix, WriteInline, *create.add_blocks()));
    create.mutable_options()->set_name(name);
    words_.push_back(name);
  }

  void AddCalibratedSeed(v1::QuantizeRequest quantize) {
    constexpr int kInputs = 64;
    Tensor hessian = *Tensor::Zeros(DType::kFloat32, {kInputs, kInputs});
    for (int i = 0; i < kInputs * kInputs; ++i) {
      hessian.mutable_data<float>()[i] = i % (kInputs + 1) == 0 ? 2 : 1;
    }
    wire::WriteData(hessian, *quantize.mutable_hessian());
    WriteRandom(DType::kFloat16, {std::max(quantize.scheme().block_size(), 2), kInputs},
                *quantize.mutable_sources(0));
    quantize.set_method("gptq");
    quantize.set_act_order(quantize.has_g_idx());
    quantize.clear_g_idx();
    if (quantize.scheme().block_size() > kInputs) return;
    Add<v1::QuantizeResponse>(quantize).changes_weights = true;
  }

  void AddSeeds(const Quantized& matrix) {
    v1::Quantized message;
    CHECK_OK(wire::ToProto(matrix, WriteInline, message));

    v1::GemmRequest gemm;
    WriteRandom(DType::kFloat16, {2, matrix.k}, *gemm.mutable_x());
    WriteRandom(DType::kFloat32, WithExperts(matrix.experts, {matrix.n}), *gemm.mutable_bias());
    if (matrix.experts > 0) {
      *gemm.mutable_expert_ids() =
          FromText<v1::Tensor>("shape: 2 dtype: DATA_TYPE_INT32 floats: [1, -1]");
    }
    *gemm.mutable_quantized() = message;
    Add<v1::GemmResponse>(gemm);

    v1::DequantizeRequest dequantize;
    *dequantize.mutable_quantized() = message;
    Add<v1::DequantizeResponse>(dequantize);

    v1::CreateWeightRequest create;
    *create.add_blocks() = message;
    // Blocks of fp8 stack only in whole multiples of their rows.
    if (ScaleRowShift(matrix.scheme) != kFp8BlockShift) *create.add_blocks() = message;
    Add<v1::CreateWeightResponse>(create).changes_weights = true;

    v1::QuantizeRequest quantize;
    WriteRandom(matrix.float_type() == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16,
                ShapeOf(matrix), *quantize.add_sources());
    *quantize.mutable_scheme() = message.scheme();
    if (matrix.g_idx) *quantize.mutable_g_idx() = message.g_idx();
    Add<v1::QuantizeResponse>(quantize).changes_weights = true;
    AddCalibratedSeed(quantize);

    for (const std::string_view layout : LayoutsOf(matrix.scheme.preset)) {
      const absl::StatusOr<Packed> packed = Pack(matrix, layout);
      if (!packed.ok()) continue;
      v1::PackRequest pack;
      *pack.mutable_quantized() = message;
      pack.set_layout(layout);
      Add<v1::PackResponse>(pack);

      v1::UnpackRequest unpack;
      for (const auto& [name, tensor] : packed->tensors) {
        wire::WriteData(tensor, (*unpack.mutable_tensors())[name]);
      }
      *unpack.mutable_shape() = message.shape();
      unpack.set_layout(layout);
      Add<v1::UnpackResponse>(unpack);
    }
  }

  void AddSeedsWithoutAMatrix() {
    for (const Preset preset : {Preset::kW4a16, Preset::kW8a8, Preset::kNvfp4}) {
      const Scheme scheme = *ResolveScheme({.name = std::string(Name(preset))}, 32, 32);
      const std::string name(Name(preset));
      AddWeight(name, *reference::RandomMatrix({scheme}, 32, 32, 1));
      const std::string weight = absl::StrCat("{name: '", name, "'} ");
      const std::string x = "x {shape: [2, 32] dtype: DATA_TYPE_FLOAT32 buffer {offset: 256}} ";
      const std::string layers =
          absl::StrCat("chain {layers {weights ", weight, "weights ", weight,
                       "activation: ACTIVATION_GATED_SILU} layers {weights ", weight, "}} ");
      for (const std::string& matrix : {"weight " + weight, layers}) {
        for (const int top_k : {0, 3}) {
          Add<v1::GemmResponse>(
              FromText<v1::GemmRequest>(absl::StrCat(x, matrix, "top_k: ", top_k)))
              .bind = [](Message& message, const std::string& id) {
            static_cast<v1::GemmRequest&>(message).mutable_x()->mutable_buffer()->set_id(id);
          };
        }
      }
      const std::string text = "weight " + weight;
      Add<v1::DequantizeResponse>(FromText<v1::DequantizeRequest>(text));
      Add<v1::GetWeightResponse>(FromText<v1::GetWeightRequest>(text + "include_tensors: true"));
      Add<v1::DeleteWeightResponse>(FromText<v1::DeleteWeightRequest>(text)).changes_weights = true;
    }
    Add<v1::QuantizeResponse>(
        FromText<v1::QuantizeRequest>(
            "sources {shape: [2, 2] floats: [1, 2, 3, 4]} scheme {name: 'w4a16'} "
            "keep {name: 'new' request_id: 'new' bias {shape: 2 floats: [1, 2]}}"))
        .changes_weights = true;
    Add<v1::ListWeightsResponse>(FromText<v1::ListWeightsRequest>("page_size: 2"));
    Add<v1::CreateBufferResponse>(FromText<v1::CreateBufferRequest>("size_bytes: 4096"));
    AddForBuffer<v1::WriteBufferResponse, v1::WriteBufferRequest>("offset: 4090 data: 'abcdef'");
    AddForBuffer<Tensor, v1::ReadBufferRequest>("offset: 8 size_bytes: 2040");
    AddForBuffer<v1::DeleteBufferResponse, v1::DeleteBufferRequest>("");
  }

  void AddSeedsWithRoutesOrMasks() {
    const reference::MatrixKind kind{{Preset::kNvfp4, kNvfp4GroupSize}};
    AddWeight("up", *reference::RandomExperts(kind, 3, 32, 16, 1));
    AddWeight("down", *reference::RandomExperts(kind, 3, 4, 16, 2));
    auto moe = FromText<v1::MoeRequest>(
        "up {name: 'up'} down {name: 'down'} expert_weights {shape: [2, 2] floats: [1, 2, 3, 4]} "
        "expert_ids {shape: [2, 2] dtype: DATA_TYPE_INT64 floats: [2, 0, -1, 2]}");
    WriteRandom(DType::kFloat16, {2, 16}, *moe.mutable_x());
    Add<v1::MoeResponse>(moe);

    for (const char* text :
         {"weight {name: 'w4a16'} mask {shape: 4 dtype: DATA_TYPE_UINT8 data: 'abcd'}",
          "chain {layers {weights {name: 'w4a16'} weights {name: 'w8a8'}}} "
          "mask {shape: [2, 8] dtype: DATA_TYPE_UINT8 data: 'abcdefghijklmnop'}"}) {
      auto gemm = FromText<v1::GemmRequest>(absl::StrCat(text, " top_k: 20"));
      WriteRandom(DType::kFloat16, {2, 32}, *gemm.mutable_x());
      Add<v1::GemmResponse>(gemm);
    }
  }

  // 4096 bytes, of which the first half are written.
  std::string MakeBuffer() {
    v1::CreateBufferRequest create;
    create.set_size_bytes(4096);
    v1::WriteBufferRequest write;
    write.set_id(Call<v1::CreateBufferResponse>(create).id());
    write.set_data(std::string(2048, '\x3C'));
    Call<v1::WriteBufferResponse>(write);
    return write.id();
  }

  void RestoreWeights() {
    const auto page = Call<v1::ListWeightsResponse>(v1::ListWeightsRequest());
    for (const v1::Weight& weight : page.weights()) {
      v1::DeleteWeightRequest request;
      request.mutable_weight()->set_id(weight.id());
      Call<v1::DeleteWeightResponse>(request);
    }
    CHECK_EQ(engine_.stats().weight_bytes, 0);
    for (const auto& [name, create] : weights_) Call<v1::CreateWeightResponse>(create);
  }

  // The result of a valid call.
  std::string Canary() {
    v1::GemmRequest request;
    WriteRandom(DType::kFloat16, {1, 32}, *request.mutable_x());
    request.mutable_weight()->set_name("w4a16");
    return Call<v1::GemmResponse>(request).y().data();
  }

  engine::Engine engine_;
  std::vector<Seed> seeds_;
  size_t first_without_a_matrix_ = 0;
  std::map<std::string, v1::CreateWeightRequest> weights_;
  // The first stands for the id of the buffer.
  std::vector<std::string> words_ = {"", "", "rtn", "qweight", "scales", "g_idx", "weight_shape"};
  std::string expected_;
};

}  // namespace

bool Requests(std::span<const uint8_t> input) {
  static absl::NoDestructor<Service> service;
  Choices choices(input);
  return service->Try(choices);
}

}  // namespace quantd::fuzz
