#include <random>

#include "blocks/weights/samples.h"

namespace pytorch_files_test {

using namespace samples;
using support::refuses;
using testing::HasSubstr;

void load(const fs::path& source, const bg::LoadOptions& options = {}) {
  bg::load_weights(bg::wrap(make()), source, options);
}

TEST(PyTorchFiles, StateDictsLoadAsPeopleSaveThem) {
  for (const char* name : {"plain.pt", "protocol5.pt", "bfloat16.pt", "training.ckpt", "views.pt",
                           "deflated.pt", "shards", "shards/pytorch_model.bin.index.json"})
    EXPECT_TRUE(loads(sample(name)));
  EXPECT_FALSE(fs::exists("unpickled"));
}

/// Writes {key: {name: two times `value`, ...}, ...} as PyTorch would. The names under an empty key
/// lie directly in the outermost dict.
void write_dicts(
    const fs::path& file,
    const std::vector<std::tuple<std::string, std::vector<std::string>, float>>& dicts) {
  c10::impl::GenericDict outer(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, names, value] : dicts) {
    c10::Dict<std::string, Tensor> inner;
    for (const std::string& name : names) {
      inner.insert(name, torch::full({2}, value));
      if (key.empty()) outer.insert(name, inner.at(name));
    }
    if (!key.empty()) outer.insert(key, inner);
  }
  const std::vector<char> bytes = torch::pickle_save(outer);
  std::ofstream(file, std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

TEST(PyTorchFiles, NoDictIsTakenInPlaceOfTheOneThatMayBeMeant) {
  const support::Scratch folder;
  const fs::path file = folder / "run.pt";
  const auto net = holding({{"a", torch::zeros(2)}, {"b", torch::zeros(2)}});
  write_dicts(file, {{"model", {"b"}, 1}, {"state_dict", {"a", "b"}, 2}});
  EXPECT_THAT(refusal_of(net, file), HasSubstr(R"("model." or "state_dict.")"));
  write_dicts(file, {{"", {"b"}, 1}, {"model", {"a", "b"}, 2}});
  EXPECT_THAT(refusal_of(net, file, {.allow_missing = true}), HasSubstr(R"("" or "model.")"));
  write_dicts(file, {{"state_dict", {"net.a", "net.b"}, 1}, {"fisher", {"a", "b"}, 2}});
  EXPECT_THAT(refusal_of(net, file), HasSubstr(R"("state_dict." or "fisher.")"));
  write_dicts(file, {{"", {"module.a", "module.b"}, 1}, {"ema", {"a", "b"}, 2}});
  bg::load_weights(net, file,
                   {.map_key = [](const std::string& key) { return bg::KeyMapping{key}; }});
  EXPECT_TRUE(holds(net, {{"a", torch::ones(2)}, {"b", torch::ones(2)}}));
}

TEST(PyTorchFiles, AComputedWeightCanBeSkipped) {
  const support::Scratch folder;
  write_dicts(folder / "run.pt", {{"", {"w_orig", "w_mask"}, 3}});
  const auto net = holding({{"w", torch::zeros(2)}});
  const auto skip = [](const std::string& key) {
    return key == "w" ? std::nullopt : std::optional(bg::KeyMapping{key});
  };
  bg::load_weights(net, folder / "run.pt", {.map_key = skip, .allow_missing = true});
  EXPECT_TRUE(holds(net, {{"w", torch::zeros(2)}}));
  bg::load_weights(net, folder / "run.pt");
  EXPECT_TRUE(holds(net, {{"w", torch::full({2}, 9.0)}}));
}

TEST(PyTorchFiles, EveryContainerAndProtocolLoads) {
  for (const char* name : {"legacy.pth", "python2.pth", "protocol1.pt", "no_checksums.pt",
                           "zip64.pt", "big_endian.pt"})
    EXPECT_TRUE(loads(sample(name)));
}

TEST(PyTorchFiles, TheOldestLayoutsLoadWithoutTheCounterThatTheyPredate) {
  const auto expected = bg::wrap(make());
  bg::load_weights(expected, sample("plain.pt"));
  expected["1.num_batches_tracked"].origin().tensor.zero_();
  Tensors tensors;
  for (const bg::Block& block : bg::Part(expected).tensors())
    tensors[block.path()] = block.origin().tensor;
  for (const char* name : {"storage_views.pth", "tar.pth"}) {
    for (const auto& net : {bg::wrap(make()), bg::wrap(bg::defer(make))}) {
      EXPECT_THAT(bg::load_weights(net, sample(name)).missing, testing::IsEmpty());
      EXPECT_TRUE(holds(net, tensors)) << name;
    }
  }
}

TEST(PyTorchFiles, SubclassesAttributesAndNegatedViewsLoad) {
  EXPECT_TRUE(loads(sample("marked.pt")));
}

TEST(PyTorchFiles, AStateDictInsideAnObjectLoads) {
  EXPECT_TRUE(loads(sample("object.pt")));
  EXPECT_TRUE(loads(sample("named_tuple.pt")));
}

TEST(PyTorchFiles, EveryDtypeLoadsFromAStridedView) {
  const Tensor grid = torch::arange(8).view({2, 4});
  Tensors expected{{"conjugate", torch::complex(grid * 0.F, grid * -1.F)}};
  for (const torch::Dtype type :
       {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kUInt16, at::kUInt32,
        at::kUInt64, at::kHalf, at::kBFloat16, at::kDouble, at::kComplexFloat, at::kComplexDouble,
        at::kFloat8_e4m3fn, at::kFloat8_e5m2})
    expected[std::string(c10::getDtypeNames(type).first)] =
        grid.slice(1, 1).t().contiguous().to(type);
  Tensors blank;
  for (const auto& [key, tensor] : expected)
    blank[key] = torch::zeros(tensor.sizes()).to(tensor.dtype());
  const auto net = holding(blank);
  bg::load_weights(net, sample("dtypes.pt"));
  EXPECT_TRUE(holds(net, expected));
}

TEST(PyTorchFiles, OnlyTheStateOfAScriptedModuleHasToFit) {
  const auto model = std::make_shared<nn::Module>();
  model->register_buffer("shift", torch::ones(1));
  model->register_module("lstm", nn::LSTM(2, 1));
  const auto net = bg::wrap(model);
  bg::load_weights(net, sample("scripted.pt"));
  EXPECT_TRUE(is_numbered(net));
  EXPECT_THAT(keys_in(sample("scripted.pt")),
              testing::UnorderedElementsAre("shift", "lstm.weight_ih_l0", "lstm.weight_hh_l0",
                                            "lstm.bias_ih_l0", "lstm.bias_hh_l0"));
  const auto with_attribute = holding({{"attribute", torch::zeros(1)}});
  bg::load_weights(with_attribute, sample("scripted.pt"), {.allow_unexpected = true});
  EXPECT_TRUE(holds(with_attribute, {{"attribute", torch::ones(1)}}));
}

TEST(PyTorchFiles, WhatLiesBesideTheStateDictNeverStopsIt) {
  // This map_key throws for any key that is not the state dict's.
  std::map<std::string, bg::KeyMapping> table;
  for (const std::string& key : keys_in(sample("plain.pt"))) table[key] = {key};
  const auto by_table = [&](const std::string& key) { return table.at(key); };
  for (const char* name : {"beside.pt", "beside.pth", "beside_flat.pt", "training.ckpt"}) {
    EXPECT_TRUE(loads(sample(name)));
    EXPECT_TRUE(loads(sample(name), {.map_key = by_table}));
  }
  EXPECT_TRUE(loads(sample("beside.pt"), {.prefix = "best."}));
  EXPECT_FALSE(fs::exists("unpickled"));
  table.erase("0.bias");
  EXPECT_THROW(load(sample("beside.pt"), {.map_key = by_table}), std::out_of_range);
}

TEST(PyTorchFiles, AKeyOfTwoTensorsIsRefusedOnlyWhereItIsWanted) {
  EXPECT_THAT(
      refusal_of(holding({{"a.b", torch::ones(1)}}), sample("beside.pt"), {.prefix = "twice."}),
      HasSubstr("a.b (two different tensors have this key)"));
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
  EXPECT_THAT(keys_in(scratch.path()), testing::SizeIs(7));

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

TEST(PyTorchFiles, WhatOnlyPythonCanOpenIsRefusedWithALineThatConvertsIt) {
  for (const std::string name : {"whole.pt", "bare.pkl"}) {
    const std::string message = refusal_of(bg::wrap(make()), sample(name), {.allow_missing = true});
    const size_t line = message.find("torch.save(");
    ASSERT_NE(line, std::string::npos) << message;
    // The script has run this very line to make the converted file.
    EXPECT_THAT(bytes_of(sample("make.py")), HasSubstr("'" + message.substr(line) + "'"));
    EXPECT_TRUE(loads(sample(fs::path(name).stem().string() + "_converted.pt")));
  }
}

TEST(PyTorchFiles, AWholeModelAmongOtherTensorsIsPointedOut) {
  EXPECT_THAT(refusal_of(holding({{"gain", torch::ones(7)}}), sample("beside.pt"),
                         {.allow_missing = true, .allow_unexpected = true}),
              HasSubstr(R"(["module"].state_dict())"));
}

TEST(PyTorchFiles, ATensorThatIsNotDenseIsRefusedWithWhatToSaveInstead) {
  EXPECT_TRUE(refuses([] { load(sample("sparse.pt")); }, {"0.weight (it is sparse", "to_dense()"}));
  EXPECT_TRUE(loads(sample("kinds.pt"), {.prefix = "to_dense."}));
  EXPECT_TRUE(refuses([] { load(sample("kinds.pt"), {.prefix = "quantized."}); },
                      {"0.weight (it is quantized", "dequantize()"}));
  EXPECT_TRUE(loads(sample("kinds.pt"), {.prefix = "dequantize."}));
  EXPECT_TRUE(refuses([] { load(sample("kinds.pt"), {.prefix = "meta."}); }, {"has no data"}));
  bg::load_weights(bg::wrap(make())["1"], sample("sparse.pt"));
}

TEST(PyTorchFiles, NoFlippedByteInAZipGivesWrongWeights) {
  const support::Scratch scratch;
  for (const char* name : {"plain.pt", "zip64.pt", "deflated.pt"}) {
    const std::string whole = bytes_of(sample(name));
    const auto net = bg::wrap(make());
    bg::load_weights(net, sample(name));
    int by_checksum = 0;
    for (size_t at = 0; at < whole.size(); at += 3) {
      std::string bytes = whole;
      bytes[at] ^= 0x10;
      std::ofstream(scratch / "a.pt") << bytes;
      by_checksum += refusal_of(net, scratch / "a.pt").find("checksum") != std::string::npos;
      ASSERT_TRUE(is_numbered(net)) << "after a change of byte " << at << " in " << name;
    }
    EXPECT_GT(by_checksum, 20) << name;
  }
}

TEST(PyTorchFiles, ADamagedTensorIsNamedAndStopsNoOther) {
  const support::Scratch scratch;
  std::string bytes = bytes_of(sample("plain.pt"));
  const Tensor weight = torch::arange(6.F);
  ++bytes.at(bytes.find(static_cast<const char*>(weight.data_ptr()), 0, weight.nbytes()) + 5);
  std::ofstream(scratch / "a.pt") << bytes;
  EXPECT_TRUE(refuses([&] { load(scratch / "a.pt"); }, {"'0.weight' is damaged", "checksum"}));
  const auto net = bg::wrap(make());
  bg::load_weights(net["1"], scratch / "a.pt");
  EXPECT_TRUE(is_numbered(net["1"], 2));
}

TEST(PyTorchFiles, ATruncatedFileIsRefused) {
  const support::Scratch scratch;
  const auto net = bg::wrap(make());
  const std::vector<Tensor> before = support::state_of(*net[""].origin().module);
  for (const char* name : {"plain.pt", "legacy.pth", "tar.pth"}) {
    const std::string whole = bytes_of(sample(name));
    // A tar archive ends in padding.
    for (size_t size = 0; size <= whole.find_last_not_of('\0'); size += 13) {
      std::ofstream(scratch / "a.pt") << whole.substr(0, size);
      ASSERT_NE(refusal_of(net, scratch / "a.pt"), "") << size << " bytes of " << name;
    }
  }
  EXPECT_TRUE(support::same_bits(support::state_of(*net[""].origin().module), before));
}

TEST(PyTorchFiles, ADamagedFileLoadsOrIsRefused) {
  const support::Scratch scratch;
  const auto net = bg::wrap(make());
  std::mt19937 random(0);
  for (const char* name : {"training.ckpt", "legacy.pth", "storage_views.pth", "tar.pth"}) {
    const std::string whole = bytes_of(sample(name));
    int refused = 0;
    for (int trial = 0; trial < 300; ++trial) {
      std::string bytes = whole;
      bytes[random() % bytes.size()] = static_cast<char>(random());
      if (trial % 10 == 0) bytes.resize(random() % bytes.size());
      std::ofstream(scratch / "a.pt") << bytes;
      refused += !refusal_of(net, scratch / "a.pt").empty();
    }
    EXPECT_GT(refused, 25) << name;
  }
}

TEST(PyTorchFiles, TheOldFormatHasTheLimitsOfTheNew) {
  using namespace std::string_literals;
  const support::Scratch scratch;
  const auto refusal = [&](const std::string& pickle, size_t padding = 0) {
    std::ofstream(scratch / "a.pt")
        << bytes_of(sample("legacy.pth")).substr(0, 21) << "}." << pickle << "].";
    fs::resize_file(scratch / "a.pt", fs::file_size(scratch / "a.pt") + padding);
    return refusal_of(bg::wrap(make()), scratch / "a.pt");
  };
  EXPECT_THAT(refusal("X\0\0\0\x08"s, 200'000'000), HasSubstr("over the limit of 100000000 bytes"));
  EXPECT_THAT(refusal(std::string(8'000'001, '(')), HasSubstr("over 8000000 objects"));
  EXPECT_THAT(refusal("N" + std::string(101, '\x85') + "."), HasSubstr("nested over 100 deep"));
}

TEST(OtherFiles, AreNamedForWhatTheyAre) {
  const support::Scratch scratch;
  const std::vector<std::array<std::string, 3>> cases{
      {"model.gguf", std::string("GGUF\3\0\0\0\0\0", 10), "GGUF"},
      {"model.tar", std::string(257, 'a') + "ustar" + std::string(250, '\0'), "unpack it"},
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
