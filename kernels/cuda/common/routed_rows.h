// The rows of a grouped GEMM: one for each route. Pointers are to device memory.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/divisor.h"
#include "ops/strided.h"

namespace quantd::cuda {

inline constexpr int kMostRoutedLayers = 2;

// What stands for the expert, or the row, of a route that has none.
inline constexpr int32_t kNoExpert = -1;
inline constexpr int32_t kBadExpert = -2;

// A call's routes, numbered token by token.
struct Routes {
  Routes() = default;
  // `ids` is as in ChainPointers.
  Routes(const Strided& ids, int experts)
      : ids(ids),
        top(ids.columns),
        experts(experts),
        gap(ids.row_pitch - ids.columns * ids.column_pitch) {}

  QUANTD_HD int count() const { return static_cast<int>(ids.rows * ids.columns); }
  QUANTD_HD int64_t IdOf(int route) const {
    const std::byte* id = ids.data + route * ids.column_pitch + top.Quotient(route) * gap;
    return ids.dtype == DType::kInt64 ? *reinterpret_cast<const int64_t*>(id)
                                      : *reinterpret_cast<const int32_t*>(id);
  }
  QUANTD_HD int ExpertWith(int64_t id) const {
    return id >= kNoExpert && id < experts ? static_cast<int>(id) : kBadExpert;
  }

  Strided ids;
  Divisor top;  // The routes of a token.
  int experts = 0;
  int64_t gap = 0;  // The bytes between the ids of two tokens.
};

// Consecutive rows that meet one expert.
struct alignas(16) ExpertTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
};

// For so many rows in all.
constexpr int64_t MostExpertTiles(int64_t rows, int experts, int tile_tokens) {
  return rows / tile_tokens + (rows < experts ? rows : experts);
}

// Null pointers throughout for a GEMM without experts.
//
// As a rule kernels/cuda/chain/route.cu has sorted the rows by expert. Routes so few that hardly
// any share an expert stay `unsorted` instead: each is then a tile, and the other pointers are
// null.
struct RoutedRows {
  Routes unsorted;
  bool gathers = false;              // Whether x has a row for each token, and not for each route.
  const int32_t* count = nullptr;    // Of the rows. A route to no expert has none.
  const int32_t* experts = nullptr;  // Of each row.
  const int32_t* tokens = nullptr;   // Of each row.
  const int32_t* of_routes = nullptr;  // Each route's row, or kNoExpert or kBadExpert.
  int top = 0;                         // The routes of a token.
  // As the GEMM's plan wants them. Their rows are those of the kernel, and so count limbs.
  const int32_t* tile_count = nullptr;
  const ExpertTile* tiles = nullptr;

  // With `of_routes`, a kernel that gathers reads each token once and writes all its rows.
  QUANTD_HD int RowOfX(int row) const {
    if (!gathers || of_routes != nullptr) return row;
    return tokens != nullptr ? tokens[row] : static_cast<int>(unsorted.top.Quotient(row));
  }
};

}  // namespace quantd::cuda
