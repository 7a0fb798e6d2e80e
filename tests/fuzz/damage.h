#pragma once

#include <span>
#include <string>

#include "google/protobuf/message.h"
#include "tests/fuzz/choices.h"

namespace quantd::fuzz {

// Sets, changes, repeats or clears one field anywhere within `message`. It finds the fields by
// reflection, so a new one is covered unasked. Text is mostly drawn from `words`.
void Damage(google::protobuf::Message& message, std::span<const std::string> words,
            Choices& choices);

}  // namespace quantd::fuzz
