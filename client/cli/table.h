// Text for a terminal.

#pragma once

#include <ostream>
#include <string>
#include <string_view>
#include <vector>

namespace quantd::cli {

// UTF-8 `text` with escapes for backslashes and for what could move the cursor or start a line.
std::string Printable(std::string_view text);

// Such as "14.2 us" or "1.5 s".
std::string TimeText(double seconds);

// Such as "1 tensor" or "3 tensors".
std::string CountText(size_t count, std::string_view noun);

// Columns of text under a line of titles. A title that starts with '>' aligns its column right.
class Table {
 public:
  explicit Table(std::vector<std::string> titles);

  // The cells may hold any text.
  void Add(const std::vector<std::string>& cells);
  bool empty() const { return rows_.size() == 1; }

  friend std::ostream& operator<<(std::ostream& out, const Table& table);

 private:
  std::vector<bool> aligns_right_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace quantd::cli
