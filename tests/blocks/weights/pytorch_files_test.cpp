// The files in pytorch/ were written by pytorch/make.py.

#include <fstream>
#include <random>

#include "support/checks.h"

namespace pytorch_files_test {

namespace fs = std::filesystem;
using support::refuses;
using support::same_bits;

fs::path sample(const std::string& name) {
  return fs::path(BLOCKGRAPH_RELEASED) / "../blocks/weights/pytorch" / name;
}
std::string bytes_of(const fs::path& file) { return c10::str(std::ifstream(file).rdbuf()); }
nn::Sequential make() { return nn::Sequential(nn::Linear(2, 3), nn::BatchNorm1d(3)); }

void load(const fs::path& source, const bg::LoadOptions& options = {}) {
  bg::load_weights(bg::wrap(make()), source, options);
}

testing::AssertionResult loads(const fs::path& source, const bg::LoadOptions& options = {},
                               int offset = 0) {
  for (const auto& net : {bg::wrap(make()), bg::wrap(bg::defer(make))}) {
    bg::load_weights(net, source, options);
    for (int n = 0; const bg::Block& block : bg::Part(net).tensors()) {
      const Tensor tensor = block.origin().tensor;
      auto same = same_bits(
          tensor, torch::arange(tensor.numel(), tensor.dtype()).view_as(tensor) + n++ + offset);
      if (!same) return same << " at " << block.path() << " from " << source;
    }
  }
  return testing::AssertionSuccess();
}

TEST(PyTorchFiles, StateDictsLoadAsPeopleSaveThem) {
  for (const char* name : {"plain.pt", "protocol5.pt", "bfloat16.pt", "training.ckpt", "views.pt",
                           "deflated.pt", "shards", "shards/pytorch_model.bin.index.json"})
    EXPECT_TRUE(loads(sample(name)));
  EXPECT_FALSE(fs::exists("unpickled"));
}

// If this starts to fail, blocks/weights/pickle.cpp may no longer be needed.
TEST(PyTorchFiles, LibtorchsOwnUnpicklerCannotReadAStateDict) {
  const std::string bytes = bytes_of(sample("plain.pt"));
  EXPECT_ANY_THROW(torch::pickle_load({bytes.begin(), bytes.end()}));
}

TEST(PyTorchFiles, ArchivesFromCppLoad) {
  const support::Scratch scratch;
  const nn::Sequential model = make();
  bg::load_weights(bg::wrap(model), sample("plain.pt"));
  torch::save(model, scratch / "model.pt");
  EXPECT_TRUE(loads(scratch.path()));

  c10::Dict<std::string, Tensor> dict;
  for (const bg::Block& block : bg::Part(bg::wrap(model)).tensors())
    dict.insert(block.path(), block.origin().tensor);
  const std::vector<char> bytes = torch::pickle_save(dict);
  std::ofstream(scratch / "dict.pt").write(bytes.data(), std::ssize(bytes));
  EXPECT_TRUE(loads(scratch / "dict.pt"));
}

TEST(PyTorchFiles, SeveralStateDictsTakeAPrefix) {
  EXPECT_TRUE(refuses([] { load(sample("two.pt")); },
                      {"several state dicts", R"(prefix to "model." or "ema.")"}));
  EXPECT_TRUE(loads(sample("two.pt"), {.prefix = "ema."}, 10));
  EXPECT_TRUE(refuses([] { load(sample("two.pt"), {.prefix = "emu."}); }, {"no key", "emu."}));
  const auto without_wrapper = [](const std::string& key) {
    return bg::KeyMapping{key.substr(key.find('.') + 1)};
  };
  EXPECT_TRUE(loads(sample("training.ckpt"), {.map_key = without_wrapper}));
}

TEST(PyTorchFiles, WhatOnlyPythonCanOpenIsRefusedWithItsLine) {
  EXPECT_TRUE(refuses([] { load(sample("whole.pt")); },
                      {"whole pickled model", R"(["model"].state_dict())"}));
  EXPECT_TRUE(refuses([] { load(sample("legacy.pth")); },
                      {"before PyTorch 1.6", "torch.save(torch.load("}));
  EXPECT_TRUE(refuses([] { load(sample("sparse.pt")); }, {"0.weight (it is sparse"}));
  bg::load_weights(bg::wrap(make())["1"], sample("sparse.pt"));
}

TEST(PyTorchFiles, ADamagedFileLoadsOrIsRefused) {
  const support::Scratch scratch;
  const std::string whole = bytes_of(sample("training.ckpt"));
  const auto net = bg::wrap(make());
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = whole;
    bytes[random() % (trial % 2 == 0 ? 2500 : bytes.size())] = static_cast<char>(random());
    if (trial % 10 == 0) bytes.resize(random() % bytes.size());
    std::ofstream(scratch / "a.pt") << bytes;
    try {
      bg::load_weights(net, scratch / "a.pt");
    } catch (const bg::Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 50);
}

TEST(OtherFiles, AreNamedForWhatTheyAre) {
  const support::Scratch scratch;
  const std::vector<std::array<std::string, 3>> cases{
      {"model.gguf", std::string("GGUF\3\0\0\0\0\0", 10), "GGUF"},
      {"model.pt.gz", "\x1f\x8b\x08 and so on", "gzip"},
      {"model.safetensors", "\n<!DOCTYPE html><html>", "HTML"},
      {"config.json", R"({"architectures": []})", "config"},
      {"model.onnx", "\x08\x07\x12\x07pytorch", "ONNX"}};
  for (const auto& [name, bytes, word] : cases) {
    std::ofstream(scratch / name) << bytes;
    EXPECT_TRUE(refuses([&] { load(scratch / name); }, {name + ": this", word}));
  }
  fs::remove(scratch / "model.safetensors");
  EXPECT_TRUE(refuses([&] { load(scratch.path()); }, {"holds model.gguf, model.onnx"}));
  fs::create_symlink("../../blobs/1234", scratch / "link.safetensors");
  EXPECT_TRUE(refuses([&] { load(scratch.path()); }, {"link to ../../blobs/1234"}));
}

TEST(OtherFiles, AnIndexMayNameAVariant) {
  const support::Scratch scratch;
  const auto net = bg::wrap(make());
  bg::load_weights(net, sample("plain.pt"));
  bg::save_weights(net, scratch / "model.safetensors", {.max_shard_bytes = 30});
  fs::rename(scratch / "model.safetensors.index.json",
             scratch / "model.safetensors.index.fp16.json");
  EXPECT_TRUE(loads(scratch / "model.safetensors.index.fp16.json"));
  EXPECT_TRUE(loads(scratch.path()));
}

}  // namespace pytorch_files_test
