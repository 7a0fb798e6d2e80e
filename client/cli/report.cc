#include "client/cli/report.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/checkpoint/names.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"

namespace quantd::cli {
namespace {

using checkpoint::Json;
using checkpoint::Row;
using checkpoint::Work;

struct Words {
  const char* verb;
  const char* past;
};
constexpr Words kWords[] = {
    {"quantize", "Quantized"}, {"convert", "Converted"}, {"dequantize", "Dequantized"}};

struct Totals {
  explicit Totals(const Work& work) {
    for (const Row& row : work.rows) {
      bytes_before += row.bytes_before;
      bytes_after += row.bytes_after;
      changed_bytes += row.form ? row.bytes_before : 0;
      ++(row.form ? changed : kept);
      dropped += row.loss ? row.loss->dropped_nonzeros : 0;
    }
  }
  double share() const { return static_cast<double>(changed_bytes) / bytes_before; }

  size_t changed = 0;
  size_t kept = 0;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  int64_t changed_bytes = 0;
  int64_t dropped = 0;
};

// Tensors that differ only in the numbers in their names share a row, which has the sum of their
// sizes and the largest of their errors. Calibrated layers stay apart, so that the worst show.
std::vector<Row> MergeAlike(const Work& work) {
  std::vector<Row> merged;
  std::map<std::string, size_t> places;
  for (const Row& row : work.rows) {
    const std::string name = row.output_error ? row.name : checkpoint::WithoutNumbers(row.name);
    const std::string kind = row.form ? Describe(*row.form) : row.reason_to_keep;
    const auto [place, is_new] =
        places.try_emplace(absl::StrCat(name, ShapeText(row.shape), kind), merged.size());
    if (is_new) {
      merged.push_back(row);
      continue;
    }
    Row& all = merged[place->second];
    all.name = name;
    all.bytes_before += row.bytes_before;
    all.bytes_after += row.bytes_after;
    if (!all.loss || !row.loss) continue;
    all.loss->relative_rms_error =
        std::max(all.loss->relative_rms_error, row.loss->relative_rms_error);
    all.loss->max_abs_error = std::max(all.loss->max_abs_error, row.loss->max_abs_error);
  }
  return merged;
}

void PrintTables(const Work& work, const Summary& summary) {
  std::vector<std::string> titles = {
      summary.dry_run
          ? "TO " + absl::AsciiStrToUpper(kWords[static_cast<int>(summary.command)].verb)
          : absl::AsciiStrToUpper(kWords[static_cast<int>(summary.command)].past),
      "SHAPE", "SCHEME", ">BEFORE"};
  if (!summary.dry_run) titles.emplace_back(">AFTER");
  if (!summary.dry_run && summary.command == Command::kQuantize) {
    titles.insert(titles.end(), {">RMS ERROR", ">MAX ERROR"});
  }
  if (work.calibrated) titles.emplace_back(">OUTPUT ERROR");
  Table changed(titles);
  Table kept({"LEFT ALONE", "SHAPE", ">SIZE", "WHY"});
  // The worst come last, where they are seen.
  std::vector<Row> rows = MergeAlike(work);
  std::ranges::stable_sort(rows, {}, [](const Row& row) { return row.output_error; });
  for (const Row& row : rows) {
    if (!row.form) {
      kept.Add({row.name, ShapeText(row.shape), ByteText(row.bytes_before), row.reason_to_keep});
      continue;
    }
    const client::QuantizeLoss loss = row.loss.value_or(client::QuantizeLoss{});
    changed.Add({row.name, ShapeText(row.shape), Describe(*row.form), ByteText(row.bytes_before),
                 ByteText(row.bytes_after),
                 absl::StrFormat("%.2f%%", 100 * loss.relative_rms_error),
                 absl::StrFormat("%.2g", loss.max_abs_error),
                 row.output_error ? absl::StrFormat("%.2f%%", 100 * *row.output_error) : ""});
  }
  if (!kept.empty()) std::cout << kept << '\n';
  std::cout << changed << '\n';
}

// Most notes on a tensor recur on all, with other numbers; each kind is printed once.
void PrintNotes(const Work& work) {
  for (const std::string& note : work.notes) std::cout << "Note: " << Printable(note) << ".\n";
  struct Kind {
    std::string example;
    int count = 0;
  };
  std::map<std::string, Kind> kinds;
  for (const Row& row : work.rows) {
    for (const std::string& note : row.notes) {
      std::string words = note;
      std::erase_if(words, [](char c) { return !absl::ascii_isalpha(c) || c == 'e'; });
      Kind& kind = kinds[words];
      if (kind.count++ == 0) kind.example = Printable(row.name + ": " + note);
    }
  }
  for (const auto& [words, kind] : kinds) {
    std::cout << "Note: " << kind.example
              << (kind.count > 1 ? absl::StrFormat(" (and so for %d more)", kind.count - 1) : "")
              << ".\n";
  }
}

void PrintVerdicts(const Work& work) {
  using enum checkpoint::Outcome;
  std::vector<std::string> loaders;
  for (const checkpoint::Verdict& verdict : work.verdicts) {
    const std::string title = Title(verdict.loader);
    const std::string why = Printable(verdict.why);
    if (verdict.outcome == kLoads) {
      loaders.push_back(title);
    } else if (verdict.outcome == kUnknown) {
      std::cout << absl::StrFormat("Whether %s loads it is not known: %s.\n", title, why);
    } else {
      std::cout << absl::StrFormat("%s %s it: %s.\n", title, Name(verdict.outcome), why);
    }
  }
  if (!loaders.empty()) std::cout << "It loads in " << absl::StrJoin(loaders, ", ") << ".\n";
}

void PrintCalibrated(const checkpoint::Calibrated& calibrated) {
  std::cout << "Calibrated on " << CountText(calibrated.tokens, "token")
            << absl::StrFormat(", at %.2f bits a weight.", calibrated.bits);
  if (calibrated.divergence) {
    std::cout << absl::StrFormat(" On %d others the KL divergence is %.4f.",
                                 calibrated.kept_back_tokens, *calibrated.divergence);
  }
  if (calibrated.resumed_layers > 0) {
    std::cout << " An earlier run had finished " << CountText(calibrated.resumed_layers, "layer")
              << '.';
  }
  std::cout << '\n';
}

Json CalibratedJson(const checkpoint::Calibrated& calibrated) {
  return {{"tokens", calibrated.tokens},
          {"bits_per_weight", calibrated.bits},
          {"resumed_layers", calibrated.resumed_layers},
          {"kept_back_tokens", calibrated.kept_back_tokens},
          {"kl_divergence", calibrated.divergence ? Json(*calibrated.divergence) : Json()}};
}

Json RowJson(const Row& row, bool dry_run) {
  Json json = {{"name", row.name}, {"shape", row.shape}, {"bytes_before", row.bytes_before}};
  if (!dry_run) json["bytes_after"] = row.bytes_after;
  if (row.form) {
    json["scheme"] = Describe(*row.form);
  } else {
    json["left_alone"] = row.reason_to_keep;
  }
  if (row.loss) {
    json["relative_rms_error"] = row.loss->relative_rms_error;
    json["max_abs_error"] = row.loss->max_abs_error;
    json["dropped_nonzeros"] = row.loss->dropped_nonzeros;
  }
  if (row.output_error) json["output_error"] = *row.output_error;
  if (!row.notes.empty()) json["notes"] = row.notes;
  return json;
}

}  // namespace

void PrintReport(const Work& work, const Summary& summary) {
  PrintTables(work, summary);
  PrintNotes(work);
  if (work.calibrated) PrintCalibrated(*work.calibrated);
  PrintVerdicts(work);
  const Totals totals(work);
  if (totals.dropped > 0) {
    std::cout << "Pruned " << CountText(totals.dropped, "non-zero weight") << ".\n";
  }
  if (!work.replaced.empty()) {
    std::cout << (summary.dry_run ? "Would replace " : "Replaced ")
              << Printable(absl::StrJoin(work.replaced, ", ")) << ".\n";
  }
  const Words& words = kWords[static_cast<int>(summary.command)];
  const std::string amount = absl::StrFormat(
      "%s, %.1f%% of the bytes", CountText(totals.changed, "tensor"), 100 * totals.share());
  const std::string place =
      Printable(summary.target) + (work.layout.empty() ? "" : " in the layout " + work.layout);
  if (summary.dry_run) {
    std::cout << absl::StrFormat("Would %s %s, leave %d alone, and write %s.\n", words.verb, amount,
                                 totals.kept, place);
    return;
  }
  std::cout << absl::StrFormat("%s %s, and left %d alone.\nWrote %s: %s -> %s, in %s.\n",
                               words.past, amount, totals.kept, place,
                               ByteText(totals.bytes_before), ByteText(totals.bytes_after),
                               TimeText(summary.seconds));
}

void PrintJsonReport(const Work& work, const Summary& summary) {
  const Totals totals(work);
  Json json = {{"command", kWords[static_cast<int>(summary.command)].verb},
               {"source", summary.source},
               {"target", summary.target},
               {"layout", work.layout.empty() ? Json() : Json(work.layout)},
               {"dry_run", summary.dry_run},
               {"seconds", summary.seconds},
               {"bytes_before", totals.bytes_before},
               {"bytes_after", summary.dry_run ? Json() : Json(totals.bytes_after)},
               {"share_changed", totals.share()},
               {"replaced", work.replaced},
               {"notes", work.notes}};
  for (const checkpoint::Verdict& verdict : work.verdicts) {
    Json& one = json["loaders"][Name(verdict.loader)];
    one = {{"version", checkpoint::LoaderVersion(Name(verdict.loader))},
           {"outcome", Name(verdict.outcome)}};
    if (!verdict.why.empty()) one["why"] = verdict.why;
  }
  if (work.calibrated) json["calibration"] = CalibratedJson(*work.calibrated);
  Json& tensors = json["tensors"];
  for (const Row& row : work.rows) tensors.push_back(RowJson(row, summary.dry_run));
  std::cout << checkpoint::JsonText(json);
}

}  // namespace quantd::cli
