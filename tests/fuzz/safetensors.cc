#include "formats/safetensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "tests/fuzz/targets.h"

namespace quantd::fuzz {
namespace {

// An input that starts like a header is one, up to the first line break, and gets its length put
// before it: a fuzzer would seldom keep the two in step. Any other input is the file itself.
std::string FileOf(std::span<const uint8_t> input) {
  std::string file(input.begin(), input.end());
  if (!file.starts_with('{')) return file;
  const uint64_t length = std::min(file.find('\n'), file.size());
  file.erase(length, 1);
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + file;
}

}  // namespace

bool Safetensors(std::span<const uint8_t> input) {
  static const int kFile = memfd_create("fuzz", MFD_CLOEXEC);
  const std::string file = FileOf(input);
  PCHECK(ftruncate(kFile, 0) == 0);
  PCHECK(pwrite(kFile, file.data(), file.size(), 0) == std::ssize(file));

  const auto reader = SafetensorsReader::Open(absl::StrCat("/proc/self/fd/", kFile));
  if (!reader.ok()) {
    CHECK(absl::IsInvalidArgument(reader.status())) << reader.status();
    return false;
  }
  for (const auto& [name, entry] : reader->entries()) {
    CHECK(entry.offset >= 0 && entry.size_bytes >= 0 &&
          entry.size_bytes <= std::ssize(file) - entry.offset);
    const absl::StatusOr<Tensor> tensor = reader->Read(name);
    if (!tensor.ok()) {
      CHECK(absl::IsInvalidArgument(tensor.status())) << tensor.status();
      continue;
    }
    CHECK(tensor->shape() == entry.shape);
    CHECK(std::ranges::equal(
        tensor->bytes(), std::as_bytes(std::span(file)).subspan(entry.offset, entry.size_bytes)));
  }
  return true;
}

}  // namespace quantd::fuzz
