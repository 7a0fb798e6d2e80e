#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "devices/cuda/discovery.h"
#include "formats/status.h"
#include "kernels/cuda/chain.h"
#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/driver.h"
#include "library/daemon_link.h"
#include "library/process_gpu.h"
#include "library/weight.h"

namespace quantd::library {
namespace {

using cuda::PackedWeight;
using cuda::Part;
using cuda::Pdl;
using cuda::ToStatus;

// From this version on, a graph can hold PDL.
constexpr int kDriverThatCapturesPdl = 12030;

// All that a weight's kernels read. It goes once they have ended.
struct WeightMemory {
  explicit WeightMemory(ProcessGpu& gpu) : gpu(gpu) {}
  WeightMemory(const WeightMemory&) = delete;
  WeightMemory& operator=(const WeightMemory&) = delete;
  ~WeightMemory() {
    const CudaScope scope(gpu.ordinal());
    gpu.streams().Wait().IgnoreError();  // After a fault nothing runs any more.
    block.reset();
    factors = {};
    gpu.ReleaseFreedMemory();
  }

  ProcessGpu& gpu;
  std::shared_ptr<const void> hold;
  std::vector<WeightRef> parts;  // Of a stack, which also has its own channel scales and bias.
  cuda::Arena factors;
  std::unique_ptr<cuda::GpuWeight> block;
};

// The kernels of a call, and the copies of those tensors that they cannot use in place.
struct CallPlan {
  cuda::ChainLaunch launch;
  Part chain_scratch, x, y, bias, indices, expert_ids, expert_weights, mask;
  int64_t workspace_bytes = 0;  // With room to align it.
};

bool SuitsKernels(const Strided& matrix) {
  return matrix.IsRowMajor() &&
         reinterpret_cast<uintptr_t>(matrix.data) % cuda::kTensorAlignment == 0;
}

bool HasAlignedElements(const Strided& matrix) {
  return (reinterpret_cast<intptr_t>(matrix.data) | matrix.row_pitch | matrix.column_pitch) %
             SizeOf(matrix.dtype) ==
         0;
}

cudaError_t WidenRows(float* to, Strided from, cudaStream_t stream) {
  if (from.IsRowMajor())
    from = Strided::RowMajor(from.data, from.dtype, 1, from.rows * from.columns);
  cudaError_t error = cudaSuccess;
  for (int64_t rows = std::exchange(from.rows, 1); rows > 0 && error == cudaSuccess; --rows) {
    error = cuda::WidenRow(to, from, stream);
    to += from.columns;
    from.data += from.row_pitch;
  }
  return error;
}

// An address that is not this GPU's would fault, which ends all CUDA work of the process.
absl::Status CheckOnGpu(std::string_view field, const void* data, int ordinal) {
  cudaPointerAttributes attributes{};
  ABSL_RETURN_IF_ERROR(ToStatus(cudaPointerGetAttributes(&attributes, data), "finding a tensor"));
  const bool is_on_a_gpu = attributes.type == cudaMemoryTypeDevice;
  if (attributes.type == cudaMemoryTypeManaged || (is_on_a_gpu && attributes.device == ordinal)) {
    return absl::OkStatus();
  }
  return InvalidArgument(field, " is in the memory of ",
                         is_on_a_gpu ? absl::StrCat("GPU ", attributes.device) : "the host",
                         ", but the weight is on GPU ", ordinal, "; move it there");
}

class WeightOnGpu final : public Weight {
 public:
  WeightOnGpu(const Quantized& outline, const PackedWeight& packed,
              const std::shared_ptr<const WeightMemory>& memory)
      : Weight(outline, memory->gpu.ordinal(), std::string(packed.kernel->name)),
        gpu_(memory->gpu),
        packed_(packed),
        memory_(memory) {}

  static WeightRef Of(const std::shared_ptr<const WeightMemory>& memory) {
    return std::make_shared<WeightOnGpu>(memory->block->layout().Outline(), *memory->block, memory);
  }

