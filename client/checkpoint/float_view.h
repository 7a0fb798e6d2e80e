// A checkpoint as it would be in floats. Its quantized layers are expanded as they are read.

#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/checkpoint/stored.h"
#include "client/cpp/client.h"

namespace quantd::checkpoint {

// A float tensor, and the stored layers that it is made of.
struct Expansion {
  std::string name;
  // One, which may hold all experts; or else the parts of each expert in turn.
  std::vector<StoredLayer> layers;
  int64_t experts = 0;  // 0 for a matrix.
  bool transposed = false;
  DType dtype = DType::kFloat32;

  const Form& form() const { return layers.front().form; }
  int64_t part_count() const {
    return layers.front().experts > 0 ? 1 : std::ssize(layers) / std::max<int64_t>(experts, 1);
  }
  int64_t rows() const { return form().n * part_count(); }
  int64_t stored_bytes() const;
};

// One expert's matrix or the only one, turned as its tensor has it.
struct ExpandedMatrix {
  Tensor matrix;
  Form form;  // Of its last part.
  std::vector<std::string> notes;
};

// Thread-safe. The checkpoint must outlive it.
class FloatView {
 public:
  // For a checkpoint that has no quantized layers.
  explicit FloatView(const Checkpoint& source) : source_(&source), entries_(source.entries()) {}
  // `from` is as in Recognize. By default `dtype` is the model's.
  static absl::StatusOr<FloatView> OfQuantized(const Checkpoint& source, const std::string& from,
                                               std::optional<DType> dtype);

  const Checkpoint& source() const { return *source_; }
  const SafetensorsEntries& entries() const { return entries_; }
  const std::vector<std::string>& notes() const { return notes_; }
  const std::map<std::string, Expansion, std::less<>>& expansions() const { return expansions_; }

  // These take a name from entries(). The first is null for a tensor that is stored as it is.
  const Expansion* Find(std::string_view tensor) const;
  size_t ShardOf(std::string_view tensor) const;

  int64_t StoredBytes(const Matrix& matrix) const;
  absl::StatusOr<ExpandedMatrix> Expand(const Expansion& expansion, int64_t expert,
                                        const client::Client& client) const;
  // As [n, k], however it is stored.
  absl::StatusOr<Tensor> Read(const Matrix& matrix, const client::Client& client) const;

 private:
  const Checkpoint* source_;
  SafetensorsEntries entries_;
  std::map<std::string, Expansion, std::less<>> expansions_;
  std::vector<std::string> notes_;
};

}  // namespace quantd::checkpoint
