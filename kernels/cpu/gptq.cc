#include "kernels/cpu/gptq.h"

#include <algorithm>
#include <vector>

#include "formats/parallel.h"
#include "kernels/cpu/row_rounder.h"

namespace quantd {
namespace {

// Rounds kSquareSide rows at a time, so that what earlier inputs lost reaches a whole square of
// later ones as a matrix product.
class BandRounder {
 public:
  BandRounder(const RoundingJob& job, const Feedback& feedback)
      : job_(job),
        w_(job.View()),
        feedback_(feedback),
        rounder_(job, feedback.importance()),
        errors_(feedback.squares()),
        codes_(kSquareSide * job.k),
        fits_(job.groups() * kSquareSide) {}

  void Round(int64_t first_row) {
    first_row_ = first_row;
    rows_ = static_cast<int>(std::min<int64_t>(kSquareSide, job_.n - first_row));
    std::ranges::fill(errors_, Square{});
    for (int r = 0; r < rows_; ++r) Load(r);
    for (int64_t square = feedback_.squares() - 1; square >= 0; --square) RoundSquare(square);
    for (int r = 0; r < rows_; ++r) {
      rounder_.Store(first_row + r, std::span(codes_).subspan(r * job_.k, job_.k));
    }
  }

 private:
  void Load(int r) {
    const auto [kept, encoders] = rounder_.Fit(first_row_ + r);
    for (int64_t group = 0; group < std::ssize(encoders); ++group) {
      fits_[group * kSquareSide + r] = {ParamsOf(w_, first_row_ + r, group), encoders[group]};
    }
    for (int64_t place = 0; place < job_.k; ++place) {
      errors_[place / kSquareSide][place % kSquareSide][r] = kept[feedback_.inputs()[place]];
    }
  }

  void RoundSquare(int64_t square) {
    Square moves = {};
    for (int64_t from = feedback_.squares() - 1; from > square; --from) {
      cpu::AddProduct(errors_[from], feedback_.At(from, square), moves);
    }
    const Square& within = feedback_.At(square, square);
    const int64_t first = square * kSquareSide;
    for (int64_t i = std::min<int64_t>(kSquareSide, job_.k - first) - 1; i >= 0; --i) {
      RoundInput(feedback_.inputs()[first + i], moves[i], errors_[square][i]);
      const Square::value_type errors = errors_[square][i];
      for (int j = 0; j < i; ++j) {
        const float share = within[i][j];
        for (int r = 0; r < kSquareSide; ++r) moves[j][r] += errors[r] * share;
      }
    }
  }

  // Replaces each row's weight by its error.
  void RoundInput(int64_t input, const Square::value_type& moves, Square::value_type& weights) {
    const rules::GroupFit* fits = &fits_[GroupOf(w_, input) * kSquareSide];
    for (int r = 0; r < rows_; ++r) {
      const auto [code, error] =
          RoundMoved(job_, w_, first_row_ + r, input, weights[r], moves[r], fits[r]);
      codes_[r * job_.k + input] = static_cast<uint16_t>(code);
      weights[r] = error;
    }
  }

  const RoundingJob& job_;
  const QuantizedView w_;
  const Feedback& feedback_;
  cpu::RowRounder rounder_;
  std::vector<Square> errors_;         // [place][row]; until a place is rounded, its weights.
  std::vector<uint16_t> codes_;        // [row][input]
  std::vector<rules::GroupFit> fits_;  // [group][row]
  int64_t first_row_ = 0;
  int rows_ = 0;
};

}  // namespace

absl::Status HostGptq::Round(const RoundingJob& job) {
  ParallelFor(CeilDiv(job.n, kSquareSide), kSquareSide * job.k, [&](int64_t begin, int64_t end) {
    BandRounder rounder(job, feedback_);
    for (int64_t band = begin; band < end; ++band) rounder.Round(band * kSquareSide);
  });
  return absl::OkStatus();
}

int64_t GptqScratchBytes(int64_t n, int64_t k) {
  // An error, a code, and a share of the fit of the smallest group.
  constexpr int64_t kBytesPerWeight = 4 + 2 + CeilDiv(sizeof(rules::GroupFit), kNvfp4GroupSize);
  const int64_t threads = std::min<int64_t>(CeilDiv(n, kSquareSide), HostThreadCount());
  return Feedback::SizeBytes(k) + threads * kSquareSide * RoundUp(k, kSquareSide) * kBytesPerWeight;
}

}  // namespace quantd