  ProcessGpu& gpu() const { return gpu_; }
  const PackedWeight& packed() const { return packed_; }

  absl::StatusOr<int64_t> WorkspaceBytes(const Call& call) const override {
    ABSL_ASSIGN_OR_RETURN(const CallPlan plan, Plan(call));
    return plan.workspace_bytes;
  }

  absl::Status Run(const Call& call) const override {
    ABSL_ASSIGN_OR_RETURN(const CallPlan plan, Plan(call));
    const CudaScope scope(device());
    auto* stream = static_cast<cudaStream_t>(call.stream);
    return gpu_.streams().Run(stream, MemoryOf(call), [&](uint32_t* counters, bool is_captured) {
      // What a graph allocates is nowhere yet.
      absl::Status status = is_captured ? absl::OkStatus() : CheckAddresses(call, plan);
      if (!status.ok()) return status;
      // Outside a graph PDL gains little, and with many streams it can hang a GPU that other
      // processes use too.
      const bool may_overlap = is_captured && cuda::DriverVersion() >= kDriverThatCapturesPdl;
      const Pdl pdl = !may_overlap ? Pdl::kNone : call.bias ? Pdl::kAllButFirst : Pdl::kAll;
      if (std::ssize(call.workspace) >= plan.workspace_bytes) {
        return Enqueue(call, plan, {call.workspace.data(), counters}, pdl);
      }
      if (gpu_.pool() == nullptr) {
        return InvalidArgument("workspace_bytes is ", call.workspace.size(),
                               ", and this GPU has no memory pools; give ", plan.workspace_bytes);
      }
      void* own = nullptr;
      status = ToStatus(cudaMallocFromPoolAsync(&own, plan.workspace_bytes, gpu_.pool(), stream),
                        "taking a workspace");
      if (!status.ok()) return status;
      status = Enqueue(call, plan, {own, counters}, pdl);
      cudaFreeAsync(own, stream);
      return status;
    });
  }

  absl::Status Wait() const override {
    const CudaScope scope(device());
    return gpu_.streams().Wait();
  }

 private:
  static absl::InlinedVector<const PackedWeight*, 2> PackedOf(const Call& call) {
    absl::InlinedVector<const PackedWeight*, 2> packed;
    for (const Weight* weight : call.weights) {
      packed.push_back(&static_cast<const WeightOnGpu*>(weight)->packed_);
    }
    return packed;
  }

  // What a graph must keep alive.
  std::shared_ptr<const void> MemoryOf(const Call& call) const {
    if (call.weights.size() == 1) return memory_;
    return std::make_shared<std::array<std::shared_ptr<const void>, 2>>(
        std::array{memory_, static_cast<const WeightOnGpu*>(call.weights.back())->memory_});
  }

  absl::StatusOr<CallPlan> Plan(const Call& call) const {
    CallPlan plan;
    ABSL_ASSIGN_OR_RETURN(
        plan.launch, cuda::PlanChain(gpu_.caps(), PackedOf(call), call.chain.params, call.x.rows));
    cuda::BlockLayout workspace;
    plan.chain_scratch = workspace.Add(plan.launch.scratch_bytes);
    const auto copy_of = [&](const Strided& matrix, DType dtype, bool is_read = false) {
      const bool is_spoilt = is_read && matrix.MayOverlap(call.y);
      if (SuitsKernels(matrix) && matrix.dtype == dtype && !is_spoilt) return Part();
      return workspace.Add(matrix.rows * matrix.columns * SizeOf(dtype));
    };
    plan.x = copy_of(call.x, call.x.dtype, /*is_read=*/true);
    plan.y = copy_of(call.y, call.y.dtype);
    if (call.bias) plan.bias = copy_of(*call.bias, DType::kFloat32, /*is_read=*/true);
    if (call.indices) plan.indices = copy_of(*call.indices, DType::kInt64);
    const auto copy_unless = [&](const std::optional<Strided>& matrix, const auto& suits) {
      if (!matrix || (std::invoke(suits, *matrix) && !matrix->MayOverlap(call.y))) return Part();
      return workspace.Add(matrix->rows * matrix->row_bytes());
    };
    plan.expert_ids = copy_unless(call.expert_ids, HasAlignedElements);
    plan.expert_weights = copy_unless(call.expert_weights, HasAlignedElements);
    plan.mask = copy_unless(call.mask, &Strided::IsRowMajor);
    if (workspace.size_bytes() > 0) {
      plan.workspace_bytes = workspace.size_bytes() + cuda::kBlockAlignment;
    }
    return plan;
  }

