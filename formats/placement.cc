#include "formats/placement.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "formats/host_device.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

thread_local Placement* current_placement = nullptr;

// Calls body(offset, size) on parts that cover so many bytes.
void ShareBytes(size_t size, absl::FunctionRef<void(size_t offset, size_t size)> body) {
  constexpr size_t kShareBytes = size_t{256} << 10;
  if (size == 0) return;
  // A smaller copy is not worth waking threads, which then spin for more work.
  if (size <= 8 * kShareBytes) return body(0, size);
  ParallelFor(static_cast<int64_t>(CeilDiv(size, kShareBytes)), kShareBytes,
              [&](int64_t begin, int64_t end) {
                const size_t offset = begin * kShareBytes;
                body(offset, std::min(end * kShareBytes, size) - offset);
              });
}

std::optional<Tensor> AskPlacement(DType dtype, const Shape& shape) {
  if (!HasPlacement() || !ByteSize(dtype, shape).ok()) return std::nullopt;
  return current_placement->Place(dtype, shape);
}

}  // namespace

PlacementScope::PlacementScope(Placement* placement)
    : outer_(std::exchange(current_placement, placement)) {}

PlacementScope::~PlacementScope() { current_placement = outer_; }

bool HasPlacement() { return current_placement != nullptr; }

absl::StatusOr<Tensor> PlacedTensor(DType dtype, Shape shape) {
  if (std::optional<Tensor> tensor = AskPlacement(dtype, shape)) return *std::move(tensor);
  // Larger ones get fresh pages, which are zero already.
  constexpr int64_t kMostReusedBytes = 4 << 20;
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, shape));
  if (size == 0 || size >= kMostReusedBytes) return Tensor::Zeros(dtype, std::move(shape));
  auto memory = std::make_shared_for_overwrite<int64_t[]>(CeilDiv(size, int64_t{sizeof(int64_t)}));
  const std::span bytes(reinterpret_cast<const std::byte*>(memory.get()), size);
  return Tensor::Wrap(dtype, std::move(shape), bytes, std::move(memory));
}

absl::StatusOr<Tensor> PlacedZeros(DType dtype, Shape shape) {
  std::optional<Tensor> tensor = AskPlacement(dtype, shape);
  if (!tensor) return Tensor::Zeros(dtype, std::move(shape));
  auto* to = tensor->mutable_data<std::byte>();
  ShareBytes(tensor->bytes().size(),
             [to](size_t offset, size_t size) { std::memset(to + offset, 0, size); });
  return *std::move(tensor);
}

void CopyBytes(std::byte* to, std::span<const std::byte> from) {
  ShareBytes(from.size(),
             [&](size_t offset, size_t size) { std::memcpy(to + offset, &from[offset], size); });
}

}  // namespace quantd
