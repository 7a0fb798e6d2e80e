#include "kernels/cpu/row_rounder.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/simd.h"

namespace quantd::cpu {
namespace {

bool IsHalf(const RoundingJob& job) {
  return CodeTypeOf(job.setting.scheme.preset) == CodeType::kHalf;
}

bool SuitsRoundOwnNvfp4(const RoundingJob& job) {
  return job.ByOwnRule() && IsNvfp4(job.setting.scheme.preset) && !job.searches;
}

bool SuitsFitOwnIntegers(const RoundingJob& job) {
  const Preset preset = job.setting.scheme.preset;
  return (preset == Preset::kW4a16 || preset == Preset::kW8a16) && job.ByOwnRule();
}

}  // namespace

RowRounder::RowRounder(const RoundingJob& job, std::span<const float> importance)
    : job_(job),
      decoder_(job.View(), WeightMeaning::kEffective),
      importance_(importance.size()),
      source_(job.k),
      decoded_(SuitsRoundOwnNvfp4(job) ? job.k : 0),
      kept_(job.setting.scheme.sparsity == Sparsity::kDense ? 0 : job.k),
      sorted_(job.members != nullptr ? job.k : 0),
      sorted_codes_(sorted_.size()),
      codes_(job.k + 1),
      starts_(job.groups() + 1),
      ranges_(job.groups()),
      encoders_(job.groups()) {
  for (int64_t g = 0; g <= job.groups(); ++g) starts_[g] = static_cast<int32_t>(job.GroupStart(g));
  for (int64_t i = 0; i < std::ssize(importance); ++i) importance_[i] = importance[job.Member(i)];
}

void RowRounder::Round(int64_t row) {
  const float* kept = decoded_.empty() ? Fit(row).kept : Load(row);
  if (IsHalf(job_)) {
    Narrow(kept, job_.k, job_.setting.scale_type, job_.codes, row * job_.k);
  } else {
    decoded_.empty() ? Encode(kept)
                     : RoundOwnNvfp4(job_, row, kept, codes_.data(), decoded_.data());
    StoreCodes(job_, row, codes_.data());
  }
  job_.losses[row] = Loss(row, kept, decoded_.empty() ? nullptr : decoded_.data());
}

RowRounder::Fitted RowRounder::Fit(int64_t row) {
  const float* kept = Load(row);
  if (IsHalf(job_)) return {kept, encoders_};
  for (size_t i = 0; i < sorted_.size(); ++i) sorted_[i] = kept[job_.members[i]];
  const float* values = sorted_.empty() ? kept : sorted_.data();
  MeasureGroups(values, starts_.data(), ranges_);
  if (job_.searches) {
    SearchGroups(job_, values, importance_.empty() ? nullptr : importance_.data(), starts_.data(),
                 ranges_);
  }
  if (SuitsFitOwnIntegers(job_)) {
    FitOwnIntegers(job_, row, ranges_, encoders_);
    return {kept, encoders_};
  }
  float channel_scale = 0;
  for (const rules::Range range : ranges_) {
    channel_scale = std::max(channel_scale, job_.ChannelScaleFor(range));
  }
  for (int64_t group = 0; group < std::ssize(ranges_); ++group) {
    encoders_[group] = job_.FitGroup(row, group, ranges_[group], channel_scale);
  }
  return {kept, encoders_};
}

void RowRounder::Store(int64_t row, std::span<const uint16_t> codes) {
  if (IsHalf(job_)) {
    std::ranges::copy(codes, static_cast<uint16_t*>(job_.codes) + row * job_.k);
  } else {
    std::ranges::copy(codes, codes_.begin());
    StoreCodes(job_, row, codes_.data());
  }
  job_.losses[row] = Loss(row, Load(row), /*decoded=*/nullptr);
}

// Returns the row after pruning.
const float* RowRounder::Load(int64_t row) {
  Widen(job_.setting.source_type, job_.source, row * job_.k, job_.k, source_.data());
  const Scheme& scheme = job_.setting.scheme;
  if (scheme.sparsity == Sparsity::kTwoOfFour) {
    PruneToTwoOfFour(source_.data(), job_.k, kept_.data());
    return kept_.data();
  }
  if (job_.pruned_blocks == nullptr) return source_.data();
  kept_ = source_;
  for (int64_t k = 0; k < job_.k; k += scheme.block_size) {
    if (job_.InPrunedBlock(row, k)) std::fill_n(&kept_[k], scheme.block_size, 0);
  }
  return kept_.data();
}

void RowRounder::Encode(const float* kept) {
  if (sorted_.empty()) return EncodeGroups(kept, starts_.data(), encoders_, codes_.data());
  EncodeGroups(sorted_.data(), starts_.data(), encoders_, sorted_codes_.data());
  for (int64_t i = 0; i < job_.k; ++i) codes_[job_.members[i]] = sorted_codes_[i];
}

// Without `decoded`, it decodes what has been stored.
RowLoss RowRounder::Loss(int64_t row, const float* kept, const float* decoded) {
  static_assert(kLossLanes * kPieceSize % kChunkSize == 0);
  std::array<RowLoss, kLossLanes> lanes;
  Chunk chunk;
  for (int64_t k = 0; k < job_.k; k += kChunkSize) {
    const int64_t count = std::min(kChunkSize, job_.k - k);
    if (decoded == nullptr) decoder_.Decode(row, k, count, chunk.data());
    AddLoss(&source_[k], kept + k, decoded == nullptr ? chunk.data() : decoded + k, count,
            job_.loss_unit, &lanes[k / kPieceSize % kLossLanes]);
  }
  return FoldLanes(lanes.data(), std::min<int64_t>(CeilDiv(job_.k, kPieceSize), kLossLanes));
}

}  // namespace quantd::cpu
