// What the calls of Client take and return. The messages of the same names in quantd.v1 document
// the fields at length.

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "formats/layouts/layout.h"
#include "formats/loss.h"
#include "formats/presets.h"
#include "formats/quantized.h"

namespace quantd::client {

// Where a call ran in the daemon, and how long each stage took there.
struct RunInfo {
  std::string device;
  std::string kernel;
  double queue_seconds = 0;
  double copy_in_seconds = 0;
  double kernel_seconds = 0;
  double copy_out_seconds = 0;
  double total_seconds = 0;
  double load_seconds = 0;
  int batch_calls = 0;
  std::string request_id;
  std::vector<std::string> weight_ids;  // Which weights answered, in the order of the call.
  // As the client saw them: its calls and transfers less total_seconds, and all the rest.
  double wire_seconds = 0;
  double client_seconds = 0;
};

// A quantized [n, k] matrix that lives in the daemon.
struct Weight {
  std::string id;
  std::string name;
  Scheme scheme;
  int64_t n = 0;
  int64_t k = 0;
  bool has_bias = false;
  int64_t size_bytes = 0;
  std::vector<std::string> devices;
  std::chrono::system_clock::time_point create_time;
  int replicas = 1;
  int64_t experts = 0;  // If not 0, it is [experts, n, k].
};

// Names a weight: for good by its id, or by the name that it holds now.
class WeightRef {
 public:
  WeightRef(const Weight& weight) : WeightRef(weight.id, weight.name, true) {}  // Implicit, by id.
  // Behind a proxy, prefer the Weight: its name leads to the daemon that has it in memory.
  static WeightRef ById(std::string id) { return {std::move(id), "", true}; }
  static WeightRef ByName(std::string name) { return {"", std::move(name), false}; }

  const std::string& key() const { return is_id_ ? id_ : name_; }
  bool is_id() const { return is_id_; }
  // Empty if it has none, or only its id is known.
  const std::string& name() const { return name_; }

 private:
  WeightRef(std::string id, std::string name, bool is_id)
      : id_(std::move(id)), name_(std::move(name)), is_id_(is_id) {}

