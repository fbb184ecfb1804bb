// Arguments that a program does not allow, and files that are foreign, hostile or damaged.

#include <random>

#include "blocks/exported/files.h"

namespace {

using namespace support;
using namespace support::exported;
using nlohmann::json;

TEST(ExportedCall, RefusesASizeOutsideTheFilesRangeByName) {
  const auto model = load("conv_train");
  const Tensors before = state_of(*model);
  const auto call = [&](const Tensor& x) { return [&, x] { model->forward(x); }; };
  EXPECT_TRUE(refuses(call(torch::ones({9, 3, 6, 6})), {"image.size(0) is 9", "1 to 8"}));
  EXPECT_TRUE(refuses(call(torch::ones({2, 3, 7, 6})), {"image.size(2) is 7", "fixed it as 6"}));
  EXPECT_TRUE(refuses(call(torch::ones({3, 6, 6})), {"image is", "float32[2, 3, 6, 6]"}));
  EXPECT_TRUE(refuses(call(torch::ones({2, 3, 6, 6}, torch::kDouble)), {"float64", "dtype"}));
  EXPECT_TRUE(same_bits(before, state_of(*model)));
}

TEST(ExportedCall, ChecksTheConditionsOfItsBranches) {
  const auto model = load("even");
  EXPECT_TRUE(refuses([&] { model->forward(torch::ones(10)); }, {"% 4) == 0", "x.size(0) is 10"}));
  EXPECT_EQ(load("effects")->forward(torch::ones({1, 4}), torch::tensor(0))[0].size(0), 1);
}

TEST(ExportedCall, RefusesArgumentsThatDoNotFit) {
  const auto model = load("nested");
  Tensors x = model->sample_inputs();
  const auto steps = bg::named("steps", 3);
  EXPECT_TRUE(refuses([&] { model->forward(x); }, {"steps is missing", "batch.pair.0"}));
  EXPECT_TRUE(refuses([&] { model->forward(x, steps, steps); }, {"steps is given twice"}));
  EXPECT_TRUE(
      refuses([&] { model->forward(x, steps, bg::named("mask", 1)); }, {"mask is none of"}));
  EXPECT_TRUE(refuses([&] { model->forward(x, bg::named("steps", 0.5)); }, {"must be an integer"}));
  EXPECT_TRUE(refuses([&] { model->forward(x, steps, bg::named("mode", "slow")); },
                      {"mode is slow", "fixed it as fast"}));
  EXPECT_TRUE(refuses([&] { model->lazy_inputs(); }, {"batch.pair.1.size(0) follows from"}));
  x[1] = x[0];
  EXPECT_TRUE(refuses([&] { model->forward(x, steps); },
                      {"batch.pair.1.size(0) is 3", "must be 4 since batch.pair.0.size(0) is 3"}));
}

TEST(ExportedCall, NamesTheBlockAndLineOfAFailureInEveryCall) {
  const auto model = load("language");
  const auto net = bg::wrap(model);
  const Tensor outside = torch::full({2, 3}, 16);
  const std::string place = "aten::embedding in embed (" + line_with("x = self.embed(ids)") + ")";
  EXPECT_TRUE(refuses([&] { model->forward(outside); }, {place}));
  net(outside - 1);
  EXPECT_TRUE(refuses([&] { net(outside); }, {place}));
}

TEST(ExportedCall, RefusesAReplacedModule) {
  const auto model = load("conv_eval");
  model->replace_module("head", nn::Linear(4, 2));
  EXPECT_TRUE(refuses([&] { model->forward(model->sample_inputs()); }, {"head has been replaced"}));
}

TEST(ExportedRefusal, SaysWhatAnotherFileIs) {
  const auto loading = [](const std::filesystem::path& path) {
    return [=] { bg::load_exported(path); };
  };
  EXPECT_TRUE(refuses(loading(file("absent.pt2")), {"load_exported: ", "absent.pt2"}));
  EXPECT_TRUE(refuses(loading(file("make.py")), {"no zip archive"}));
  EXPECT_TRUE(refuses(loading(file("scripted.pt")), {"TorchScript", "torch::jit::load"}));
  EXPECT_TRUE(refuses(loading(file("even.expected")), {"torch.save wrote this", "load_weights"}));
  Records package("even");
  package.texts.erase(Records::kProgram);
  package.texts["data/aotinductor/model/model.so"] = "\177ELF";
  EXPECT_TRUE(refuses([&] { package.load(); }, {"AOTInductor", "torch.export.save"}));
}

TEST(ExportedRefusal, NamesANewerSchema) {
  Records records("even");
  records.edit(Records::kProgram, [](json& program) { program["schema_version"]["minor"] = 99; });
  EXPECT_EQ(records.load()->forward(torch::ones(8))[0].size(0), 4);
  records.edit_nodes([](json& nodes) { nodes[1]["inputs"][1]["arg"] = {{"as_future", 1}}; });
  EXPECT_TRUE(refuses([&] { records.load(); }, {"schema 8.99", "Update blockgraph", "as_future"}));
  records.edit(Records::kProgram, [](json& program) { program["schema_version"]["major"] = 9; });
  EXPECT_TRUE(refuses([&] { records.load(); }, {"schema 9.99", "Update blockgraph"}));
}

TEST(ExportedRefusal, NamesAllUnknownAndForbiddenOpsTogether) {
  Records records("conv_eval");
  records.edit_nodes([](json& nodes) {
    nodes[0]["target"] = "torch.ops.aten.from_file.default";
    nodes[1]["target"] = "torch.ops.mine.first.default";
    nodes[2]["target"] = "torch.ops.higher_order.scan";
    nodes[3]["target"] = "os.system";
  });
  EXPECT_TRUE(refuses([&] { records.load(); },
                      {"a file may not do: torch.ops.aten.from_file.default (make.py:",
                       "mine.first", "higher_order.scan", "os.system"}));
}

TEST(ExportedRefusal, ReadsConditionsAsArithmeticAndNothingElse) {
  const auto with = [](const std::string& code) {
    return Records("even")
        .edit(Records::kProgram, [&](json& program) { program["guards_code"] = {code}; })
        .load();
  };
  for (const std::string& code :
       {std::string("__import__('os').system('true')"), std::string("L['x'].__class__"),
        std::string("L['x'].size()[1] > 0"), std::string(100'000, '('), std::string(100'000, '-')})
    EXPECT_TRUE(refuses([&] { with(code); }, {"more than arithmetic"}));
  for (const char* holds :
       {"-7 // 2 == -4 and -7 % 2 == 1", "2 + 3 * 2 ** 3 ** 2 == 1538", "-2 ** 2 == -4",
        "not 3 > 2 > 2", "max(1, 5, 2) - min(4, 3) - 1 == 1", "(1 if 0 else 2 if 1 else 3) == 2",
        "math.ceil(L['x'].size()[0] / 3) == 3", "L['x'].stride()[0] << 2 == 4 or False"}) {
    EXPECT_EQ(with(holds)->forward(torch::ones(8)).size(), 1) << holds;
    EXPECT_TRUE(refuses([&] { with(c10::str("not (", holds, ")"))->forward(torch::ones(8)); },
                        {"holds only where"}));
  }
  EXPECT_TRUE(refuses([&] { with("1 // 0")->forward(torch::ones(8)); }, {"divided by zero"}));
  EXPECT_TRUE(refuses([&] { with("9 ** 99")->forward(torch::ones(8)); }, {"overflows"}));
}

TEST(ExportedRefusal, ChecksEachTensorAgainstItsStorage) {
  const auto with = [](const std::string& pointer, const json& value) {
    return [=] {
      Records("conv_eval")
          .edit(Records::kWeights,
                [&](json& all) { all["config"]["head.bias"][json::json_pointer(pointer)] = value; })
          .load();
    };
  };
  EXPECT_TRUE(refuses(with("/tensor_meta/sizes/0/as_int", 6), {"head.bias", "past the end"}));
  EXPECT_TRUE(refuses(with("/tensor_meta/storage_offset/as_int", 1), {"past the end"}));
  EXPECT_TRUE(refuses(with("/tensor_meta/strides/0/as_int", -1), {"shape is damaged"}));
  EXPECT_TRUE(refuses(with("/tensor_meta/strides/0/as_int", int64_t{1} << 62), {"overflows"}));
  EXPECT_TRUE(refuses(with("/path_name", "../../absent"), {"no data in the file"}));
  EXPECT_TRUE(refuses(with("/use_pickle", true), {"head.bias", "pickled"}));
}

TEST(ExportedRefusal, StatesItsLimits) {
  Records nested("even");
  nested.texts[Records::kProgram] = std::string(1'000'000, '[');
  EXPECT_TRUE(refuses([&] { nested.load(); }, {"400 levels"}));
  Records deep("even");
  deep.edit(Records::kProgram, [](json& program) {
    std::string path = "a";
    while (path.size() < 1000) path += ".a";
    program["graph_module"]["module_call_graph"].push_back({{"fqn", path}});
  });
  EXPECT_TRUE(refuses([&] { deep.load(); }, {"more than 256 deep"}));
}

/// Returns whether `action` succeeds. Any exception but blockgraph's own fails the test.
bool survives(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const bg::Error&) {
    return false;
  }
}

TEST(ExportedDamage, ChangedBytesAreRefusedOrHarmless) {
  const std::string whole = bytes_of(file("conv_eval.pt2"));
  const Tensors x = Expected("conv_eval").inputs();
  const Tensors wanted = load("conv_eval")->forward(x);
  const Scratch scratch;
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 400; ++trial) {
    std::string bytes = whole;
    char& byte = bytes[random() % bytes.size()];
    byte = static_cast<char>(byte ^ 1 << random() % 8);
    if (trial % 10 == 0) bytes.resize(random() % bytes.size());
    std::ofstream(scratch / "damaged.pt2", std::ios::binary) << bytes;
    std::shared_ptr<bg::ExportedModule> model;
    refused += survives([&] { model = bg::load_exported(scratch / "damaged.pt2"); }) ? 0 : 1;
    if (!model) continue;
    EXPECT_TRUE(same_bits(model->forward(x), wanted)) << trial;
    survives([&] { EXPECT_TRUE(same_bits(model->sample_inputs(), x)) << trial; });
  }
  EXPECT_GT(refused, 200);
}