  absl::Status CheckAddresses(const Call& call, const CallPlan& plan) const {
    absl::Status status = CheckOnGpu("x", call.x.data, device());
    status.Update(CheckOnGpu("y", call.y.data, device()));
    for (const auto& [field, matrix] :
         {std::pair("bias", &call.bias), std::pair("indices", &call.indices),
          std::pair("expert_ids", &call.expert_ids),
          std::pair("expert_weights", &call.expert_weights), std::pair("mask", &call.mask)}) {
      if (*matrix) status.Update(CheckOnGpu(field, (*matrix)->data, device()));
    }
    if (plan.workspace_bytes > 0 && !call.workspace.empty()) {
      status.Update(CheckOnGpu("workspace", call.workspace.data(), device()));
    }
    return status;
  }

  absl::Status Enqueue(const Call& call, const CallPlan& plan, cuda::Workspace workspace,
                       Pdl pdl) const {
    auto* stream = static_cast<cudaStream_t>(call.stream);
    auto* block = reinterpret_cast<void*>(
        RoundUp(reinterpret_cast<uintptr_t>(workspace.scratch), cuda::kBlockAlignment));
    const auto place_of = [block](Part copy, const Strided& matrix, DType dtype) {
      return Strided::RowMajor(copy ? copy.In(block) : matrix.data, dtype, matrix.rows,
                               matrix.columns);
    };
    const auto copy = [stream](Part needed, const Strided& to, const Strided& from) {
      return ToStatus(needed ? cuda::CopyStrided(to, from, stream) : cudaSuccess,
                      "copying a tensor");
    };
    const Strided x = place_of(plan.x, call.x, call.x.dtype);
    const Strided y = place_of(plan.y, call.y, call.y.dtype);
    const Strided indices = place_of(plan.indices, call.indices.value_or(Strided()), DType::kInt64);
    auto* bias = reinterpret_cast<float*>(
        place_of(plan.bias, call.bias.value_or(Strided()), DType::kFloat32).data);

    ABSL_RETURN_IF_ERROR(copy(plan.x, x, call.x));
    if (plan.bias) {
      ABSL_RETURN_IF_ERROR(ToStatus(WidenRows(bias, *call.bias, stream), "copying the bias"));
    }
    const auto input = [&](Part needed,
                           const std::optional<Strided>& given) -> absl::StatusOr<Strided> {
      if (!needed || !given) return given.value_or(Strided());
      const Strided place = place_of(needed, *given, given->dtype);
      ABSL_RETURN_IF_ERROR(copy(needed, place, *given));
      return place;
    };
    cuda::ChainPointers pointers{x.data, {bias}, y.data, reinterpret_cast<int64_t*>(indices.data)};
    pointers.biases.resize(call.weights.size());
    ABSL_ASSIGN_OR_RETURN(pointers.expert_ids, input(plan.expert_ids, call.expert_ids));
    ABSL_ASSIGN_OR_RETURN(pointers.expert_weights, input(plan.expert_weights, call.expert_weights));
    ABSL_ASSIGN_OR_RETURN(const Strided mask, input(plan.mask, call.mask));
    pointers.mask = reinterpret_cast<const uint8_t*>(mask.data);
    ABSL_RETURN_IF_ERROR(cuda::Enqueue(plan.launch, PackedOf(call), call.chain.params, pointers,
                                       {plan.chain_scratch.In(block), workspace.counters}, pdl,
                                       stream, [](double) { return absl::OkStatus(); }));
    ABSL_RETURN_IF_ERROR(copy(plan.y, call.y, y));
    return copy(plan.indices, call.indices.value_or(Strided()), indices);
  }