  std::string id_;
  std::string name_;
  bool is_id_;
};

// A matrix that travels with the call, or a weight that is in the daemon already.
using Matrix = std::variant<Quantized, WeightRef>;

struct WeightOptions {
  std::string name;            // A weight that has it already is deleted.
  std::optional<Tensor> bias;  // [n] or [experts, n], added by every Gemm that brings none.
  int replicas = 1;            // On how many devices to hold it.
  // The id of the weight that must hold `name` now, or kFreeName if none may. Otherwise the call
  // fails with FailedPrecondition.
  std::optional<std::string> replaces;
};

inline constexpr char kFreeName[] = "";

struct QuantizeOptions {
  SchemeSpec scheme;
  std::string rule;                   // Whose rounding to reproduce; empty is quantd's own.
  std::string method;                 // "rtn", which empty means too, "mse" or "gptq".
  std::optional<DType> scale_dtype;   // By default the source's.
  std::optional<float> tensor_scale;  // NVFP4's, if it is not to be computed.
  std::optional<Tensor> g_idx;        // For act-order.
  double prune_share = 0;             // For block sparsity: the share of blocks to drop.
  std::optional<Tensor> hessian;      // For gptq: X^T X of sample inputs, [K, K] or [E, K, K].
  bool act_order = false;             // For gptq: also group the inputs by it, in a g_idx.
  double damping = 0;                 // For gptq; 0 is 0.01.
  std::optional<float> input_absmax;  // Of sample inputs. It gives the result an input_scale.
  bool positive_scales = false;       // Keeps mse and gptq from making a scale negative.
};

using ::quantd::QuantizeLoss;

struct QuantizeReply {
  std::vector<Quantized> matrices;   // One for each source,
  std::vector<QuantizeLoss> losses;  // and so are these.
  RunInfo run;
  std::vector<std::string> notes;
};

struct PutReply {
  Weight weight;
  std::vector<QuantizeLoss> losses;  // One for each source, from QuantizeAndPut alone.
  RunInfo run;
  std::vector<std::string> notes;  // Of the quantizing.
};

struct FetchReply {
  Weight weight;
  Quantized matrix;
  std::optional<Tensor> bias;
  std::string owner;  // As in GetWeightResponse.
};

struct PackReply {
  TensorMap tensors;
  std::vector<std::string> notes;
  RunInfo run;
};

// What the tensors of a layout may leave open. What is set is checked against them.
struct UnpackOptions {
  Shape shape;
  SchemeSpec scheme;
};

struct UnpackReply {
  Quantized matrix;
  std::vector<std::string> notes;
  RunInfo run;
};

enum class InputScaling : uint8_t { kDefault, kPerToken, kPerTensor, kCompressedTensors, kTorchao };

struct GemmOptions {
  std::optional<Tensor> bias;        // Takes the place of the weight's own.
  std::optional<DType> out_dtype;    // By default that of x.
  std::optional<float> input_scale;  // A static scale for quantized activations.
  InputScaling input_scaling = InputScaling::kDefault;
  std::optional<float> out_scale;
  // For a matrix with experts: the one of each row of x, as int32 or int64; -1 gives zeros.
  std::optional<Tensor> expert_ids;
  // For TopK: uint8 [ceil(N / 8)], or that for each row of x. Bit i % 8 of byte i / 8 allows row i.
  std::optional<Tensor> mask;
  std::optional<Tensor> out;  // Takes the result, as Client says. Not for TopK.
};

enum class Activation : uint8_t {
  kNone,
  kRelu,
  kGelu,
  kSilu,
  kGatedSilu,  // The SiLU of the first half of each row times its second half.
  kGatedGelu,
  kGatedGeluTanh,
  kSquaredRelu,
  kClampedSwiglu,  // gpt-oss's.
};

struct MoeOptions {
  Activation activation = Activation::kGatedSilu;  // Not kNone.
  std::optional<DType> out_dtype;
  InputScaling input_scaling = InputScaling::kDefault;
  std::optional<Tensor> out;  // Takes the result, as Client says.
};

// One step of a chain. Its weights take the same input, and their outputs lie side by side.
struct Layer {
  std::vector<WeightRef> weights;
  std::optional<Tensor> bias;  // For all the outputs, in place of the weights' own.
  Activation activation = Activation::kNone;
};

struct TopKReply {
  Tensor values;   // [..., k], best first.
  Tensor indices;  // int64 [..., k]: the rows that gave them, or -1 where too few match.
  RunInfo run;
};

struct TensorReply {
  Tensor tensor;
  RunInfo run;
};

struct ServerInfo {
  struct Device {
    std::string name;
    std::string model;
    int compute_capability = 0;
    int kernel_capability = 0;
    int64_t memory_total_bytes = 0;
    int64_t memory_used_bytes = 0;
    std::vector<std::string> disabled_kernels;
    int64_t memory_budget_bytes = 0;
  };
  struct Scheme {
    std::string name;
    std::string codes;
    std::string activations;
    std::vector<int64_t> group_sizes;
    std::vector<Sparsity> sparsities;
    std::vector<std::string> rules;
    std::vector<std::string> layouts;
  };
  struct Kernel {
    std::string scheme;
    Sparsity sparsity = Sparsity::kDense;
    int compute_capability = 0;
    std::string name;
    bool native = false;
    bool run_on_hardware = false;
  };

  std::string version;
  std::vector<Device> devices;
  std::vector<Scheme> schemes;
  std::vector<Kernel> kernels;
  int64_t max_message_bytes = 0;
  int64_t max_tensor_bytes = 0;
  int64_t max_buffer_bytes = 0;
  int64_t max_name_bytes = 0;
  int64_t max_output_bytes = 0;
  double buffer_lease_seconds = 0;
  bool has_store = false;
  std::string instance_id;
};

}  // namespace quantd::client
