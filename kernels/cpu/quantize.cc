#include "kernels/cpu/quantize.h"

#include <algorithm>
#include <array>
#include <vector>

#include "formats/parallel.h"
#include "kernels/cpu/row_decoder.h"
#include "kernels/cpu/simd.h"

namespace quantd::cpu {
namespace {

bool IsOwnNvfp4(const RoundingJob& job) {
  return job.ByOwnRule() && CodeTypeOf(job.setting.scheme.preset) == CodeType::kE2m1;
}

// Takes rows through the steps of a job, each step over a whole row while that is in the cache.
class RowRounder {
 public:
  explicit RowRounder(const RoundingJob& job)
      : job_(job),
        decoder_(job.View()),
        source_(job.k),
        decoded_(IsOwnNvfp4(job) ? job.k : 0),
        kept_(job.setting.scheme.sparsity == Sparsity::kDense ? 0 : job.k),
        sorted_(job.members != nullptr ? job.k : 0),
        sorted_codes_(sorted_.size()),
        codes_(job.k + 1),
        starts_(job.groups() + 1),
        ranges_(job.groups()),
        encoders_(job.groups()) {
    for (int64_t g = 0; g <= job.groups(); ++g)
      starts_[g] = static_cast<int32_t>(job.GroupStart(g));
  }

  void Round(int64_t row) {
    Widen(job_.setting.source_type, job_.source, row * job_.k, job_.k, source_.data());
    const float* kept = Prune(row);
    if (CodeTypeOf(job_.setting.scheme.preset) == CodeType::kHalf) {
      Narrow(kept, job_.k, job_.setting.scale_type, job_.codes, row * job_.k);
    } else {
      EncodeRow(row, kept);
      StoreCodes(job_, row, codes_.data());
    }
    job_.losses[row] = Loss(row, kept);
  }

 private:
  const float* Prune(int64_t row) {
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

  void EncodeRow(int64_t row, const float* kept) {
    if (!decoded_.empty()) return RoundOwnNvfp4(job_, row, kept, codes_.data(), decoded_.data());
    if (job_.members == nullptr) return EncodeInGroupOrder(row, kept, codes_.data());
    for (int64_t i = 0; i < job_.k; ++i) sorted_[i] = kept[job_.members[i]];
    EncodeInGroupOrder(row, sorted_.data(), sorted_codes_.data());
    for (int64_t i = 0; i < job_.k; ++i) codes_[job_.members[i]] = sorted_codes_[i];
  }

  void EncodeInGroupOrder(int64_t row, const float* values, int32_t* codes) {
    MeasureGroups(values, starts_.data(), ranges_);
    float channel_scale = 0;
    for (const rules::Range range : ranges_) {
      channel_scale = std::max(channel_scale, job_.ChannelScaleFor(range));
    }
    for (int64_t group = 0; group < std::ssize(ranges_); ++group) {
      encoders_[group] = job_.FitGroup(row, group, ranges_[group], channel_scale);
    }
    EncodeGroups(values, starts_.data(), encoders_, codes);
  }

  RowLoss Loss(int64_t row, const float* kept) {
    static_assert(kLossLanes * kPieceSize % kChunkSize == 0);
    std::array<RowLoss, kLossLanes> lanes;
    Chunk chunk;
    for (int64_t k = 0; k < job_.k; k += kChunkSize) {
      const int64_t count = std::min(kChunkSize, job_.k - k);
      if (decoded_.empty()) decoder_.Decode(row, k, count, chunk.data());
      AddLoss(&source_[k], kept + k, decoded_.empty() ? chunk.data() : &decoded_[k], count,
              job_.loss_unit, &lanes[k / kPieceSize % kLossLanes]);
    }
    return FoldLanes(lanes.data());
  }

  const RoundingJob& job_;
  RowDecoder decoder_;
  std::vector<float> source_;
  std::vector<float> decoded_;  // Empty unless encoding yields it.
  std::vector<float> kept_;
  std::vector<float> sorted_;  // Under act-order, the row and its codes in the order of the groups.
  std::vector<int32_t> sorted_codes_;
  std::vector<int32_t> codes_;  // The last stays 0, for the spare nibble of an odd row.
  std::vector<int32_t> starts_;
  std::vector<rules::Range> ranges_;
  std::vector<rules::Encoder> encoders_;
};

}  // namespace

void Round(const RoundingJob& job) {
  ParallelFor(job.n, job.k, [&](int64_t begin, int64_t end) {
    RowRounder rounder(job);
    for (int64_t row = begin; row < end; ++row) rounder.Round(row);
  });
}

}  // namespace quantd::cpu
