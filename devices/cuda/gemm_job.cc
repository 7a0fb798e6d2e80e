#include "devices/cuda/gemm_job.h"

#include <algorithm>

#include "formats/status.h"

namespace quantd::cuda {

absl::StatusOr<GemmJob> GemmJob::Create(Gpu& gpu, const PackedWeight& weight,
                                        const GemmCall& call) {
  Context& context = *gpu.context;
  GemmJob job(gpu, weight);
  job.y_shape_ = call.y_shape;
  ABSL_ASSIGN_OR_RETURN(job.pointers_.x, job.tensors_.Keep(context.Upload(call.x.bytes())));
  if (call.bias) {
    ABSL_ASSIGN_OR_RETURN(job.pointers_.bias,
                          job.tensors_.Keep<float>(context.Upload(call.bias->bytes())));
  }
  ABSL_ASSIGN_OR_RETURN(
      job.pointers_.y,
      job.tensors_.Keep(context.Allocate(call.m() * call.n * SizeOf(call.out_dtype))));
  ABSL_RETURN_IF_ERROR(job.Plan(call, call.m(), std::nullopt));
  return job;
}

absl::Status GemmJob::Plan(const GemmParams& params, int64_t m,
                           const std::optional<TilePlan>& plan) {
  ABSL_ASSIGN_OR_RETURN(launch_, PlanLaunch(gpu_->caps, *weight_, params, m, {.plan = plan}));
  ABSL_ASSIGN_OR_RETURN(scratch_, gpu_->context->Allocate(launch_.scratch_bytes));
  return absl::OkStatus();
}

int64_t GemmJob::prepared_bytes() const {
  const ActivationRule& rule = launch_.params.activations;
  const int reads = rule.scaling == InputScaling::kPerTensor ? 2 : 1;
  const int64_t written =
      launch_.operands ? launch_.operand_columns * std::max(launch_.limbs, 1) : 0;
  return launch_.m *
         (reads * launch_.params.k * SizeOf(rule.source) + written * SizeOf(launch_.operand_type));
}

absl::Status GemmJob::Replan(const TilePlan& plan) {
  ABSL_RETURN_IF_ERROR(Plan(launch_.params, launch_.m, plan));
  return Prepare();
}

absl::Status GemmJob::Prepare(bool pdl) const {
  return EnqueuePrepare(launch_, *weight_, pointers_, workspace(),
                        pdl ? Pdl::kAll : Pdl::kAllButFirst, gpu_->context->stream());
}

absl::Status GemmJob::Multiply(const PackedWeight& weight, bool pdl) const {
  return EnqueueMultiply(launch_, weight, pointers_, workspace(), pdl, gpu_->context->stream());
}

absl::Status GemmJob::Run(const PackedWeight& weight, bool pdl) const {
  return Enqueue(launch_, weight, pointers_, workspace(), pdl ? Pdl::kAll : Pdl::kAllButFirst,
                 gpu_->context->stream());
}

absl::StatusOr<Tensor> GemmJob::Result() const {
  return gpu_->context->Download(pointers_.y, launch_.params.out_dtype, y_shape_);
}

}  // namespace quantd::cuda
