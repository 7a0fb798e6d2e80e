#include "tests/fuzz/damage.h"

#include <cmath>
#include <limits>
#include <vector>

#include "google/protobuf/descriptor.h"

namespace quantd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// `message` and all that are set within it.
void Collect(Message& message, std::vector<Message*>& found) {
  found.push_back(&message);
  const Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      Collect(*access.MutableMessage(&message, field), found);
      continue;
    }
    for (int i = 0; i < access.FieldSize(message, field); ++i) {
      Collect(*access.MutableRepeatedMessage(&message, field, i), found);
    }
  }
}

float AnyFloat(Choices& choices) {
  using Limits = std::numeric_limits<float>;
  if (choices.OneIn(2)) return std::ldexp(choices.Byte() - 128.0F, choices.Byte() - 140);
  return choices.Of({0.0F, 0.5F, 1.0F, -1.0F, 65520.0F, Limits::max(), Limits::denorm_min(),
                     Limits::infinity(), Limits::quiet_NaN()});
}

std::string ChangedBytes(std::string bytes, Choices& choices) {
  if (choices.OneIn(4))
    bytes.resize(static_cast<uint64_t>(choices.Near(std::ssize(bytes))) % 65537);
  choices.Scribble(std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string AnyText(std::span<const std::string> words, Choices& choices) {
  if (!choices.OneIn(8)) return choices.From(words);
  std::string text;
  const std::string_view piece =
      choices.Of<std::string_view>({"a", "é", "../", "%s", "\n", std::string_view("\0", 1)});
  for (int i = choices.Of({1, 63, 200, 5000}); i > 0; --i) text += piece;
  return text;
}

// Replaces the value of a field, or of one of its elements, with change(value).
template <typename T, typename Change>
void Update(Message& message, const FieldDescriptor* field, Choices& choices,
            T (Reflection::*get)(const Message&, const FieldDescriptor*) const,
            void (Reflection::*set)(Message*, const FieldDescriptor*, T) const,
            const Change& change) {
  const Reflection& access = *message.GetReflection();
  if (!field->is_repeated()) {
    (access.*set)(&message, field, static_cast<T>(change((access.*get)(message, field))));
    return;
  }
  const auto elements = access.GetMutableRepeatedFieldRef<T>(&message, field);
  if (elements.empty() || choices.OneIn(4)) elements.Add(T{});
  const int index = static_cast<int>(choices.Below(elements.size()));
  elements.Set(index, static_cast<T>(change(elements.Get(index))));
}

// Sets the field to a message of its type from elsewhere in the request, or to an empty one.
void Graft(Message& message, const FieldDescriptor* field, std::vector<Message*> donors,
           Choices& choices) {
  std::erase_if(donors, [&](Message* m) { return m->GetDescriptor() != field->message_type(); });
  std::string bytes;
  if (!donors.empty() && !choices.OneIn(4)) bytes = choices.From(donors)->SerializeAsString();
  const Reflection& access = *message.GetReflection();
  Message* target = field->is_repeated() ? access.AddMessage(&message, field)
                                         : access.MutableMessage(&message, field);
  (void)target->ParseFromString(bytes);
}

}  // namespace

void Damage(Message& message, std::span<const std::string> words, Choices& choices) {
  std::vector<Message*> all;
  Collect(message, all);
  Message& target = *choices.From(all);
  const auto& type = *target.GetDescriptor();
  if (type.field_count() == 0) return;
  const FieldDescriptor* field = type.field(static_cast<int>(choices.Below(type.field_count())));
  const Reflection& access = *target.GetReflection();
  if (choices.OneIn(8)) {
    if (!field->is_repeated()) return access.ClearField(&target, field);
    if (access.FieldSize(target, field) > 0) access.RemoveLast(&target, field);
    return;
  }

  const auto update = [&](auto get, auto set, const auto& change) {
    Update(target, field, choices, get, set, change);
  };
  const auto near = [&](auto value) { return choices.Near(static_cast<int64_t>(value)); };
  const auto any_float = [&](auto /*value*/) { return AnyFloat(choices); };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return update(&Reflection::GetInt32, &Reflection::SetInt32, near);
    case FieldDescriptor::CPPTYPE_INT64:
      return update(&Reflection::GetInt64, &Reflection::SetInt64, near);
    case FieldDescriptor::CPPTYPE_UINT32:
      return update(&Reflection::GetUInt32, &Reflection::SetUInt32, near);
    case FieldDescriptor::CPPTYPE_UINT64:
      return update(&Reflection::GetUInt64, &Reflection::SetUInt64, near);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return update(&Reflection::GetFloat, &Reflection::SetFloat, any_float);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return update(&Reflection::GetDouble, &Reflection::SetDouble, any_float);
    case FieldDescriptor::CPPTYPE_BOOL:
      return update(&Reflection::GetBool, &Reflection::SetBool, [](bool value) { return !value; });
    case FieldDescriptor::CPPTYPE_ENUM:
      return update(&Reflection::GetEnumValue, &Reflection::SetEnumValue, [&](int /*value*/) {
        return static_cast<int>(choices.Below(field->enum_type()->value_count() + 2)) - 1;
      });
    case FieldDescriptor::CPPTYPE_STRING:
      return Update<std::string>(target, field, choices, &Reflection::GetString,
                                 &Reflection::SetString, [&](const std::string& value) {
                                   return field->type() == FieldDescriptor::TYPE_BYTES
                                              ? ChangedBytes(value, choices)
                                              : AnyText(words, choices);
                                 });
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return Graft(target, field, all, choices);
  }
}

}  // namespace quantd::fuzz
