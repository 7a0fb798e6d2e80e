#include "server/access/parse_size.h"

#include <CLI/ExtraValidators.hpp>

#include "absl/strings/numbers.h"

namespace quantd::access {

int64_t ParseSize(std::string text) {
  try {
    CLI::AsSizeValue(/*kb_is_1000=*/true)(text);
  } catch (const CLI::ValidationError&) {
    return -1;
  }
  int64_t bytes = 0;
  return absl::SimpleAtoi(text, &bytes) ? bytes : -1;
}

}  // namespace quantd::access
