#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/checkpoint/names.h"
#include "client/cli/commands.h"
#include "client/cli/python.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Json;
using checkpoint::WithoutNumbers;

// A quantized layer or a plain tensor.
struct Item {
  std::string name;
  Shape shape;
  std::string type;  // The scheme of the one, the dtype of the other.
  std::string layout;
  int64_t size_bytes = 0;

  int64_t parameters() const { return ByteSize(DType::kUInt8, shape).value_or(0); }
};

struct Findings {
  std::vector<Item> items;
  std::vector<std::string> notes;
  std::set<std::string> layouts;
  int64_t parameters = 0;
  int64_t quantized_parameters = 0;
  int64_t size_bytes = 0;
};

absl::StatusOr<Findings> Examine(const Checkpoint& source, const std::string& from) {
  ABSL_ASSIGN_OR_RETURN(const checkpoint::Contents contents, Recognize(source, from));
  Findings findings{.notes = contents.notes};
  if (!contents.complete.ok()) findings.notes.emplace_back(contents.complete.message());
  for (const checkpoint::StoredLayer& layer : contents.layers) {
    Shape shape = {layer.form.n, layer.form.k};
    if (layer.experts > 0) shape.insert(shape.begin(), layer.experts);
    findings.items.push_back(
        {layer.name, shape, Describe(layer.form), layer.layout, layer.size_bytes});
    findings.layouts.insert(layer.layout);
    findings.quantized_parameters += findings.items.back().parameters();
  }
  for (const std::string& name : contents.plain) {
    const SafetensorsEntry& entry = source.entries().at(name);
    findings.items.push_back({name, entry.shape, entry.dtype() ? Name(*entry.dtype()) : entry.type,
                              "", entry.size_bytes});
  }
  for (const Item& item : findings.items) {
    findings.parameters += item.parameters();
    findings.size_bytes += item.size_bytes;
  }
  return findings;
}

// Items that differ only in the numbers in their names share a line.
Table ItemTable(const std::vector<Item>& items) {
  struct Line {
    Item item;
    int64_t count = 0;
  };
  std::vector<Line> lines;
  std::map<std::string, size_t> places;
  for (const Item& item : items) {
    const std::string key =
        absl::StrCat(WithoutNumbers(item.name), ShapeText(item.shape), item.type);
    const auto [place, is_new] = places.try_emplace(key, lines.size());
    if (is_new) lines.push_back({item});
    Line& line = lines[place->second];
    if (line.count++ == 0) continue;
    line.item.name = WithoutNumbers(item.name);
    line.item.size_bytes += item.size_bytes;
  }
  Table table({"NAME", ">COUNT", "SHAPE", "TYPE", ">SIZE"});
  for (const auto& [item, count] : lines) {
    table.Add({item.name, absl::StrCat(count), ShapeText(item.shape), item.type,
               ByteText(item.size_bytes)});
  }
  return table;
}

void PrintText(const Checkpoint& source, const Findings& findings) {
  const checkpoint::Architecture& architecture = source.architecture();
  const std::string_view family = architecture.family();
  std::cout << absl::StrFormat(
      "Model:      %s (%s)\nFiles:      %s, %s\nParameters: %d, %.1f%% of them quantized\n"
      "Layout:     %s\n\n",
      architecture.model_type().empty() ? "no model_type" : Printable(architecture.model_type()),
      family.empty() ? "unknown family" : absl::StrCat(family, " family"),
      CountText(source.shards().size(), "shard"), ByteText(findings.size_bytes),
      findings.parameters,
      100.0 * findings.quantized_parameters / std::max<int64_t>(findings.parameters, 1),
      findings.layouts.empty() ? "not quantized" : absl::StrJoin(findings.layouts, ", "));
  std::cout << ItemTable(findings.items);
  for (const std::string& note : findings.notes) std::cout << "Note: " << Printable(note) << ".\n";
}

void PrintJson(const Checkpoint& source, const Findings& findings) {
  const checkpoint::Architecture& architecture = source.architecture();
  Json json = {{"model_type", architecture.model_type()},
               {"family", architecture.family()},
               {"shards", source.shards().size()},
               {"bytes", findings.size_bytes},
               {"parameters", findings.parameters},
               {"quantized_parameters", findings.quantized_parameters},
               {"layouts", findings.layouts},
               {"notes", findings.notes},
               {"tensors", Json::array()}};
  for (const Item& item : findings.items) {
    Json& one = json["tensors"].emplace_back(
        Json{{"name", item.name}, {"shape", item.shape}, {"bytes", item.size_bytes}});
    one[item.layout.empty() ? "dtype" : "scheme"] = item.type;
    if (!item.layout.empty()) one["layout"] = item.layout;
  }
  std::cout << checkpoint::JsonText(json);
}

}  // namespace

absl::Status Inspect(const InspectArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Checkpoint source, OpenSource(arguments.source));
  ABSL_ASSIGN_OR_RETURN(const Findings findings, Examine(source, arguments.from));
  arguments.json ? PrintJson(source, findings) : PrintText(source, findings);
  return absl::OkStatus();
}

}  // namespace quantd::cli
