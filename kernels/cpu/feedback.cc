#include "kernels/cpu/feedback.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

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
    if (!IsSoundPivot(square[j][j], damping)) return false;
    std::fill_n(square[j].begin(), j, 0);
    Divide(square[j], std::sqrt(square[j][j]));
    Eliminate(square, square, j);
  }
  return true;
}

}  // namespace

absl::StatusOr<bool> Feedback::Factor(const Calibration& calibration, double unit, double damping) {
  if (squares_ == nullptr) {
    inputs_.assign(calibration.order.rbegin(), calibration.order.rend());
    ABSL_ASSIGN_OR_RETURN(memory_, Tensor::Zeros(DType::kUInt8, {SizeBytes(std::ssize(inputs_))}));
    void* start = memory_.mutable_data();
    size_t room = memory_.bytes().size();
    squares_ = static_cast<Square*>(std::align(alignof(Square), sizeof(Square), start, room));
  }
  if (!Decompose(calibration.hessian, unit, damping)) return false;
  Normalize();
  return true;
}

int64_t Feedback::SizeBytes(int64_t k) {
  return (TriangleIndex(CeilDiv(k, kSquareSide), 0) + 1) * int64_t{sizeof(Square)};
}

// Cholesky's method, a column of squares at a time.
bool Feedback::Decompose(const Tensor& hessian, double unit, double damping) {
  for (int64_t column = 0; column < squares(); ++column) {
    const int64_t rows = squares() - column;
    ParallelFor(rows, (column + 4) * kProductCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Reduce(hessian, unit, column + i, column);
    });
    Square& diagonal = squares_[TriangleIndex(column, column)];
    if (!FactorDiagonal(diagonal, damping)) return false;
    ParallelFor(rows - 1, 4 * kProductCost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Square& square = squares_[TriangleIndex(column + 1 + i, column)];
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
  Square& square = squares_[TriangleIndex(row, column)];
  square = {};
  for (int64_t before = 0; before < column; ++before) {
    cpu::AddProduct(At(row, before), At(column, before), square);
  }
  for (int j = 0; j < kSquareSide; ++j) {
    for (int i = 0; i < kSquareSide; ++i) {
      const int64_t lower = row * kSquareSide + i;
      const int64_t upper = column * kSquareSide + j;
      square[j][i] = Unexplained(k, lower, upper, unit, square[j][i], [&] {
        return hessian.FloatAt(inputs_[upper] * k + inputs_[lower]);
      });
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
        Square& square = squares_[TriangleIndex(row, column)];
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
