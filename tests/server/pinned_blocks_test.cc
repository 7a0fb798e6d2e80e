#include "server/engine/pinned_blocks.h"

#include <gtest/gtest.h>

#include <vector>

#include "server/engine/buffer_table.h"
#include "tests/support/matchers.h"

namespace quantd::engine {
namespace {

constexpr PinnedBlocks::Sizes kSizes = PinnedBlocks::kBands;
constexpr int64_t kBlock = kSizes.block_bytes;

std::optional<Tensor> Take(PinnedBlocks& blocks, int64_t bytes) {
  return blocks.Place(DType::kUInt8, {bytes});
}

TEST(PinnedBlocksTest, AreBoundedAndReusedAndUnpinnedAtTheEnd) {
  int pinned = 0;
  {
    PinnedBlocks blocks(
        [&](std::span<std::byte> /*memory*/) {
          ++pinned;
          return std::shared_ptr<const void>(&pinned, [&](const void* /*own*/) { --pinned; });
        },
        kSizes);
    EXPECT_FALSE(Take(blocks, kBlock + 1) || Take(blocks, 100));
    for (int round = 0; round < 2; ++round) {
      std::vector<Tensor> taken;
      while (const std::optional<Tensor> block = Take(blocks, kBlock / 2)) taken.push_back(*block);
      EXPECT_EQ(taken.size(), kSizes.most_blocks);
      EXPECT_EQ(pinned, kSizes.most_blocks);
    }
  }
  EXPECT_EQ(pinned, 0);
}

TEST(PinnedBlocksTest, AreNotTriedAgainWherePinningFails) {
  int tries = 0;
  PinnedBlocks blocks(
      [&](std::span<std::byte> /*memory*/) {
        ++tries;
        return nullptr;
      },
      kSizes);
  EXPECT_FALSE(Take(blocks, kBlock) || Take(blocks, kBlock));
  EXPECT_EQ(tries, 1);
}

TEST(PinnedBlocksTest, ABufferDoesNotShowWhatItsBlockHeldBefore) {
  BufferTable table(4 * kBlock, std::chrono::minutes(1));
  table.UsePinnedBlocks([](std::span<std::byte> /*memory*/) { return std::make_shared<int>(); });
  std::vector<const void*> addresses;
  for (const int64_t written : {100, 10}) {
    NewBuffers buffers(table);
    const auto buffer = testing::Ok(table.Find(testing::Ok(buffers.AddScratch(kBlock))));
    ASSERT_EQ(buffer->Write(0, std::vector<std::byte>(written)), absl::OkStatus());
    addresses.push_back(testing::Ok(buffer->View(0, DType::kUInt8, {written})).data());
    EXPECT_TRUE(testing::Fails(buffer->View(0, DType::kUInt8, {written + 1}).status(),
                               absl::StatusCode::kFailedPrecondition));
  }
  EXPECT_EQ(addresses[0], addresses[1]);
}

}  // namespace
}  // namespace quantd::engine
