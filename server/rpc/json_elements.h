// Converts the elements of large tensors to and from JSON. Protobuf's converter takes many times as
// long over them, so it gets the message with a short random marker in the place of each.

#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/cord.h"
#include "google/protobuf/descriptor.h"

namespace quantd::rpc {

// Takes the long `floats` and `data` out of a request in JSON. Any that is not plainly well-formed
// stays, for protobuf to judge.
class RequestElements {
 public:
  explicit RequestElements(std::string_view json);

  // Empty if nothing was taken out.
  const std::string& rest() const { return rest_; }
  // Puts the elements into the serialized form of rest(). Nothing if some belonged to no tensor.
  std::optional<absl::Cord> Restore(std::string_view bytes,
                                    const google::protobuf::Descriptor& type);

 private:
  std::string rest_;
  std::map<std::string, absl::Cord, std::less<>> fields_;  // Serialized, by their markers.
};

// Takes the long `floats` and `data` out of a serialized reply, which must outlive this.
class ReplyElements {
 public:
  ReplyElements(std::string_view bytes, const google::protobuf::Descriptor& type);

  const std::string& rest() const { return rest_; }
  // Puts the elements into the JSON form of rest().
  std::string Restore(std::string_view json) const;

 private:
  struct Elements {
    bool are_floats;
    std::string_view bytes;
  };

  std::string rest_;
  std::map<std::string, Elements, std::less<>> elements_;  // By their markers, in Base64.
};

}  // namespace quantd::rpc
