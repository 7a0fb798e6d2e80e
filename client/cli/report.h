// What quantize, convert and dequantize print when they are done.

#pragma once

#include <string>

#include "client/checkpoint/work.h"

namespace quantd::cli {

enum class Command { kQuantize, kConvert, kDequantize };

struct Summary {
  Command command;
  std::string source;
  std::string target;
  bool dry_run = false;
  double seconds = 0;
};

void PrintReport(const checkpoint::Work& work, const Summary& summary);
void PrintJsonReport(const checkpoint::Work& work, const Summary& summary);

}  // namespace quantd::cli