  ProcessGpu& gpu_;
  PackedWeight packed_;
  std::shared_ptr<const void> memory_;
};

// The parts' channel scales or biases side by side, each times `factor`, with `absent` for those
// that have none. Null if it would hold nothing else.
absl::StatusOr<const float*> JoinFactors(WeightMemory& stack, const float* PackedWeight::* member,
                                         float absent,
                                         absl::FunctionRef<float(const Weight&)> factor) {
  std::vector<float> joined;
  for (const WeightRef& part : stack.parts) {
    const int64_t n = part->outline().n;
    joined.insert(joined.end(), n, absent);
    const std::span own = std::span(joined).last(n);
    if (const float* values = static_cast<const WeightOnGpu&>(*part).packed().*member) {
      ABSL_RETURN_IF_ERROR(stack.gpu.Download(own, values));
    }
    for (const float by = factor(*part); float& value : own) value *= by;
  }
  if (std::ranges::count(joined, absent) == std::ssize(joined)) return nullptr;
  return stack.factors.Keep<const float>(stack.gpu.Upload(joined));
}

}  // namespace

int UsableGpuCount() { return cuda::CountGpus().value_or(0); }

absl::StatusOr<WeightRef> LoadOnGpu(int ordinal, const Quantized& matrix,
                                    const std::optional<Tensor>& bias) {
  ABSL_ASSIGN_OR_RETURN(ProcessGpu* const gpu, ProcessGpu::Get(ordinal));
  const CudaScope scope(ordinal);
  const auto memory = std::make_shared<WeightMemory>(*gpu);
  ABSL_ASSIGN_OR_RETURN(memory->block, gpu->Load(matrix, bias));
  return WeightOnGpu::Of(memory);
}

absl::StatusOr<WeightRef> MapOnGpu(int ordinal, const MapRequest& request) {
  ABSL_ASSIGN_OR_RETURN(ProcessGpu* const gpu, ProcessGpu::Get(ordinal));
  ABSL_ASSIGN_OR_RETURN(HeldWeight held, RequestMapping(request, gpu->caps().SharingKey()));
  const CudaScope scope(ordinal);
  const auto memory = std::make_shared<WeightMemory>(*gpu);
  memory->hold = std::move(held.hold);
  ABSL_ASSIGN_OR_RETURN(memory->block, gpu->Import(held.exported));
  return WeightOnGpu::Of(memory);
}

absl::StatusOr<WeightRef> StackOnGpu(std::span<const WeightRef> parts, const Quantized& outline) {
  std::vector<PackedWeight> weights;
  for (const WeightRef& part : parts) {
    weights.push_back(static_cast<const WeightOnGpu&>(*part).packed());
  }
  ABSL_ASSIGN_OR_RETURN(PackedWeight packed, cuda::Stack(weights));
  ProcessGpu& gpu = static_cast<const WeightOnGpu&>(*parts.front()).gpu();
  const CudaScope scope(gpu.ordinal());
  const auto memory = std::make_shared<WeightMemory>(gpu);
  memory->parts.assign(parts.begin(), parts.end());
  // Tensor scales that differ become channel scales.
  const auto own_scale = [&](const Weight& part) {
    return outline.tensor_scale ? 1 : part.outline().tensor_scale.value_or(TensorScale{}).Apply(1);
  };
  ABSL_ASSIGN_OR_RETURN(packed.channel_scales,
                        JoinFactors(*memory, &PackedWeight::channel_scales, 1, own_scale));
  ABSL_ASSIGN_OR_RETURN(packed.bias, JoinFactors(*memory, &PackedWeight::bias, 0,
                                                 [](const Weight&) { return 1.0F; }));
  return std::make_shared<WeightOnGpu>(outline, packed, memory);
}

}  // namespace quantd::library
