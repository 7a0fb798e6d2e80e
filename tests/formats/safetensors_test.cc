#include "formats/safetensors.h"

#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "tests/formats/samples.h"

namespace quantd::testing {
namespace {

namespace fs = std::filesystem;
using enum DType;
using absl::StatusCode;

std::string FileOf(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 'x');
}

std::string Entry(const std::string& type, const std::string& shape, const std::string& offsets) {
  return R"({"dtype":")" + type + R"(","shape":[)" + shape + R"(],"data_offsets":[)" + offsets +
         "]}";
}

std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class SafetensorsTest : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(directory_.data()), nullptr); }
  void TearDown() override { fs::remove_all(directory_); }

  std::string Path(const std::string& name = "model.safetensors") const {
    return directory_ + "/" + name;
  }
  int64_t FileCount() const { return std::distance(fs::directory_iterator(directory_), {}); }

  absl::StatusOr<SafetensorsReader> OpenBytes(const std::string& bytes) const {
    std::ofstream(Path(), std::ios::binary) << bytes;
    return SafetensorsReader::Open(Path());
  }

  std::string directory_ = ::testing::TempDir() + "quantd-XXXXXX";
};

TEST_F(SafetensorsTest, WhatIsWrittenIsReadBackAlignedAndInAnyOrderTheSameBytes) {
  std::vector<std::pair<std::string, Tensor>> tensors = {
      {"a \"é\"\n", Filled<uint8_t>(kUInt8, {(1 << 20) + 3}, {1, 2, 3})},
      {"empty", Floats(kBFloat16, {0, 4}, {})},
      {"half", Floats(kFloat16, {1, 3}, {1, 2, 3})},
      {"scalar", Filled<int64_t>(kInt64, {}, {-7})}};
  const SafetensorsMetadata metadata = {{"format", "pt"}};
  for (const char* file : {"1", "2"}) {
    SafetensorsWriter writer = Ok(SafetensorsWriter::Create(Path(file), metadata));
    for (const auto& [name, tensor] : tensors) FailUnlessOk(writer.Add(name, tensor));
    FailUnlessOk(writer.Commit());
    std::ranges::reverse(tensors);
  }
  EXPECT_TRUE(Contents(Path("1")) == Contents(Path("2")));
  EXPECT_EQ(FileCount(), 2);
  const SafetensorsReader reader = Ok(SafetensorsReader::Open(Path("1")));
  EXPECT_EQ(reader.metadata(), metadata);
  for (const auto& [name, tensor] : tensors) {
    EXPECT_TRUE(SameTensor(Ok(reader.Read(name)), tensor));
    EXPECT_EQ(reader.entries().at(name).offset % SizeOf(tensor.dtype()), 0);
  }
  EXPECT_TRUE(Fails(reader.Read("b").status(), StatusCode::kNotFound, {"\"b\""}));
}

TEST_F(SafetensorsTest, TypesThatWeLackPassThroughEvenOntoTheirOwnFile) {
  const SafetensorsReader reader =
      Ok(OpenBytes(FileOf(R"({"__metadata__":null,"a":)" + Entry("F4", "2,3", "0,3") + "} ", 3)));
  EXPECT_TRUE(Refused(reader.Read("a").status(), {"F4"}));
  SafetensorsWriter writer = Ok(SafetensorsWriter::Create(Path()));
  FailUnlessOk(writer.Copy(reader, "a"));
  FailUnlessOk(writer.Commit());
  const SafetensorsEntry entry = Ok(SafetensorsReader::Open(Path())).entries().at("a");
  EXPECT_EQ(entry.type, "F4");
  EXPECT_EQ(entry.shape, (Shape{2, 3}));
  EXPECT_EQ(Contents(Path()).substr(entry.offset), "xxx");
}

TEST_F(SafetensorsTest, WriteThatFailsLeavesTheOldFileAndNothingElse) {
  const SafetensorsReader source =
      Ok(OpenBytes(FileOf("{\"a\":" + Entry("U8", "9", "0,9") + "}", 9)));
  std::ofstream(Path("out")) << "old";
  SafetensorsWriter writer = Ok(SafetensorsWriter::Create(Path("out")));
  FailUnlessOk(writer.Copy(source, "a"));
  EXPECT_TRUE(Refused(writer.Add("a", Tensor()), {"taken"}));
  EXPECT_TRUE(Refused(writer.Add("__metadata__", Tensor()), {"taken"}));
  fs::resize_file(Path(), fs::file_size(Path()) - 1);
  EXPECT_TRUE(Fails(writer.Commit(), StatusCode::kDataLoss, {"model.safetensors", "truncated"}));
  FailUnlessOk(writer.Add("\xFF", Tensor()));
  EXPECT_TRUE(Refused(writer.Commit(), {"UTF-8"}));
  EXPECT_EQ(Contents(Path("out")), "old");
  EXPECT_EQ(FileCount(), 2);
}

