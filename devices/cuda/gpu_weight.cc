#include "devices/cuda/gpu_weight.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/cuda/layout/fp4_operands.h"
#include "kernels/cuda/layout/pack.h"

namespace quantd::cuda {
namespace {

// The plain form goes to the GPU in bands of this many rows.
int64_t PackedRows(const Quantized& matrix) {
  constexpr int64_t kBandBytes = int64_t{32} << 20;
  return BandRows(matrix.n, CeilDiv(matrix.k * CodeBits(matrix.scheme.preset), 8), kBandBytes);
}

absl::Status PackInBands(Context& context, const Quantized& matrix, int64_t slabs,
                         const PackedWeight& weight) {
  const int64_t rows = PackedRows(matrix);
  for (int64_t first = 0; first < matrix.n; first += rows) {
    ABSL_ASSIGN_OR_RETURN(const Quantized band,
                          SliceRows(matrix, first, std::min(rows, matrix.n - first)));
    ABSL_ASSIGN_OR_RETURN(const DeviceMatrix plain, context.Upload(band));
    ABSL_RETURN_IF_ERROR(
        ToStatus(PackSlabs({plain.view, weight.order, weight.columns},
                           weight.Rows(first, band.n).slabs, slabs, context.stream()),
                 "arranging a weight"));
  }
  return absl::OkStatus();
}

// `block` is zeros.
absl::Status FillBlock(Context& context, const WeightPlan& plan, const std::optional<Tensor>& bias,
                       void* block) {
  const WeightLayout& layout = plan.layout;
  const auto copy = [&](Part part, const auto& values) {
    return part ? context.CopyIn(part.In(block), std::as_bytes(std::span(values)))
                : absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(copy(layout.channel_scales, plan.channel_scales));
  ABSL_RETURN_IF_ERROR(bias ? copy(layout.bias, bias->bytes()) : absl::OkStatus());
  if (layout.fp4_codes) {
    ABSL_ASSIGN_OR_RETURN(const Fp4Operands operands, ArrangeFp4(plan.matrices.front()));
    ABSL_RETURN_IF_ERROR(copy(layout.fp4_codes, operands.codes.bytes()));
    return copy(layout.fp4_scales, operands.scales.bytes());
  }
  ABSL_RETURN_IF_ERROR(copy(layout.panel_starts, plan.slabs.panel_starts));
  ABSL_RETURN_IF_ERROR(copy(layout.runs, plan.slabs.runs));
  ABSL_RETURN_IF_ERROR(copy(layout.order, plan.slabs.order));

  const PackedWeight weight = layout.In(block);
  if (layout.live) {
    ABSL_RETURN_IF_ERROR(
        ToStatus(MarkLiveSlabs(weight.slabs, layout.live.In<LiveSlabs>(block), context.stream()),
                 "listing blocks"));
  }
  for (int expert = 0; expert < std::ssize(plan.matrices); ++expert) {
    ABSL_RETURN_IF_ERROR(
        PackInBands(context, plan.matrices[expert], plan.slabs.slabs, weight.OfExpert(expert)));
  }
  return absl::OkStatus();
}

}  // namespace

GpuWeight::GpuWeight(const WeightLayout& layout, DeviceMemory own,
                     std::unique_ptr<SharedBlock> shared)
    : layout_(layout),
      own_(std::move(own)),
      shared_(std::move(shared)),
      block_(shared_ != nullptr ? shared_->data() : own_.get()) {
  static_cast<PackedWeight&>(*this) = layout.In(block_);
}

absl::StatusOr<std::unique_ptr<GpuWeight>> GpuWeight::Load(Gpu& gpu, const Quantized& matrix,
                                                           const std::optional<Tensor>& bias) {
  ABSL_ASSIGN_OR_RETURN(const WeightPlan plan, PlanWeight(gpu.caps, matrix, bias.has_value()));
  ABSL_RETURN_IF_ERROR(plan.layout.LoadKernels(gpu.caps));
  ABSL_ASSIGN_OR_RETURN(DeviceMemory block, gpu.context->AllocateZeros(plan.layout.size_bytes));
  ABSL_RETURN_IF_ERROR(FillBlock(*gpu.context, plan, bias, block.get()));
  return std::unique_ptr<GpuWeight>(new GpuWeight(plan.layout, std::move(block), nullptr));
}

LoadSize GpuWeight::SizeOfLoad(const GpuCaps& caps, const Quantized& matrix, bool has_bias) {
  const absl::StatusOr<WeightPlan> plan = PlanWeight(caps, matrix, has_bias);
  if (!plan.ok()) return {matrix.size_bytes()};  // The host is out of memory, as Load will say.
  return {
      plan->layout.size_bytes,
      plan->layout.fp4_codes ? 0 : LargestSliceBytes(plan->matrices.front(), PackedRows(matrix))};
}

absl::StatusOr<std::unique_ptr<GpuWeight>> GpuWeight::CopyToShare(Context& context) const {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<SharedBlock> shared,
                        SharedBlock::Create(context.ordinal(), layout_.size_bytes));
  // The padding may hold what other callers left there.
  cudaError_t error = cudaMemsetAsync(shared->data() + layout_.size_bytes, 0,
                                      shared->size_bytes() - layout_.size_bytes, context.stream());
  if (error == cudaSuccess) {
    error = cudaMemcpyAsync(shared->data(), block_, layout_.size_bytes, cudaMemcpyDeviceToDevice,
                            context.stream());
  }
  absl::Status status = ToStatus(error, "copying a weight");
  status.Update(context.Wait());
  ABSL_RETURN_IF_ERROR(status);
  return std::unique_ptr<GpuWeight>(new GpuWeight(layout_, nullptr, std::move(shared)));
}

absl::StatusOr<ExportedWeight> GpuWeight::Export() const {
  ABSL_ASSIGN_OR_RETURN(UniqueFd memory, shared_->Export());
  return ExportedWeight{std::move(memory),
                        std::string(reinterpret_cast<const char*>(&layout_), sizeof(layout_))};
}

absl::StatusOr<std::unique_ptr<GpuWeight>> GpuWeight::Import(const Gpu& gpu,
                                                             const ExportedWeight& exported) {
  WeightLayout layout;
  if (exported.layout.size() != sizeof(layout)) {
    return absl::DataLossError("the daemon's description of the weight makes no sense");
  }
  std::memcpy(&layout, exported.layout.data(), sizeof(layout));
  ABSL_RETURN_IF_ERROR(layout.LoadKernels(gpu.caps));
  ABSL_ASSIGN_OR_RETURN(
      std::unique_ptr<SharedBlock> shared,
      SharedBlock::Import(gpu.context->ordinal(), layout.size_bytes, exported.memory));
  return std::unique_ptr<GpuWeight>(new GpuWeight(layout, nullptr, std::move(shared)));
}

}  // namespace quantd::cuda
