#include "ops/quantize_run.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "formats/placement.h"
#include "formats/presets.h"
#include "formats/sparsity.h"
#include "formats/status.h"

namespace quantd {
namespace {

// A dense matrix with the tensors of the source's scheme, yet to be filled.
absl::StatusOr<Quantized> AllocateDense(const QuantizeSource& source) {
  const rules::Setting& setting = source.setting;
  const Preset preset = setting.scheme.preset;
  const int64_t n = source.weights.dim(0);
  const int64_t k = source.weights.dim(1);
  Quantized matrix{.scheme = setting.scheme, .n = n, .k = k};
  matrix.scheme.sparsity = Sparsity::kDense;
  matrix.scheme.block_size = 0;
  // ToSparse counts codes, which must therefore hold still.
  const auto allocate = setting.scheme.sparsity == Sparsity::kDense ? PlacedTensor : Tensor::Zeros;
  ABSL_ASSIGN_OR_RETURN(matrix.codes, allocate(CodesType(preset, setting.scale_type),
                                               CodesShape(matrix.scheme, n, k)));
  if (preset == Preset::kW16a16) return matrix;
  const Shape per_group = {n, GroupCount(setting.scheme, k)};
  if (preset == Preset::kW4a8) {
    ABSL_ASSIGN_OR_RETURN(matrix.channel_scales, Tensor::Zeros(DType::kFloat32, {n}));
  }
  if (preset != Preset::kW4a8 || setting.scheme.group_size != kPerChannel) {
    ABSL_ASSIGN_OR_RETURN(matrix.scales, allocate(setting.scale_type, per_group));
  }
  if (!setting.scheme.symmetric && preset == Preset::kW4afp8) {
    ABSL_ASSIGN_OR_RETURN(matrix.offsets, allocate(DType::kFloat16, per_group));
  } else if (!setting.scheme.symmetric) {
    ABSL_ASSIGN_OR_RETURN(matrix.zeros, allocate(DType::kUInt8, per_group));
  }
  if (source.act_order) matrix.g_idx = source.act_order->g_idx;
  if (source.has_tensor_scale) matrix.tensor_scale = setting.tensor_scale;
  matrix.input_scale = source.input_scale;
  return matrix;
}

// Keeps one of the copies that a job makes of the scales that rows share.
absl::StatusOr<Tensor> WithoutCopies(const Tensor& scales, const Quantized& matrix) {
  ABSL_ASSIGN_OR_RETURN(
      Tensor kept, Tensor::Zeros(scales.dtype(), ScalesShape(matrix.scheme, matrix.n, matrix.k)));
  for (int64_t row = 0; row < kept.dim(0); ++row) {
    const Tensor from = scales.Rows(row << ScaleRowShift(matrix.scheme), 1);
    std::ranges::copy(from.bytes(), kept.mutable_data<std::byte>() + row * from.size_bytes());
  }
  return kept;
}

float LossUnit(const QuantizeSource& source) {
  const float largest = source.largest.value_or(0);
  if (largest == 0 || (largest > 0x1p-30F && largest < 0x1p40F)) return 1;
  return std::ldexp(1.0F, std::clamp(-std::ilogb(largest), -126, 126));
}

template <typename T = void>
T* Output(std::optional<Tensor>& tensor) {
  return tensor ? tensor->mutable_data<T>() : nullptr;
}

RoundingJob MakeJob(const QuantizeSource& source, Quantized& dense, Tensor& losses) {
  RoundingJob job{.rule = source.rule,
                  .setting = source.setting,
                  .n = dense.n,
                  .k = dense.k,
                  .loss_unit = LossUnit(source),
                  .searches = source.searches,
                  .source = source.weights.data(),
                  .codes = dense.codes.mutable_data(),
                  .scales = Output(dense.scales),
                  .zeros = Output<uint8_t>(dense.zeros),
                  .offsets = Output<uint16_t>(dense.offsets),
                  .channel_scales = Output<float>(dense.channel_scales),
                  .losses = losses.mutable_data<RowLoss>()};
  if (source.act_order) {
    job.g_idx = source.act_order->g_idx.data<int32_t>();
    job.members = source.act_order->members.data<int32_t>();
    job.group_starts = source.act_order->group_starts.data<int32_t>();
  }
  if (source.pruned_blocks) job.pruned_blocks = source.pruned_blocks->data<uint8_t>();
  if (source.shared_largest) job.shared_largest = source.shared_largest->data<float>();
  return job;
}

// Whether the rows' squares prove that Survey would find a largest magnitude from 2^-15 to 2^15,
// which passes every check and has the LossUnit 1.
bool IsOrdinary(std::span<const RowLoss> rows, int64_t k) {
  double most = 0;
  for (const RowLoss& row : rows) {
    if (!std::isfinite(row.source_squares + row.error_squares)) return false;
    most = std::max(most, row.source_squares);
  }
  return most < 0x1p30 && most > 0x1p-30 * static_cast<double>(k);
}

absl::StatusOr<QuantizeLoss> TotalLoss(const QuantizeSource& source, size_t source_index,
                                       std::span<const RowLoss> rows) {
  QuantizeLoss loss;
  double error_squares = 0;
  double source_squares = 0;
  for (size_t n = 0; n < rows.size(); ++n) {
    if (!std::isfinite(rows[n].error_squares)) {
      const Preset preset = source.setting.scheme.preset;
      const bool wide = source.has_tensor_scale || IsMxfp4(preset);
      return InvalidArgument(
          "sources[", source_index, "] has weights in row ", n, " so large that under the rule ",
          rules::Table::kInfos[source.rule].name, " a scale or a decoded weight overflows ",
          Name(wide ? DType::kFloat32 : source.setting.scale_type), "; scale the matrix down",
          wide ? "" : ", or use the rule quantd with a wider scale_dtype");
    }
    error_squares += rows[n].error_squares;
    source_squares += rows[n].source_squares;
    loss.max_abs_error = std::fmax(loss.max_abs_error, rows[n].largest_error);
    loss.dropped_nonzeros += rows[n].dropped_nonzeros;
  }
  loss.source_norm = std::sqrt(source_squares) / LossUnit(source);
  if (source_squares > 0) loss.relative_rms_error = std::sqrt(error_squares / source_squares);
  return loss;
}

// The loss of a whole matrix hides that of rows which are small beside its largest weight.
std::string NoteOnLostRows(const QuantizeSource& source, std::span<const RowLoss> rows) {
  const Scheme& scheme = source.setting.scheme;
  if ((!source.has_tensor_scale && !source.shared_largest) || scheme.sparsity != Sparsity::kDense) {
    return "";
  }
  const auto is_lost = [](const RowLoss& row) {
    return 4 * row.error_squares > row.source_squares;
  };
  const int64_t lost = std::ranges::count_if(rows, is_lost);
  if (lost == 0) return "";
  return absl::StrCat(lost, " of ", rows.size(), " rows, such as row ",
                      std::ranges::find_if(rows, is_lost) - rows.begin(),
                      ", are more than 50% off: in ", Name(scheme.preset),
                      " they share a scale with weights up to ", source.largest.value_or(0),
                      "; use a scheme whose rows have their own, such as w4a8 or w4a16");
}

}  // namespace

int64_t RoundedRowBytes(const QuantizeSource& source) {
  constexpr int64_t kGroupBytes = 5;  // A float32 scale and a zero point.
  const Scheme& scheme = source.setting.scheme;
  const int64_t k = source.weights.dim(1);
  return CeilDiv(k * CodeBits(scheme.preset), 8) + GroupCount(scheme, k) * kGroupBytes +
         int64_t{sizeof(float) + sizeof(RowLoss)};
}

absl::StatusOr<std::vector<QuantizeResult>> RunQuantize(const QuantizeCall& call, Rounder round,
                                                        Gptq&& gptq) {
  Gptq::Prepared prepared;
  if (call.calibration) {
    ABSL_ASSIGN_OR_RETURN(prepared, gptq.Prepare(*call.calibration));
  }
  std::vector<QuantizeResult> results;
  for (QuantizeSource source : call.sources) {
    ABSL_ASSIGN_OR_RETURN(Quantized matrix, AllocateDense(source));
    ABSL_ASSIGN_OR_RETURN(Tensor losses, Tensor::Zeros(DType::kUInt8, {matrix.n, sizeof(RowLoss)}));
    const RoundingJob job = MakeJob(source, matrix, losses);
    ABSL_RETURN_IF_ERROR(prepared.ready ? gptq.Round(job) : round(job));
    const std::span rows(losses.data<RowLoss>(), static_cast<size_t>(matrix.n));
    if (!source.largest && !IsOrdinary(rows, matrix.k)) {
      ABSL_RETURN_IF_ERROR(Survey(source, results.size()));
      if (LossUnit(source) != job.loss_unit) {
        ABSL_RETURN_IF_ERROR(round(MakeJob(source, matrix, losses)));
      }
    }
    if (source.shared_largest && matrix.scales) {
      ABSL_ASSIGN_OR_RETURN(matrix.scales, WithoutCopies(*matrix.scales, matrix));
    }
    ABSL_ASSIGN_OR_RETURN(const QuantizeLoss loss, TotalLoss(source, results.size(), rows));
    const Scheme& scheme = source.setting.scheme;
    if (scheme.sparsity != Sparsity::kDense) {
      ABSL_ASSIGN_OR_RETURN(matrix, ToSparse(matrix, scheme.sparsity, scheme.block_size));
    }
    const std::string lost = NoteOnLostRows(source, rows);
    const char* gap = prepared.note.empty() || lost.empty() ? "" : ". ";
    results.push_back({std::move(matrix), loss, absl::StrCat(prepared.note, gap, lost)});
  }
  return results;
}

}  // namespace quantd
