#pragma once

#include <span>
#include <string>

#include "bench/cases.h"
#include "kernels/cuda/caps.h"

namespace quantd::bench {

// A line for each cell.
std::string CellTable(std::span<const Cell> cells);

// The ratio to cuBLAS for each case and M, as the geometric mean over the shapes, in Markdown.
std::string SummaryTable(std::span<const Cell> cells, double Cell::* time);

std::string Json(const cuda::GpuCaps& gpu, const std::string& cublas_version,
                 std::span<const Cell> cells);

}  // namespace quantd::bench