TEST_F(SafetensorsTest, PathsThatAreNoFilesAreRefusedWithoutWaiting) {
  ASSERT_EQ(mkfifo(Path("pipe").c_str(), 0600), 0);
  EXPECT_TRUE(Refused(SafetensorsReader::Open(Path("pipe")).status(), {"a pipe"}));
  EXPECT_TRUE(Refused(SafetensorsReader::Open(directory_).status(), {"a directory"}));
  EXPECT_TRUE(Fails(SafetensorsReader::Open(Path()).status(), StatusCode::kNotFound, {Path()}));
  EXPECT_TRUE(Refused(SafetensorsWriter::Create(Path("pipe")).status(), {"not a regular file"}));
  EXPECT_TRUE(Fails(SafetensorsWriter::Create(Path("no/x")).status(), StatusCode::kNotFound));
}

TEST_F(SafetensorsTest, OtherKindsOfFileAreNamed) {
  const std::pair<std::string, const char*> files[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"},
      {"PK\x03\x04 and an archive", "pickle"},
      {"\x80\x02 and a pickle", "pickle"},
      {"GGUF and a model", "GGUF"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {std::string(8, '\xFF') + "{}", "not a safetensors file"}};
  for (const auto& [bytes, cause] : files) {
    EXPECT_TRUE(Refused(OpenBytes(bytes).status(), {Path(), cause}));
  }
  // A header length of 0x0280 starts like a pickle.
  EXPECT_TRUE(OpenBytes(FileOf("{}" + std::string(0x0280 - 2, ' '), 0)).ok());
}

TEST_F(SafetensorsTest, EveryTruncationIsCalledThat) {
  const std::string whole = FileOf("{\"a\":" + Entry("F32", "2", "0,8") + "}", 8);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(Refused(OpenBytes(whole.substr(0, size)).status(), {Path(), "truncated"})) << size;
  }
}

TEST_F(SafetensorsTest, BadHeadersAreRefusedWithTheirCause) {
  const std::string a = "\"a\":" + Entry("U8", "4", "0,4");
  const std::pair<std::string, const char*> headers[] = {
      {a + "," + a, "appears twice"},
      {a + R"(,"__metadata__":{"k":"1","k":"2"})", "appears twice"},
      {a + R"(,"__metadata__":{"k":1})", "does not allow"},
      {a + ",\"b\":" + Entry("U8", "2", "2,4"), "overlaps"},
      {"\"a\":" + Entry("U8", "2", "2,4"), "gap"},
      {"\"a\":" + Entry("U8", "2", "0,2"), "2 bytes follow"},
      {"\"a\":" + Entry("U8", "4", "4,0"), "ascending"},
      {"\"a\":" + Entry("F16", "4", "0,4"), "not the size"},
      {"\"a\":" + Entry("F4", "9", "0,4"), "not the size"},
      {"\"a\":" + Entry("U8", "2305843009213693956", "0,4"), "not the size"},
      {"\"a\":" + Entry("U8", "-4", "0,4"), "does not allow"},
      {"\"a\":" + Entry("U8", "4.0", "0,4"), "does not allow"},
      {"\"a\":" + Entry("U8", std::string(100000, '['), "0,4"), "does not allow"},
      {"\"a\":" + Entry("Q4_K", "4", "0,4"), "unknown dtype"},
      {R"("a":{"dtype":"U8","data_offsets":[0,4]})", "needs a dtype, a shape"},
      {a + "}{", "not valid JSON"},
      {a + std::string("}\0{", 3), "not a JSON object"}};
  for (const auto& [members, cause] : headers) {
    EXPECT_TRUE(Refused(OpenBytes(FileOf("{" + members + "}", 4)).status(), {Path(), cause}));
  }
}

TEST_F(SafetensorsTest, MutatedFilesAreRefusedOrReadWhole) {
  const std::string whole =
      FileOf(R"({"__metadata__":{"k":"v"},"a":)" + Entry("F16", "2,2", "0,8") +
                 ",\"b\":" + Entry("U8", "4", "8,12") + "}",
             12);
  std::mt19937 random(4);
  for (int round = 0; round < 1000; ++round) {
    std::string bytes = whole;
    bytes[random() % bytes.size()] = whole[random() % whole.size()];
    const absl::StatusOr<SafetensorsReader> reader = OpenBytes(bytes);
    if (!reader.ok()) {
      ASSERT_TRUE(Refused(reader.status(), {Path()}));
      continue;
    }
    int64_t total = 0;
    for (const auto& [name, entry] : reader->entries())
      total += Ok(reader->Read(name)).size_bytes();
    ASSERT_EQ(total, 12);
  }
}

}  // namespace
}  // namespace quantd::testing
