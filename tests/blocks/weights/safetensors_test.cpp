#include "blockgraph/blocks/weights/safetensors.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <set>
#include <stdexcept>

#include "blockgraph/scope/error.h"

namespace blockgraph::detail {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::vector<std::pair<std::string, at::Tensor>>;

std::string with_length(const std::string& header, uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

std::string file_of(const std::string& header, const std::string& data = "") {
  return with_length(header, header.size()) + data;
}

std::string entry(const std::string& key, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + key + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

/// Four tensors of 16 bytes each.
Tensors filled(float value) {
  Tensors tensors;
  for (const char* key : {"a", "b", "c", "d"}) tensors.emplace_back(key, at::full({4}, value++));
  return tensors;
}

void expect_holds(const Checkpoint& checkpoint, const Tensors& tensors) {
  const std::map<std::string, at::Tensor> by_key(tensors.begin(), tensors.end());
  ASSERT_EQ(checkpoint.tensors().size(), by_key.size());
  for (const StoredTensor& stored : checkpoint.tensors()) {
    const at::Tensor read = checkpoint.read(stored), &wanted = by_key.at(stored.key);
    EXPECT_EQ(read.scalar_type(), wanted.scalar_type()) << stored.key;
    EXPECT_TRUE(read.to(at::kComplexDouble).equal(wanted.to(at::kComplexDouble))) << stored.key;
    EXPECT_EQ(stored.offset % read.element_size(), 0) << stored.key;
  }
}

void expect_refused(const fs::path& path, const std::string& cause) {
  EXPECT_THAT([&] { Checkpoint{path}; },
              ThrowsMessage<Error>(AllOf(HasSubstr(path.string()), HasSubstr(cause))));
}

class Safetensors : public testing::Test {
 protected:
  Safetensors() { fs::create_directories(folder); }
  ~Safetensors() override { fs::remove_all(folder); }

  static void put(const fs::path& path, const std::string& bytes) {
    fs::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
  }

  std::set<std::string> names() const {
    std::set<std::string> found;
    for (const auto& item : fs::directory_iterator(folder)) found.insert(item.path().filename());
    return found;
  }

  const fs::path folder = testing::TempDir() + "safetensors-" + std::to_string(getpid());
  const fs::path file = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
};

TEST_F(Safetensors, EveryDtypeShapeAndKeySurvives) {
  Tensors tensors = {{"scalar", at::scalar_tensor(3)},
                     {"empty", at::empty({2, 0, 3})},
                     {"", at::arange(6).view({2, 3}).t()},
                     {"\"<&\\\n слой", at::ones({1}).expand({5})},
                     {"conjugate", at::randn({3}, at::kComplexFloat).conj()},
                     {"trainable", at::randn({9}).requires_grad_().slice(0, 2)}};
  for (const auto dtype :
       {at::kBool, at::kByte, at::kChar, at::kUInt16, at::kShort, at::kUInt32, at::kInt,
        at::kUInt64, at::kLong, at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2,
        at::kFloat8_e5m2fnuz, at::kFloat8_e8m0fnu, at::kHalf, at::kBFloat16, at::kDouble}) {
    tensors.emplace_back(c10::toString(dtype), at::arange(1, 4).to(dtype));
  }
  for (const int64_t limit : {0, 1, 40}) {
    write_checkpoint(folder / "new/deep/model.safetensors", tensors, limit, {});
    expect_holds(Checkpoint(folder / "new/deep"), tensors);
  }
  write_checkpoint(file, {}, 1, {});
  expect_holds(Checkpoint(file), {});
}

TEST_F(Safetensors, BoolBytesBecomeZeroOrOne) {
  put(file, file_of(R"({"__metadata__":{"a":"b"},)" + entry("m", "BOOL", "[3]", "[0,3]") + "}  ",
                    std::string("\0\2\xff", 3)));
  const Checkpoint checkpoint(file);
  EXPECT_EQ(std::memcmp(checkpoint.read(checkpoint.tensors().at(0)).data_ptr(), "\0\1\1", 3), 0);
}

TEST_F(Safetensors, ABadFileIsRefusedWithItsCause) {
  const auto one = [](const char* dtype, const char* shape, const char* offsets) {
    return file_of("{" + entry("w", dtype, shape, offsets) + "}", "1234");
  };
  const auto two = [](const char* key, const char* offsets) {
    return file_of(
        "{" + entry("w", "U8", "[2]", "[0,2]") + "," + entry(key, "U8", "[1]", offsets) + "}",
        "1234");
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "truncated"},
      {with_length("{}", 3), "truncated"},
      {one("F32", "[2]", "[0,8]"), "truncated"},
      {with_length("{}", ~uint64_t{0}), "over the limit"},
      {file_of(""), "not valid JSON"},
      {file_of("{\"\xff\":1}"), "not valid JSON"},
      {file_of(std::string("{}\0x", 4)), "not valid JSON"},
      {file_of("[]"), "not a JSON object"},
      {file_of(std::string(100'000, '[')), "nested"},
      {file_of(R"({"w":7})"), "'w' has no dtype"},
      {one("F33", "[1]", "[0,4]"), "unknown dtype 'F33'"},
      {one("F32", "[-1]", "[0,4]"), "for its shape"},
      {one("F32", "[1.0]", "[0,4]"), "for its shape"},
      {one("F32", "1", "[0,4]"), "for its shape"},
      {one("F32", "[4611686018427387905]", "[0,4]"), "overflows"},
      {one("F32", "[0,4294967296,4294967296]", "[0,0]"), "overflows"},
      {one("F32", "[1]", "[0,9223372036854775808]"), "for its data_offsets"},
      {one("F32", "[1]", "[4,0]"), "for its data_offsets"},
      {one("F32", "[1]", "[4]"), "for its data_offsets"},
      {one("F16", "[1]", "[0,4]"), "spans 4 bytes, but needs 2"},
      {two("w", "[2,3]"), "duplicate key 'w'"},
      {two("x", "[1,2]"), "'w' and 'x' overlap"},
      {two("x", "[3,4]"), "hole"},
      {two("x", "[2,3]"), "belong to no tensor"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {std::string("PK\3\4\0\0\x08\x08", 8), "zip archive"},
      {"\x80\x02\x8a\x0al\xfc\x9c\x46", "pickle"}};
  for (const auto& [bytes, cause] : cases) {
    put(file, bytes);
    expect_refused(file, cause);
  }
  expect_refused(folder / "absent.safetensors", "No such file");
}

TEST_F(Safetensors, AnIndexIsCheckedAgainstItsShards) {
  write_checkpoint(folder / "part.safetensors", filled(0), 0, {});
  const std::pair<std::string, std::string> cases[] = {
      {R"("a":"gone.safetensors")", "'gone.safetensors' is missing"},
      {R"("z":"part.safetensors")", "'z' in the shard 'part.safetensors', which lacks it"},
      {R"("a":"x/../../part.safetensors")", "leaves"},
      {R"("a":")" + (folder / "part.safetensors").string() + '"', "leaves"},
      {R"("a":"part.safetensors\u0000")", "not a file name"},
      {R"("a":3)", "not a file name"},
      {R"("a":"x","a":"y")", "duplicate key"}};
  for (const auto& [weight_map, cause] : cases) {
    put(index, R"({"weight_map":{)" + weight_map + "}}");
    expect_refused(index, cause);
  }
  put(index, "{}");
  expect_refused(index, "no weight_map");
  put(index, "\xef\xbb\xbf{\r\n\"weight_map\": {\"a\": \"./part.safetensors\"}\r\n}\r\n");
  expect_holds(Checkpoint(index), {filled(0)[0]});
}

TEST_F(Safetensors, AFolderStandsForItsOneCheckpoint) {
  put(folder / "config.json", "{}");
  expect_refused(folder, "no .safetensors, .pt, .pth or .bin file");
  for (const int64_t limit : {0, 32}) {
    write_checkpoint(folder / "one.safetensors", filled(1), limit, {});
    expect_holds(Checkpoint(folder), filled(1));
  }
  write_checkpoint(folder / "two.safetensors", filled(2), 0, {});
  expect_refused(folder, "one.safetensors.index.json, two.safetensors");
  write_checkpoint(file, filled(3), 0, {});
  expect_holds(Checkpoint(folder), filled(3));
  expect_holds(Checkpoint(folder / "one.safetensors"), filled(1));
  for (const char* name : {"model.safetensors", "two.safetensors", "one.safetensors.index.json"}) {
    fs::remove(folder / name);
  }
  expect_refused(folder, "shards, but not their .index.json");
}

TEST_F(Safetensors, ShardsHaveHuggingFacesNamesAndReportProgress) {
  std::string progress;
  write_checkpoint(file, filled(0), 47, [&](const std::string& key, int64_t bytes) {
    progress += key + std::to_string(bytes);
  });
  EXPECT_EQ(progress, "a16b16c16d16");
  EXPECT_THAT(names(), ElementsAre("model-00001-of-00002.safetensors",
                                   "model-00002-of-00002.safetensors", index.filename()));
}

TEST_F(Safetensors, ASaveReplacesAllOrNothing) {
  const auto fail_last = [](const std::string& key, int64_t /*bytes*/) {
    if (key == "d") throw std::runtime_error("cancelled");
  };
  for (const int64_t old_limit : {0, 16, 32}) {
    for (const auto& [limit, files] : {std::pair(0, 1), {16, 5}, {32, 3}}) {
      write_checkpoint(file, filled(0), old_limit, {});
      const Checkpoint opened_before(file);
      const auto before = names();
      EXPECT_THROW(write_checkpoint(file, filled(9), limit, fail_last), std::runtime_error);
      EXPECT_EQ(names(), before);
      expect_holds(Checkpoint(file), filled(0));

      write_checkpoint(file, filled(9), limit, {});
      EXPECT_EQ(std::ssize(names()), files);
      expect_holds(Checkpoint(file), filled(9));
      expect_holds(Checkpoint(folder), filled(9));
      expect_holds(opened_before, filled(0));
    }
  }
}

TEST_F(Safetensors, ShardsAreTakenBackIfTheirIndexCannotBePlaced) {
  write_checkpoint(file, filled(0), 0, {});
  fs::create_directory(index);
  const auto before = names();
  EXPECT_THAT([&] { write_checkpoint(file, filled(9), 16, {}); },
              ThrowsMessage<Error>(HasSubstr("cannot replace")));
  EXPECT_EQ(names(), before);
  expect_holds(Checkpoint(file), filled(0));
}

TEST_F(Safetensors, TheNextSaveClearsUpAfterACrash) {
  const Tensors next = filled(9);
  write_checkpoint(file, filled(0), 32, {});
  const auto die_last = [](const std::string& key, int64_t /*bytes*/) {
    if (key == "d") std::_Exit(3);
  };
  EXPECT_EXIT(write_checkpoint(file, next, 32, die_last), testing::ExitedWithCode(3), "");
  expect_holds(Checkpoint(folder), filled(0));
  write_checkpoint(file, next, 0, {});
  EXPECT_THAT(names(), ElementsAre("model.safetensors"));
}

TEST_F(Safetensors, OfOverlappingSavesTheLastToFinishWins) {
  write_checkpoint(file, filled(0), 32, [&](const std::string& /*key*/, int64_t /*bytes*/) {
    write_checkpoint(file, filled(9), 32, {});
  });
  expect_holds(Checkpoint(file), filled(0));
  EXPECT_EQ(names().size(), 3U);
}

TEST_F(Safetensors, WhatCannotBeStoredIsRefusedBeforeWriting) {
  const at::Tensor x = at::ones({2});
  const std::pair<Tensors, std::string> cases[] = {
      {{{"__metadata__", x}}, "reserved"},
      {{{"caf\xe9", x}}, "not valid UTF-8"},
      {{{"w", x}, {"w", x}}, "'w' occurs twice"},
      {{{"w", at::Tensor()}}, "'w' has no data"},
      {{{"w", x.to_sparse()}}, "not dense"},
      {{{"w", x.to(at::kComplexDouble)}}, "ComplexDouble"}};
  for (const auto& [tensors, cause] : cases) {
    EXPECT_THAT([&] { write_checkpoint(file, tensors, 0, {}); },
                ThrowsMessage<Error>(HasSubstr(cause)));
  }
  EXPECT_THROW(write_checkpoint(folder, filled(0), 0, {}), Error);
  EXPECT_THROW(write_checkpoint(file, filled(0), -1, {}), Error);
  EXPECT_THAT(names(), ElementsAre());
}

TEST_F(Safetensors, TruncationAfterOpeningIsAnError) {
  write_checkpoint(file, filled(0), 0, {});
  const Checkpoint checkpoint(file);
  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_THAT([&] { checkpoint.read(checkpoint.tensors().back()); },
              ThrowsMessage<Error>(HasSubstr("truncated")));
}

TEST_F(Safetensors, AMutatedFileIsReadOrRefused) {
  write_checkpoint(file, filled(0), 0, {});
  std::ifstream stream(file, std::ios::binary);
  const std::string original(std::istreambuf_iterator<char>(stream), {});
  const std::string syntax = "0123456789-.e,:[]{}\"\\";
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string bytes = original;
    const char byte = round % 2 == 0 ? syntax[random() % syntax.size()] : char(random());
    bytes[random() % bytes.size()] = byte;
    if (round % 10 == 0) bytes.resize(random() % bytes.size());
    put(file, bytes);
    try {
      const Checkpoint checkpoint(file);
      for (const StoredTensor& stored : checkpoint.tensors()) {
        EXPECT_LE(stored.offset + stored.bytes, std::ssize(bytes));
        EXPECT_EQ(static_cast<int64_t>(checkpoint.read(stored).nbytes()), stored.bytes);
      }
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_THAT(refused, AllOf(testing::Gt(500), testing::Lt(1000)));
}

}  // namespace
}  // namespace blockgraph::detail