void collect_parts(json& value, std::vector<json*>& parts) {
  parts.push_back(&value);
  if (!value.is_structured()) return;
  for (auto item = value.begin(); item != value.end(); ++item) {
    // Only the entries for inputs are read.
    if (!value.is_object() || item.key() != "tensor_values") collect_parts(*item, parts);
  }
}

TEST(ExportedDamage, AChangedGraphIsRefusedOrRuns) {
  const json oddities = json::parse(R"([null, true, -1, 0, 3, 99, 0.5, "", "x", "a.b", [], {},
      [[]], {"as_int": 2}, {"as_none": true}, {"as_ints": []}, {"as_tensors": []}])");
  std::mt19937 random(2);
  int ran = 0, refused = 0;
  for (const char* name : {"conv_train", "language", "effects", "nested", "even"}) {
    const Records whole(name);
    const Tensors x = Expected(name).inputs();
    for (int trial = 0; trial < 60; ++trial) {
      Records records = whole;
      records.edit(trial % 6 == 0 ? Records::kWeights : Records::kProgram, [&](json& root) {
        std::vector<json*> parts;
        collect_parts(root, parts);
        const json other =
            trial % 2 == 0 ? oddities[random() % oddities.size()] : *parts[random() % parts.size()];
        *parts[random() % parts.size()] = other;
      });
      const auto run = [&] {
        const auto model = records.load();
        model->forward(x, model->sample_integers());
      };
      ++(survives(run) ? ran : refused);
    }
  }
  EXPECT_GT(ran, 30);
  EXPECT_GT(refused, 100);
}

}  // namespace
