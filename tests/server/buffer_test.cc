#include <gtest/gtest.h>

#include <algorithm>
#include <bitset>
#include <chrono>
#include <limits>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "server/engine/buffer_table.h"
#include "server/store/weight.h"
#include "tests/support/matchers.h"

namespace quantd::engine {
namespace {

using enum absl::StatusCode;
using testing::Fails;
using testing::Ok;
using testing::Refused;

constexpr uint64_t kCapacity = 1 << 20;
constexpr uint64_t kMaxOffset = std::numeric_limits<uint64_t>::max();

std::string Create(BufferTable& table, uint64_t size) {
  NewBuffers buffers(table);
  const std::string id = Ok(buffers.AddScratch(size));
  buffers.Keep();
  return id;
}

class BufferTest : public ::testing::Test {
 protected:
  absl::Status Write(uint64_t offset, size_t size, uint8_t value = 1) {
    return Ok(table.Find(id))->Write(offset, std::vector(size, std::byte{value}));
  }
  absl::StatusOr<Tensor> View(uint64_t offset, int64_t size) {
    return Ok(table.Find(id))->View(offset, DType::kUInt8, {size});
  }

  BufferTable table{kCapacity, std::chrono::hours(1)};
  const std::string id = Create(table, 4096);
};

TEST(RangeSetTest, AgreesWithABitForEachByte) {
  constexpr size_t kSize = 200;
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    RangeSet set;
    std::bitset<kSize + 1> model;
    for (int step = 0; step < 30; ++step) {
      const uint64_t begin = random() % kSize;
      const uint64_t end = std::min(begin + random() % 12, kSize);
      set.Add({begin, end});
      for (uint64_t i = begin; i < end; ++i) model[i] = true;
      ASSERT_EQ(set.range_count(), (model & ~(model << 1)).count());
      for (uint64_t i = kSize, missing = kSize; i-- > 0;) {
        if (!model[i]) missing = i;
        ASSERT_EQ(set.FirstMissing(i), missing);
      }
    }
  }
}

TEST_F(BufferTest, IdsAreDistinctAndHold128Bits) {
  std::set<std::string> ids;
  for (int i = 0; i < 100; ++i) ids.insert(Create(table, 1));
  EXPECT_EQ(ids.size(), 100);
  EXPECT_TRUE(std::ranges::all_of(ids, store::IsId));
  EXPECT_EQ(id.size(), 128 / 4);
}

TEST_F(BufferTest, RangesPastTheEndAreRefusedEvenIfTheSumWraps) {
  EXPECT_TRUE(Refused(Write(4090, 16), {"offset is 4090", "4096"}));
  EXPECT_TRUE(Refused(Write(kMaxOffset - 7, 16), {"18446744073709551608"}));
  EXPECT_TRUE(Write(0, 4096).ok());
  EXPECT_TRUE(Refused(View(4090, 16).status(), {"offset is 4090"}));
  EXPECT_TRUE(Refused(View(kMaxOffset - 7, 16).status(), {"offset"}));
  EXPECT_EQ(Ok(View(4080, 16)).size(), 16);
}

TEST_F(BufferTest, ARangeWithAnUnwrittenByteCannotBeUsed) {
  ASSERT_TRUE(Write(101, 99).ok());
  ASSERT_TRUE(Write(0, 100).ok());
  EXPECT_TRUE(Fails(View(0, 200).status(), kFailedPrecondition, {"byte 100"}));
  ASSERT_TRUE(Write(100, 1, 7).ok());
  EXPECT_EQ(Ok(View(0, 200)).data<uint8_t>()[100], 7);
  EXPECT_TRUE(Fails(View(0, 201).status(), kFailedPrecondition, {"byte 200"}));
}

TEST_F(BufferTest, ARangeInUseCannotChangeButItsNeighboursCan) {
  ASSERT_TRUE(Write(0, 4096).ok());
  {
    const Tensor view = Ok(View(100, 100));
    EXPECT_TRUE(Fails(Write(199, 2, 9), kFailedPrecondition, {"running call"}));
    EXPECT_TRUE(Write(0, 100).ok());
    EXPECT_TRUE(Write(200, 100).ok());
    EXPECT_EQ(view.data<uint8_t>()[99], 1);
  }
  EXPECT_TRUE(Write(199, 2).ok());
}

TEST_F(BufferTest, AViewNeverShowsAWriteHalfDone) {
  ASSERT_TRUE(Write(0, 4096, 0).ok());
  const std::jthread writer([&](const std::stop_token& stop) {
    for (uint8_t value = 0; !stop.stop_requested(); ++value) Write(0, 4096, value).IgnoreError();
  });
  for (int i = 0; i < 300; ++i) {
    const Tensor view = Ok(View(0, 4096));
    ASSERT_EQ(std::ranges::count(view.bytes(), view.bytes().front()), 4096);
  }
}

TEST_F(BufferTest, DeleteDuringUseFreesTheIdAtOnceAndTheMemoryAfterwards) {
  ASSERT_TRUE(Write(0, 4096, 5).ok());
  {
    const Tensor view = Ok(View(0, 4096));
    table.Delete(id);
    EXPECT_TRUE(Fails(table.Find(id).status(), kAborted, {id, "quantd-route"}));
    EXPECT_EQ(view.data<uint8_t>()[4095], 5);
    EXPECT_EQ(table.used_bytes(), 4096);
  }
  EXPECT_EQ(table.used_bytes(), 0);
}

TEST_F(BufferTest, ScatteredWritesAreBoundedAndGapsCanStillBeFilled) {
  uint64_t offset = 0;
  while (offset < 4096 && Write(offset, 1).ok()) offset += 2;
  EXPECT_TRUE(Fails(Write(offset, 1), kResourceExhausted, {"fill the gaps"}));
  EXPECT_TRUE(Write(1, 1).ok());
  EXPECT_TRUE(Write(offset, 1).ok());
}

TEST_F(BufferTest, TheBudgetHoldsToTheByte) {
  NewBuffers buffers(table);
  const uint64_t free = kCapacity - 4096;
  EXPECT_TRUE(Fails(buffers.AddScratch(free + 1).status(), kResourceExhausted,
                    {"size_bytes", "--max-buffer-bytes"}));
  EXPECT_TRUE(Fails(buffers.AddScratch(kMaxOffset).status(), kResourceExhausted));
  EXPECT_TRUE(Refused(buffers.AddScratch(0).status(), {"size_bytes is 0"}));
  EXPECT_TRUE(buffers.AddScratch(free).ok());
}

TEST_F(BufferTest, UseRenewsTheLease) {
  const std::string idle = Create(table, 1);
  const Clock::time_point before_use = Clock::now();
  while (Clock::now() == before_use) continue;
  ASSERT_TRUE(Write(0, 1).ok());
  table.DeleteIdleSince(before_use);
  EXPECT_TRUE(table.Find(id).ok());
  EXPECT_TRUE(Fails(table.Find(idle).status(), kAborted));
}

TEST_F(BufferTest, ABufferInUseOutlivesItsLease) {
  ASSERT_TRUE(Write(0, 1).ok());
  const Tensor view = Ok(View(0, 1));
  table.DeleteIdleSince(Clock::time_point::max());
  EXPECT_EQ(table.count(), 1);
}

TEST(BufferTableTest, ForgottenBuffersAreSweptUnasked) {
  BufferTable table(kCapacity, std::chrono::milliseconds(1));
  const std::string id = Create(table, 100);
  for (int i = 0; i < 60'000 && table.used_bytes() > 0; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_TRUE(Fails(table.Find(id).status(), kAborted, {"lease"}));
}

TEST(BufferTableTest, AResultBecomesAReadOnlyBufferThatCopiesOnlyWhatMayBeASliceOfABatch) {
  BufferTable table(4 * kMostSharedBytes, std::chrono::hours(1));
  NewBuffers buffers(table);
  for (const int64_t size : {kMostSharedBytes, kMostSharedBytes + 1}) {
    const Tensor result = Ok(Tensor::Zeros(DType::kUInt8, {size}));
    const auto buffer = Ok(table.Find(Ok(buffers.AddResult(result))));
    EXPECT_EQ(Ok(buffer->View(0, DType::kUInt8, {8})).data() == result.data(),
              size > kMostSharedBytes);
    EXPECT_TRUE(Fails(buffer->Write(0, result.bytes()), kFailedPrecondition, {"read-only"}));
  }
}

TEST_F(BufferTest, RoomSetAsideIsTakenFromOthersAndServesTheResult) {
  NewBuffers first(table);
  ASSERT_TRUE(first.ReserveResults(kCapacity - 4096).ok());
  EXPECT_TRUE(Fails(NewBuffers(table).AddScratch(1).status(), kResourceExhausted));
  EXPECT_TRUE(first.AddResult(Ok(Tensor::Zeros(DType::kUInt8, {kCapacity - 4096}))).ok());
  EXPECT_EQ(table.used_bytes(), kCapacity);
}

TEST_F(BufferTest, AReplyThatIsNotKeptLeavesNothing) {
  {
    NewBuffers buffers(table);
    ASSERT_TRUE(buffers.ReserveResults(1000).ok());
    Ok(buffers.AddResult(Ok(Tensor::Zeros(DType::kUInt8, {100}))));
    Ok(buffers.AddScratch(100));
  }
  EXPECT_EQ(table.count(), 1);
  EXPECT_EQ(table.used_bytes(), 4096);
}

}  // namespace
}  // namespace quantd::engine
