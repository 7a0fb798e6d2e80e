// The rings of the local path, with both ends in this process.

#include "wire/local_link.h"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <future>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "quantd/v1/tensor.pb.h"
#include "tests/support/matchers.h"
#include "wire/packets.h"

namespace quantd::wire {
namespace {

using testing::FailUnlessOk;
using testing::Ok;

// Neither end spins, so a lost wake-up runs into the deadline.
class LocalLinkTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::string path = absl::StrCat(::testing::TempDir(), "quantd-link-", getpid());
    sockaddr_un address{.sun_family = AF_UNIX};
    path.copy(address.sun_path, sizeof(address.sun_path) - 1);
    const UniqueFd listener(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    ASSERT_EQ(bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)), 0);
    ASSERT_EQ(listen(listener.get(), 1), 0);
    auto connected = std::async([&] { return LocalLink::Connect(path, "", {}, deadline_); });
    daemon_ = std::make_unique<LocalLink>(UniqueFd(accept(listener.get(), nullptr, nullptr)),
                                          std::chrono::nanoseconds(0));
    std::filesystem::remove(path);
    FailUnlessOk(daemon_->Welcome(
        Ok(ReceivePacket(daemon_->socket(), deadline_)).text,
        [](std::string_view) { return absl::OkStatus(); }, "instance", deadline_));
    client_ = Ok(connected.get());
  }

  // Sends a frame with so many bytes of data for each size, without waiting for the reader.
  void ExpectAllArrive(const std::vector<size_t>& sizes) {
    const auto message_of = [&](size_t index) {
      v1::Tensor message;
      if (sizes[index] > 0) message.set_data(std::string(sizes[index], static_cast<char>(index)));
      return message;
    };
    auto sent = std::async([&] {
      absl::Status status;
      for (size_t i = 0; i < sizes.size() && status.ok(); ++i) {
        status = client_->Send(message_of(i), deadline_);
      }
      return status;
    });
    for (size_t i = 0; i < sizes.size(); ++i) {
      ASSERT_TRUE(Ok(daemon_->Receive(deadline_)) == message_of(i).SerializeAsString()) << i;
    }
    FailUnlessOk(sent.get());
  }

 private:
  const Deadline deadline_ = LocalLink::Clock::now() + std::chrono::minutes(1);
  std::unique_ptr<LocalLink> client_;
  std::unique_ptr<LocalLink> daemon_;
};

TEST_F(LocalLinkTest, FramesAroundTheSizeOfTheRingArriveWhole) {
  std::vector<size_t> sizes;
  for (size_t size = LocalLink::kRingBytes - 16; size < LocalLink::kRingBytes + 8; ++size) {
    sizes.insert(sizes.end(), {size, 1, 8192, 3 * size});
  }
  ExpectAllArrive(sizes);
}

TEST_F(LocalLinkTest, EmptyFramesGiveTheirRoomBack) {
  ExpectAllArrive(std::vector<size_t>(LocalLink::kRingBytes / 2));
}

}  // namespace
}  // namespace quantd::wire
