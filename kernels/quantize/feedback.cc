#include "kernels/quantize/feedback.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

using cpu::kSquareSide;
using cpu::Square;

constexpr double kMostDamping = 1;
// No pivot of a damped X^T X is below the damping, so one far below it is made of rounding errors.
constexpr double kLeastPivotShare = 0.25;
// ParallelFor's measure of one AddProduct.
constexpr int64_t kProductCost = int64_t{kSquareSide} * kSquareSide;

// Takes column j of `square` out of its later ones. Columns are the first index.
void Eliminate(Square& square, const Square& diagonal, int j) {
  const std::array<float, kSquareSide> column = square[j];
  for (int later = j + 1; later < kSquareSide; ++later) {
    const float factor = diagonal[j][later];
    for (int i = 0; i < kSquareSide; ++i) square[later][i] -= column[i] * factor;
  }
}

void Divide(std::array<float, kSquareSide>& column, float divisor) {
  for (float& value : column) value /= divisor;
}

bool FactorDiagonal(Square& square, double damping) {
  for (int j = 0; j < kSquareSide; ++j) square[j][j] += static_cast<float>(damping);
  for (int j = 0; j < kSquareSide; ++j) {
    if (!IsFinite(square[j][j]) || square[j][j] <= kLeastPivotShare * damping) return false;
    std::fill_n(square[j].begin(), j, 0);
    Divide(square[j], std::sqrt(square[j][j]));
    Eliminate(square, square, j);
  }
  return true;
}

}  // namespace

absl::StatusOr<Feedback> Feedback::From(const Calibration& calibration) {
  const Tensor& hessian = calibration.hessian;
  const int64_t k = hessian.dim(0);
  double trace = 0;
  for (int64_t i = 0; i < k; ++i) trace += hessian.FloatAt(i * k + i);
  Feedback none;
  none.note_ = "hessian is all zero, as when no calibration row reached a layer, so mse was used";
  if (trace == 0) return none;

  Feedback feedback;
  feedback.inputs_.assign(calibration.order.rbegin(), calibration.order.rend());
  ABSL_ASSIGN_OR_RETURN(feedback.memory_, Tensor::Zeros(DType::kUInt8, {SizeBytes(k)}));
  void* start = feedback.memory_.mutable_data();
  size_t room = feedback.memory_.bytes().size();
  feedback.squares_ =
      static_cast<Square*>(std::align(alignof(Square), sizeof(Square), start, room));

  double damping = calibration.damping;
  while (!feedback.Factor(hessian, trace / static_cast<double>(k), damping)) {
    if (damping == kMostDamping) {
      none.note_ = "hessian is not positive definite even with a damping of 1, so mse was used";
      return none;
    }
    constexpr double kLeastRaised = 1e-4;
    damping = std::clamp(10 * damping, kLeastRaised, kMostDamping);
    feedback.note_ = absl::StrCat("hessian is not positive definite with a damping of ",
                                  calibration.damping, ", so ", damping, " was used");
  }
  feedback.Normalize();
  return feedback;
}

int64_t Feedback::SizeBytes(int64_t k) {
  return (Index(CeilDiv(k, kSquareSide), 0) + 1) * int64_t{sizeof(Square)};
}

// Cholesky's method, a column of squares at a time.
bool Feedback::Factor(const Tensor& hessian, double mean_diagonal, double damping) {
  for (int64_t column = 0; column < squares(); ++column) {
    const int64_t rows = squares() - column;
    ParallelFor(rows, (column + 4) * kProductCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Reduce(hessian, 1 / mean_diagonal, column + i, column);
    });
    Square& diagonal = squares_[Index(column, column)];
    if (!FactorDiagonal(diagonal, damping)) return false;
    ParallelFor(rows - 1, 4 * kProductCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Square& square = squares_[Index(column + 1 + i, column)];
        for (int j = 0; j < kSquareSide; ++j) {
          Divide(square[j], diagonal[j][j]);
          Eliminate(square, diagonal, j);
        }
      }
    });
  }
  return true;
}

void Feedback::Reduce(const Tensor& hessian, double unit, int64_t row, int64_t column) {
  const int64_t k = std::ssize(inputs_);
  Square& square = squares_[Index(row, column)];
  square = {};
  for (int64_t before = 0; before < column; ++before) {
    cpu::AddProduct(At(row, before), At(column, before), square);
  }
  for (int j = 0; j < kSquareSide; ++j) {
    for (int i = 0; i < kSquareSide; ++i) {
      const int64_t lower = row * kSquareSide + i;
      const int64_t upper = column * kSquareSide + j;
      double entry = lower == upper ? 1 : 0;  // Padding is apart from every input.
      if (lower < k && upper < k)
        entry = unit * hessian.FloatAt(inputs_[upper] * k + inputs_[lower]);
      square[j][i] = static_cast<float>(entry - square[j][i]);
    }
  }
}

void Feedback::Normalize() {
  std::vector<float> roots(squares() * kSquareSide);
  importance_.resize(inputs_.size());
  for (int64_t place = 0; place < std::ssize(roots); ++place) {
    const int64_t j = place % kSquareSide;
    roots[place] = At(place / kSquareSide, place / kSquareSide)[j][j];
    if (place < std::ssize(inputs_)) importance_[inputs_[place]] = roots[place] * roots[place];
  }
  ParallelFor(squares(), squares() * kProductCost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column <= row; ++column) {
        Square& square = squares_[Index(row, column)];
        const Square transposed = square;
        for (int i = 0; i < kSquareSide; ++i) {
          for (int j = 0; j < kSquareSide; ++j) {
            square[i][j] = transposed[j][i] / roots[column * kSquareSide + j];
          }
        }
      }
    }
  });
}

}  // namespace quantd
