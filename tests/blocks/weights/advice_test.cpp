// Each test reads an error as a user would, does what it says, and checks the values that result.

#include <regex>

#include "blocks/weights/samples.h"
#include "models/gpt2.h"

namespace advice_test {

using namespace samples;
using testing::HasSubstr;
using testing::Not;

class Advice : public testing::Test {
 protected:
  void store(const Tensors& tensors) const { bg::save_weights(holding(tensors), file); }
  std::string refusal(const bg::Part& part, const bg::LoadOptions& options = {}) const {
    return refusal_of(part, file, options);
  }

  support::Scratch scratch;
  fs::path file = scratch / "model.safetensors";
};

/// Returns the options that do all that the lines with "would fit if" say.
bg::LoadOptions following(const std::string& message) {
  const std::regex line(
      R"re(would fit if (prefix were|map_key \w+) "([^"]*)"(?: by "([^"]*)")?)re");
  bg::LoadOptions options;
  for (std::sregex_iterator it(message.begin(), message.end(), line), end; it != end; ++it) {
    const std::string how = (*it)[1], first = (*it)[2], second = (*it)[3];
    if (how == "prefix were") {
      options.prefix = first;
      continue;
    }
    options.map_key = [=, earlier = options.map_key](const std::string& key) {
      std::string path = earlier ? earlier(key)->path : key;
      if (how == "map_key put") return bg::KeyMapping{first + path};
      if (const size_t at = path.find(first); at != path.npos)
        path.replace(at, first.size(), second);
      return bg::KeyMapping{path};
    };
  }
  return options;
}

bg::KeyMap skipping(const std::string& skipped) {
  return [=](const std::string& key) {
    return key == skipped ? std::nullopt : std::optional(bg::KeyMapping{key});
  };
}

Tensors blank(Tensors tensors) {
  for (auto& [key, tensor] : tensors) tensor = torch::zeros_like(tensor);
  return tensors;
}

TEST_F(Advice, EachRenamingGivesTheRightValues) {
  const std::vector<Tensor> values{torch::rand({2, 3}), torch::rand(2), torch::rand(4),
                                   torch::rand(4)};
  const auto under = [&](const std::vector<std::string>& keys, const std::string& prefix = "") {
    Tensors tensors;
    for (size_t i = 0; i < keys.size(); ++i) tensors[prefix + keys[i]] = values[i];
    return tensors;
  };
  const std::vector<std::string> paths{"body.fc.weight", "body.fc.bias", "body.norm.weight",
                                       "body.norm.bias"};
  for (const Tensors& stored : {
           under(paths, "transformer."),
           under({"fc.weight", "fc.bias", "norm.weight", "norm.bias"}),
           under({"body.dense.weight", "body.dense.bias", paths[2], paths[3]}),
           under({"body.dense.weight", "body.dense.bias", paths[2], paths[3]}, "module."),
           under({"body._orig_mod.fc.weight", "body._orig_mod.fc.bias", paths[2], paths[3]}),
           under({paths[0], paths[1], "body.norm.gamma", "body.norm.beta"}),
       }) {
    store(stored);
    const auto net = holding(blank(under(paths)));
    const std::string message = refusal(net);
    ASSERT_EQ(refusal(net, following(message)), "") << message;
    EXPECT_TRUE(holds(net, under(paths))) << message;
  }
}

TEST_F(Advice, ARenamingWorksInsideAWrappedAndNestedStateDict) {
  const auto outer = std::make_shared<nn::Module>();
  outer->register_module("body", make());
  for (const char* name : {"training.ckpt", "beside.pt"}) {
    const auto net = bg::wrap(outer);
    bg::load_weights(net, sample(name), following(refusal_of(net, sample(name))));
    EXPECT_TRUE(is_numbered(net));
  }
}

TEST_F(Advice, NoRenamingIsGuessedThatCouldGiveOtherValues) {
  const Tensor square = torch::rand({2, 2});
  const auto net = holding({{"fc.weight", square}});
  for (const Tensors& stored : std::vector<Tensors>{
           {{"fc.kernel", square}},
           {{"fc.running_var", square}},
           {{"dense.weight_v", square}},
           {{"query.weight", square}, {"key.weight", square}},
           {{"student.fc.weight", square}, {"teacher.fc.weight", square}},
       }) {
    store(stored);
    EXPECT_THAT(refusal(net), AllOf(HasSubstr("1 missing"), Not(HasSubstr("would fit"))));
  }
  store({{"dense.weight", square}});
  EXPECT_THAT(refusal(net), AllOf(HasSubstr("would fit"), HasSubstr("stored transposed")));
}

/// Returns whether a line about shapes lists `key`, by itself or with stars for its indices.
bool lists(const std::string& message, const std::string& key) {
  const std::string starred = std::regex_replace(key, std::regex(R"(\.\d+\.)"), ".*.");
  return message.find(' ' + key) != message.npos || message.find(' ' + starred) != message.npos;
}

TEST_F(Advice, TransposingWhatIsListedGetsTheSquareMatricesRightToo) {
  for (const int64_t layers : {2, 24}) {
    // The position embedding is square as well, and is not transposed.
    const models::Gpt2Config config{
        .vocabulary = 5, .context = 4, .width = 4, .layers = layers, .heads = 1};
    Tensors own, stored;
    for (const auto& item : models::Gpt2(config)->named_parameters()) {
      const Tensor tensor = own[item.key()] = item.value().detach();
      stored[item.key()] = item.key().find(".c_") != std::string::npos ? tensor.t() : tensor;
    }
    store(stored);
    const auto net = bg::wrap(models::Gpt2(config));
    std::set<std::string> transposed;
    const auto map_key = [&](const std::string& key) {
      return bg::KeyMapping{key, transposed.contains(key)};
    };
    int rounds = 0;
    for (std::string message; !(message = refusal(net, {.map_key = map_key})).empty(); ++rounds) {
      ASSERT_LT(rounds, 4);
      ASSERT_THAT(message, HasSubstr("are right, transpose them in map_key"));
      for (const auto& [key, tensor] : stored) {
        if (lists(message, key)) transposed.insert(key);
      }
    }
    EXPECT_TRUE(holds(net, own));

    transposed.insert({"wte.weight", "wpe.weight"});
    const std::string message = refusal(net, {.map_key = map_key});
    EXPECT_THAT(message, HasSubstr("do not transpose them"));
    std::erase_if(transposed, [&](const std::string& key) { return lists(message, key); });
    bg::load_weights(net, file, {.map_key = map_key});
    EXPECT_TRUE(holds(net, own));
  }
}

TEST_F(Advice, SwappedSizesAreNotTakenForATranspose) {
  const Tensors stored{{"weight", torch::rand({2, 3})}, {"bias", torch::rand(2)}};
  store(stored);
  EXPECT_THAT(refusal(bg::wrap(nn::Linear(2, 3))),
              AllOf(HasSubstr("Check the model's sizes"), Not(HasSubstr("transpose"))));
  const auto net = bg::wrap(nn::Linear(3, 2));
  bg::load_weights(net, file);
  EXPECT_TRUE(holds(net, stored));
}

TEST_F(Advice, WhatIsAllowedOrSkippedLeavesTheRestRight) {
  const Tensors body{{"fc.weight", torch::rand(2)}};
  Tensors more = body;
  more["head.weight"] = torch::rand(3);
  store(more);
  EXPECT_THAT(refusal(holding(body)),
              HasSubstr("do not depend on them, skip them in map_key, or set allow_unexpected"));
  for (const bg::LoadOptions& options :
       {bg::LoadOptions{.map_key = skipping("head.weight")}, {.allow_unexpected = true}}) {
    const auto net = holding(blank(body));
    bg::load_weights(net, file, options);
    EXPECT_TRUE(holds(net, body));
  }

  store(body);
  const auto net = holding({{"fc.weight", torch::zeros(2)}, {"head.weight", more["head.weight"]}});
  EXPECT_THAT(refusal(net), HasSubstr("Set allow_missing if they are to stay as they are"));
  bg::load_weights(net, file, {.allow_missing = true});
  EXPECT_TRUE(holds(net, more));
}

TEST_F(Advice, AFileWithoutTensorsIsNotToBeAllowed) {
  store({});
  EXPECT_THAT(refusal(bg::wrap(make())),
              AllOf(HasSubstr("No tensor was found"), Not(HasSubstr("allow_missing"))));
}

TEST_F(Advice, ABiasThatTheModelLacksIsToBeAdded) {
  const Tensors stored{{"weight", torch::rand({2, 3})}, {"bias", torch::rand(2)}};
  store(stored);
  EXPECT_THAT(refusal(bg::wrap(nn::Linear(nn::LinearOptions(3, 2).bias(false)))),
              AllOf(HasSubstr("Add them to the model"), Not(HasSubstr("allow_unexpected"))));
  const auto net = bg::wrap(nn::Linear(3, 2));
  bg::load_weights(net, file);
  EXPECT_TRUE(holds(net, stored));
}

TEST_F(Advice, AMisnamedDictBesideTensorsThatFitIsNotPassedOver) {
  c10::impl::GenericDict outer(c10::StringType::get(), c10::AnyType::get());
  c10::Dict<std::string, Tensor> inner;
  const Tensors own{{"gain", torch::rand(1)}, {"encoder.weight", torch::rand(2)}};
  inner.insert("weight", own.at("encoder.weight"));
  outer.insert("gain", own.at("gain"));
  outer.insert("backbone", inner);
  const std::vector<char> bytes = torch::pickle_save(outer);
  std::ofstream(file).write(bytes.data(), std::ssize(bytes));
  const auto net = holding(blank(own));
  bg::load_weights(net, file, following(refusal(net, {.allow_missing = true})));
  EXPECT_TRUE(holds(net, own));
}

TEST_F(Advice, ScalesThatAreRegisteredLoadWithTheirWeights) {
  const Tensor weight = torch::tensor({1.F, 2.F});
  const Tensor scale = torch::rand(1);
  store({{"fc.weight", weight.to(torch::kFloat8_e4m3fn)}, {"fc.weight_scale", scale}});
  EXPECT_THAT(refusal(holding({{"fc.weight", weight}}), {.map_key = skipping("fc.weight_scale")}),
              HasSubstr("register the scales"));
  const Tensors own{{"fc.weight", weight}, {"fc.weight_scale", scale}};
  const auto net = holding(blank(own));
  bg::load_weights(net, file);
  EXPECT_TRUE(holds(net, own));
}

TEST_F(Advice, ATieIsUndoneOrTakesTheKeyThatIsNotSkipped) {
  const Tensors stored{{"0.weight", torch::rand({2, 1})}, {"1.weight", torch::rand({2, 1})}};
  store(stored);
  const nn::Embedding shared(2, 1);
  const auto tied = bg::wrap(nn::Sequential(shared, shared));
  EXPECT_THAT(refusal(tied), HasSubstr("Untie them, or skip the one that is not wanted"));
  bg::load_weights(tied, file, {.map_key = skipping("0.weight")});
  EXPECT_TRUE(support::same_bits(shared->weight, stored.at("1.weight")));
  const auto untied = bg::wrap(nn::Sequential(nn::Embedding(2, 1), nn::Embedding(2, 1)));
  bg::load_weights(untied, file);
  EXPECT_TRUE(holds(untied, stored));
}

TEST_F(Advice, ACloneOfAnExpandedBufferTakesAllRows) {
  const Tensors stored{{"grid", torch::rand({2, 4})}};
  store(stored);
  const Tensor expanded = torch::zeros({1, 4}).expand({2, 4});
  const auto model = std::make_shared<nn::Module>();
  model->register_buffer("grid", expanded);
  EXPECT_THAT(refusal(bg::wrap(model)), HasSubstr("Register a clone"));
  const auto cloned = holding({{"grid", expanded}});
  bg::load_weights(cloned, file);
  EXPECT_TRUE(holds(cloned, stored));
}

TEST_F(Advice, EachPrefixThatIsOfferedLoadsItsOwnStateDict) {
  const std::string message = refusal_of(bg::wrap(make()), sample("two.pt"));
  std::smatch offered;
  ASSERT_TRUE(std::regex_search(message, offered, std::regex(R"re(to "(.*)" or "(.*)")re")));
  EXPECT_TRUE(loads(sample("two.pt"), {.prefix = offered[1].str()}));
  EXPECT_TRUE(loads(sample("two.pt"), {.prefix = offered[2].str()}, 10));
}

TEST_F(Advice, TheFileThatIsToBeNamedLoads) {
  const auto net = bg::wrap(make());
  fs::copy(sample("plain.pt"), scratch / "a.pt");
  fs::copy(sample("two.pt"), scratch / "b.pt");
  EXPECT_THAT(refusal_of(net, scratch.path()), HasSubstr("(a.pt, b.pt). Name one of them"));
  EXPECT_TRUE(loads(scratch / "a.pt"));
  fs::remove(scratch / "b.pt");
  std::ofstream(scratch / "config.json") << R"({"architectures": []})";
  EXPECT_THAT(refusal_of(net, scratch / "config.json"), HasSubstr("file or its folder"));
  EXPECT_TRUE(loads(scratch.path()));
}

TEST_F(Advice, WhatIsUnpackedOrCopiedAsAdvisedLoads) {
  const auto run = [&](const std::string& command) {
    // NOLINTNEXTLINE(bugprone-command-processor): the advice is to run these programs.
    return std::system(("cd '" + scratch.path().string() + "' && " + command).c_str());
  };
  const auto net = bg::wrap(make());
  fs::copy(sample("legacy.pth"), scratch / "a.pth");
  ASSERT_EQ(run("tar cf a.tar a.pth && rm a.pth && gzip a.tar"), 0);
  EXPECT_THAT(refusal_of(net, scratch / "a.tar.gz"), HasSubstr("gzip. Unpack it first"));
  ASSERT_EQ(run("gzip -d a.tar.gz"), 0);
  EXPECT_THAT(refusal_of(net, scratch / "a.tar"), HasSubstr("unpack it first"));
  ASSERT_EQ(run("tar xf a.tar"), 0);
  EXPECT_TRUE(loads(scratch / "a.pth"));

  ASSERT_EQ(run("mkdir -p cache/snapshot && mv a.pth cache/blob && "
                "ln -s ../blob cache/snapshot/a.pth && cp -RP cache/snapshot links"),
            0);
  EXPECT_THAT(refusal_of(net, scratch / "links"), HasSubstr("`cp -L`"));
  ASSERT_EQ(run("cp -RL cache/snapshot files"), 0);
  EXPECT_TRUE(loads(scratch / "files"));
}

}  // namespace advice_test
