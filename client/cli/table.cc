#include "client/cli/table.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace quantd::cli {
namespace {

// In characters.
size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // U+0080 to U+009F
      absl::StrAppendFormat(&result, "\\u%04x", next);
      ++i;
    } else if (absl::ascii_iscntrl(byte)) {
      absl::StrAppendFormat(&result, "\\x%02x", byte);
    } else {
      result.append(byte == '\\' ? 2 : 1, text[i]);
    }
  }
  return result;
}

std::string TimeText(double seconds) {
  if (seconds < 999e-6) return absl::StrFormat("%.3g us", seconds * 1e6);
  if (seconds < 0.999) return absl::StrFormat("%.3g ms", seconds * 1e3);
  return absl::StrFormat("%.1f s", seconds);
}

std::string CountText(size_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

Table::Table(std::vector<std::string> titles) {
  for (std::string& title : titles) {
    aligns_right_.push_back(title.starts_with('>'));
    if (aligns_right_.back()) title.erase(0, 1);
  }
  rows_.push_back(std::move(titles));
}

void Table::Add(const std::vector<std::string>& cells) {
  std::vector<std::string>& row = rows_.emplace_back(cells.size());
  std::ranges::transform(cells, row.begin(), Printable);
  row.resize(aligns_right_.size());
}

std::ostream& operator<<(std::ostream& out, const Table& table) {
  std::vector<size_t> widths(table.aligns_right_.size());
  for (const std::vector<std::string>& row : table.rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  for (const std::vector<std::string>& row : table.rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - Width(row[i]), ' ');
      absl::StrAppend(&line, table.aligns_right_[i] ? padding + row[i] : row[i] + padding, "  ");
    }
    out << absl::StripTrailingAsciiWhitespace(line) << '\n';
  }
  return out;
}

}  // namespace quantd::cli
