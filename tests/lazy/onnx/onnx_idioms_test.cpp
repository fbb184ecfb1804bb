// What real models do besides calling layers: tables, constants, masks, draws and packed sequences.

#include "support/logs.h"
#include "support/onnx_files.h"

namespace onnx_idioms_test {

namespace rnn = nn::utils::rnn;
using support::close_to;
using support::OnnxFile;
using support::refuses;
using testing::ElementsAre;
using testing::HasSubstr;
using torch::indexing::Slice;

const bg::Dim batch("batch", 1, 3), length("length", 1, 12);

/// A model with members of the usual kinds, whose forward is given.
struct Model : nn::Module {
  using Body = std::function<Tensor(Model&, const Tensor&)>;
  explicit Model(Body function) : body(std::move(function)) { eval(); }
  Tensor forward(const Tensor& x) { return body(*this, x); }

  Body body;
  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
  Tensor buffer = register_buffer("buffer", torch::linspace(0.5, 2, 4));
  Tensor table;
  int64_t rows = 0;
  std::vector<Tensor> tables;
};

Tensor named_input() { return bg::lazy_tensor({batch, length, 4}); }

/// Passes if the model exports as a file of x alone, which equals eager at all sizes, and if the
/// export leaves it as it was. `earlier` is the length of a call before the export.
testing::AssertionResult exports(const Model::Body& body, int64_t earlier = 0) {
  const torch::NoGradGuard no_grad;
  for (const Tensor& example : {named_input(), torch::randn({2, 5, 4})}) {
    const auto model = support::seeded<Model>(body);
    if (earlier > 0) model->forward(torch::randn({1, earlier, 4}));
    const auto state = [&] {
      return std::tuple(model->table.unsafeGetTensorImpl(), model->rows, model->tables.size());
    };
    const auto before = state();
    const std::vector<Tensor> tensors = support::state_of(*model);
    const OnnxFile file(bg::wrap(model).trace(example));
    if (state() != before || !support::same_bits(tensors, support::state_of(*model)))
      return testing::AssertionFailure() << "the model has changed";
    if (file.inputs().size() + file.outputs().size() != 2)
      return testing::AssertionFailure()
             << testing::PrintToString(file.inputs()) << testing::PrintToString(file.outputs());
    for (const auto& [rows, columns] : {std::pair(2, 5), {1, 1}, {3, 12}, {1, 7}, {2, 5}}) {
      if (!bg::is_lazy(example) && columns != 5) continue;
      for (const Tensor& x : {torch::randn({rows, columns, 4}), -torch::rand({rows, columns, 4}),
                              torch::rand({rows, columns, 4})}) {
        if (auto same = close_to({model->forward(x)}, file({x})); !same)
          return same << " for " << x.sizes();
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult is_refused(const Model::Body& body, const std::vector<std::string>& parts,
                                    const Tensor& example = torch::randn({2, 5, 4})) {
  return refuses([&] { OnnxFile{bg::wrap(std::make_shared<Model>(body)).trace(example)}; }, parts);
}

Tensor angles(int64_t rows) { return torch::outer(torch::arange(rows), torch::arange(4) * 0.3); }

TEST(OnnxIdioms, ATableThatTheFirstCallMakesIsExported) {
  std::vector<Model::Body> bodies{[](Model& m, const Tensor& x) {
                                    if (!m.table.defined()) m.table = angles(20).cos() * m.buffer;
                                    return x * m.table.index({Slice(0, x.size(1))});
                                  },
                                  [](Model& m, const Tensor& x) {
                                    if (x.size(1) > m.rows)
                                      m.table = angles(m.rows = x.size(1)).sin();
                                    return x + m.table.index({Slice(0, x.size(1))});
                                  },
                                  [](Model& m, const Tensor& x) {
                                    if (!m.table.defined() || m.table.size(0) != x.size(1))
                                      m.table = torch::ones({x.size(1), x.size(1)}).tril();
                                    return m.table.matmul(x);
                                  },
                                  [](Model& m, const Tensor& x) {
                                    if (m.rows != x.size(1)) m.table = angles(m.rows = x.size(1));
                                    return x - m.table;
                                  },
                                  [](Model& m, const Tensor& x) {
                                    if (m.tables.empty())
                                      m.tables = {angles(12).cos(),
                                                  angles(12).lgamma().nan_to_num(0, 0)};
                                    return x * m.tables[0].narrow(0, 0, x.size(1)) + m.tables[1][3];
                                  },
                                  [](Model& m, const Tensor& x) {
                                    if (std::exchange(m.rows, 1) == 0) m.buffer.mul_(3);
                                    return x * m.buffer;
                                  }};
  bodies.emplace_back([](Model& m, const Tensor& x) {
    if (!m.table.defined()) m.table = angles(12).type_as(x) + m.layer(x).new_ones({4});
    return x * m.table.narrow(0, 0, x.size(1));
  });
  bodies.emplace_back([](Model& m, const Tensor& x) {
    if (!m.table.defined() || m.table.size(0) != x.size(1)) m.table = angles(x.size(1));
    if (m.tables.empty() || m.tables[0].size(0) != x.size(0))
      m.tables = {angles(x.size(0)).unsqueeze(1)};
    return x * m.table + m.tables[0];
  });
  for (size_t i = 0; i < bodies.size(); ++i) {
    for (const int64_t earlier : {0, 1, 5, 12})
      EXPECT_TRUE(exports(bodies[i], earlier)) << i << " after " << earlier;
  }
}

TEST(OnnxIdioms, ATableThatCannotBeTakenBackIsExportedToo) {
  const auto model = std::make_shared<Model>([](Model& m, const Tensor& x) {
    if (!m.table.defined()) m.table = m.register_buffer("table", angles(12));
    return x + m.table.narrow(0, 0, x.size(1));
  });
  const OnnxFile file(bg::wrap(model).trace(named_input()));
  const Tensor x = torch::randn({2, 7, 4});
  EXPECT_TRUE(close_to({model->forward(x)}, file({x})));
}

TEST(OnnxIdioms, WhatTheFirstCallTakesFromItsArgumentsOrDrawsNeedsARealCall) {
  const std::vector<Model::Body> bodies{
      [](Model& m, const Tensor& x) {
        return x - (m.table.defined() ? m.table : m.table = x.mean(at::IntArrayRef{0, 1}));
      },
      [](Model& m, const Tensor& x) {
        return x * (m.table.defined() ? m.table : m.table = torch::randn({4}));
      },
      [](Model& m, const Tensor& x) {
        return x - (std::exchange(m.rows, 1) == 0 ? m.buffer.copy_(x.mean(at::IntArrayRef{0, 1}))
                                                  : m.buffer);
      }};
  for (const Model::Body& body : bodies) {
    EXPECT_TRUE(is_refused(
        body, {"the first call keeps a tensor", "onnx_idioms_test.cpp:", "Call the model once"}));
    EXPECT_TRUE(exports(body, /*earlier=*/3));
  }
}

TEST(OnnxIdioms, ATableThatFollowsTheSizeOfTheFirstCallNeedsThatCall) {
  const std::vector<Model::Body> bodies{
      [](Model& m, const Tensor& x) {
        if (x.size(1) > m.rows) m.table = angles(m.rows = x.size(1)) / x.size(1);
        return x + m.table.narrow(0, 0, x.size(1));
      },
      [](Model& m, const Tensor& x) { return x / (m.rows == 0 ? m.rows = x.size(1) : m.rows); }};
  for (const Model::Body& body : bodies) {
    EXPECT_TRUE(is_refused(body, {"other values after a first call", "onnx_idioms_test.cpp:"},
                           named_input()));
    EXPECT_TRUE(exports(body, /*earlier=*/12));
  }
}

TEST(OnnxIdioms, ACounterBesideATableIsRefusedAndLeftAsItWas) {
  const auto model = std::make_shared<Model>([](Model& m, const Tensor& x) {
    if (!m.table.defined()) m.table = angles(1);
    return ++m.rows > 100 ? x : x + m.table;
  });
  EXPECT_TRUE(
      refuses([&] { OnnxFile{bg::wrap(model).trace(named_input())}; }, {"Keep state in tensors"}));
  EXPECT_EQ(model->rows, 0);
  EXPECT_FALSE(model->table.defined());
}

TEST(OnnxIdioms, StateThatTheFirstCallMakesIsAnInput) {
  const auto model = std::make_shared<Model>([](Model& m, const Tensor& x) {
    if (!m.table.defined()) m.table = torch::zeros({4});
    return m.table = m.table * 0.5 + x;
  });
  const Tensor x = torch::randn({4});
  const OnnxFile file(bg::wrap(model).trace(x));
  Tensor state = torch::zeros({4});
  for (int call = 0; call < 3; ++call) {
    state = file({x, state})[1];
    EXPECT_TRUE(close_to({model->forward(x)}, {state}));
  }
}

TEST(OnnxIdioms, StateInAVectorThatTheFirstCallFillsIsAnInputToo) {
  const auto model = std::make_shared<Model>([](Model& m, const Tensor& x) {
    if (m.tables.empty()) m.tables = {torch::zeros({4}), torch::ones({4})};
    m.tables[0] = m.tables[0] * 0.5 + x.sum(at::IntArrayRef{0, 1});
    return m.tables[0] * m.tables[1];
  });
  const OnnxFile file(bg::wrap(model).trace(named_input()));
  EXPECT_TRUE(model->tables.empty());
  std::vector<Tensor> last(2, torch::zeros({4}));
  for (int64_t size = 1; size < 4; ++size) {
    const Tensor x = torch::randn({2, size, 4});
    last = file({x, last[1]});
    EXPECT_TRUE(close_to({model->forward(x)}, {last[0]}));
  }
}

TEST(OnnxIdioms, AReadOfAConstantIsFoldedAsItIsAtTheExport) {
  const Model::Body clamps = [](Model& m, const Tensor& x) {
    return x.clamp(-m.buffer[0].item<float>(), m.buffer[0].item<float>());
  };
  EXPECT_TRUE(exports(clamps));
  EXPECT_TRUE(exports([](Model& m, const Tensor& x) { return x.index({"...", m.buffer > 0.7}); }));
  EXPECT_TRUE(exports([](Model& m, const Tensor& x) {
    return x.matmul(torch::linalg_matrix_exp(m.layer->weight));
  }));
  const auto model = std::make_shared<Model>(clamps);
  const Tensor x = torch::randn({9});
  const auto traced = bg::wrap(model).trace(x);
  model->buffer.fill_(0.1);
  EXPECT_TRUE(close_to({x.clamp(-0.1, 0.1)}, OnnxFile(traced)({x})));
  EXPECT_TRUE(
      is_refused([](Model& m, const Tensor& y) { return y * m.buffer.add_(1)[0].item<float>(); },
                 {"values to C++ code"}));
}

TEST(OnnxIdioms, AReadThroughAPointerIsAsItIsAtTheExport) {
  const auto model = std::make_shared<Model>(
      [](Model& m, const Tensor& x) { return x * m.buffer.data_ptr<float>()[0]; });
  const Tensor x = torch::randn({9});
  const auto traced = bg::wrap(model).trace(x);
  model->buffer.fill_(9);
  EXPECT_TRUE(close_to({x * 9}, OnnxFile(traced)({x})));
}

TEST(OnnxIdioms, AWeightThatForwardMasksIsStored) {
  const Model::Body zeroes = [](Model& m, const Tensor& x) {
    m.layer->weight.data().select(1, 0).zero_();
    return m.layer(x);
  };
  EXPECT_TRUE(exports(zeroes));
  EXPECT_TRUE(exports([](Model& m, const Tensor& x) {
    m.layer->weight.data().mul_(torch::ones({4, 4}).tril()).clamp_(-0.3, 0.3);
    return m.layer(x);
  }));
  EXPECT_TRUE(exports([](Model& m, const Tensor& x) {
    m.layer->weight.data().copy_(m.layer->weight * torch::ones({4, 4}).tril());
    return m.layer(x);
  }));
  const OnnxFile file(bg::wrap(std::make_shared<Model>(zeroes)).trace(torch::ones({2, 4})));
  EXPECT_THAT(file.weights(), testing::UnorderedElementsAre("layer.weight", "layer.bias"));
  const auto flags = std::make_shared<Model>([](Model& m, const Tensor& x) {
    const Tensor y = x * m.buffer;
    m.buffer.zero_();
    return y;
  });
  EXPECT_THAT(OnnxFile(bg::wrap(flags).trace(torch::ones({4}))).outputs(),
              ElementsAre("output[4]", "buffer.out[4]"));
  const auto decays =
      std::make_shared<Model>([](Model& m, const Tensor& x) { return x * m.buffer.mul_(0.5); });
  EXPECT_THAT(OnnxFile(bg::wrap(decays).trace(torch::ones({4}))).inputs(),
              ElementsAre("input0[4]", "buffer[4]"));
}

TEST(OnnxIdioms, AWriteMayComeBeforeAReshapeThatCopiesAtSomeSizes) {
  EXPECT_TRUE(exports([](Model& m, const Tensor& x) {
    return m.layer(x).relu_().transpose(0, 1).reshape({-1, 4}) * 2;
  }));
  const Model::Body writes_after = [](Model& m, const Tensor& x) {
    Tensor y = m.layer(x);
    const Tensor flat = y.transpose(0, 1).reshape({-1, 4});
    y.relu_();
    return flat * 2;
  };
  EXPECT_TRUE(is_refused(writes_after, {"copies at some sizes only"}, named_input()));
}

TEST(OnnxIdioms, SizesThatDependOnValuesExportWhereForwardPassesThemOn) {
  const std::vector<Model::Body> bodies{
      [](Model& m, const Tensor& x) { return m.layer(x.index({x.sum(2) > 0})); },
      [](Model&, const Tensor& x) {
        return torch::stack({x.index({x > 0}), x.exp().masked_select(x > 0)}, 1);
      },
      [](Model&, const Tensor& x) {
        return torch::cat({x.index({x > 0}), x.index({~(x > 0)})}).view_as(x);
      },
      [](Model&, const Tensor& x) {
        const Tensor keep = x.select(2, 0) > 0;
        return x.masked_select(keep.unsqueeze(2)).view({-1, 4}) + keep.nonzero().sum(1, true);
      },
      [](Model&, const Tensor& x) {
        const Tensor some = x.index({x > 0});
        return some.index({some < 1}) / (some.size(0) + 1);
      },
      [](Model& m, const Tensor& x) {
        Tensor y = x.clone();
        for (int64_t expert = 0; expert < 4; ++expert) {
          const auto places = torch::where(x.argmax(2) == expert);
          y.index_put_({places[0], places[1]}, m.layer(x.index({places[0], places[1]})) * expert);
        }
        return y;
      },
      [](Model& m, const Tensor& x) { return x.clone().index_put_({x.sum(2) > 0}, m.buffer); }};
  for (size_t i = 0; i < bodies.size(); ++i) EXPECT_TRUE(exports(bodies[i])) << i;
}

TEST(OnnxIdioms, ABranchOnSuchASizeIsRefused) {
  for (const int64_t count : {0, 1, 29}) {
    const Model::Body body = [count](Model&, const Tensor& x) {
      const Tensor some = x.index({x > 0});
      return some.size(0) == count ? some.sin() : some.cos();
    };
    for (const Tensor& example : {named_input(), torch::randn({2, 5, 4})})
      EXPECT_TRUE(is_refused(
          body, {c10::str("count0=", count), "onnx_idioms_test.cpp:", "depends on values"},
          example));
  }
  EXPECT_TRUE(is_refused(
      [](Model&, const Tensor& x) { return x.nonzero().sum().item<int64_t>() > 0 ? x : -x; },
      {"hands a tensor's values to C++ code"}));
}

TEST(OnnxIdioms, CountsThatForwardRejectsHideNoBranch) {
  const Model::Body at_one_length = [](Model&, const Tensor& x) {
    const Tensor rows = x.index({x > 0}).view({-1, 4});
    return x.size(1) == 8 ? rows.sin() : rows.cos();
  };
  EXPECT_TRUE(is_refused(at_one_length, {"length=8"}, named_input()));
  const Model::Body after_index_add = [](Model&, const Tensor& x) {
    const Tensor rows = torch::where(x.flatten() > 0)[0];
    const Tensor sums =
        x.flatten().index_add(0, rows, x.take(rows)).clone().index_add_(0, rows, x.take(rows));
    return rows.size(0) == 0 ? sums.sin() : sums.cos();
  };
  EXPECT_TRUE(is_refused(after_index_add, {"count0=0"}));
}

TEST(OnnxIdioms, UnderBoundsCountsAndTablesGrowBeyondTheLargestPoint) {
  const bg::Dim a("a", 1, 20), b("b", 1, 20);
  const auto model = std::make_shared<Model>([](Model& m, const Tensor& x) {
    if (x.size(1) > m.rows) m.table = torch::arange(m.rows = x.size(1));
    const Tensor some = (x + m.table.narrow(0, 0, x.size(1))).index({x > 0});
    return std::get<0>(some.topk(std::min<int64_t>(some.size(0), 100))).tanh().cumprod(0);
  });
  const OnnxFile file(bg::wrap(model).trace(bg::lazy_tensor({a, b.where(a + b <= 21)})));
  for (const Tensor& x : {torch::rand({10, 11}), torch::randn({1, 20}), torch::randn({20, 1})})
    EXPECT_TRUE(close_to({model->forward(x)}, file({x})));
}

TEST(OnnxIdioms, ATraceWithAssumedSizesIsCalledLikeEager) {
  const auto model =
      std::make_shared<Model>([](Model&, const Tensor& x) { return x.index({x > 0}); });
  const auto traced = bg::wrap(model).trace(named_input());
  EXPECT_THAT(c10::str(traced.graph()), HasSubstr("count0 depends on values"));
  const Tensor x = torch::randn({3, 12, 4});
  EXPECT_TRUE(support::same_bits(model->forward(x), traced(x)));
  EXPECT_TRUE(support::same_bits(model->forward(x), traced.at({})(x)));
  EXPECT_TRUE(close_to({model->forward(x)}, OnnxFile(traced.at({}))({x})));
}

struct Tagger : nn::Module {
  std::vector<Tensor> forward(const Tensor& x, const Tensor& lengths) {
    auto [packed, state] = lstm->forward_with_packed_input(
        rnn::pack_padded_sequence(x, lengths, true, /*enforce_sorted=*/false));
    const auto [again, last] = gru->forward_with_packed_input(packed);
    const auto [padded, found] = rnn::pad_packed_sequence(again, true, -1);
    return {padded, found, std::get<1>(state), last,
            std::get<0>(rnn::pad_packed_sequence(packed, false, 0, x.size(1)))};
  }
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM(nn::LSTMOptions(4, 3).num_layers(2).bidirectional(true)));
  nn::GRU gru = register_module("gru", nn::GRU(6, 2));
};

TEST(OnnxIdioms, PackedSequencesExport) {
  const auto model = std::make_shared<Tagger>();
  model->eval();
  const auto net = bg::wrap(model);
  const OnnxFile named(net.trace(named_input(), bg::lazy_tensor({batch}, torch::kLong)));
  const Tensor x = torch::randn({3, 7, 4});
  const OnnxFile fixed(net.trace(x, torch::tensor({7, 2, 3})));
  for (const Tensor& lengths :
       {torch::tensor({2, 7, 4}), torch::tensor({1, 1, 1}), torch::tensor({5, 2, 5})}) {
    EXPECT_TRUE(close_to(model->forward(x, lengths), named({x, lengths})));
    EXPECT_TRUE(close_to(model->forward(x, lengths), fixed({x, lengths})));
  }
}

TEST(OnnxIdioms, ComplexRotationsAndSpectrogramsExport) {
  EXPECT_TRUE(exports([](Model&, const Tensor& x) {
    const Tensor turns = torch::polar(torch::ones({x.size(1), 2}), angles(x.size(1)).slice(1, 2));
    return torch::view_as_real(torch::view_as_complex(x.unflatten(2, {2, 2})) * turns).flatten(2);
  }));
  EXPECT_TRUE(exports([](Model&, const Tensor& x) {
    const Tensor window = torch::hann_window(4);
    return torch::stft(x.flatten(1), 4, 2, 4, window, true, "reflect", false, true, true)
        .abs()
        .pow(2);
  }));
  EXPECT_TRUE(exports(
      [](Model&, const Tensor& x) { return torch::real(torch::fft::fft2(x)).cumprod(1).tanh(); }));
}

/// Returns the largest gap between the two samples' distribution functions.
double distance(const Tensor& a, const Tensor& b) {
  const Tensor places = torch::cat({a.flatten(), b.flatten()}).to(at::kDouble);
  const auto share = [&](const Tensor& x) {
    return torch::searchsorted(std::get<0>(x.flatten().to(at::kDouble).sort()), places, false,
                               true) /
           x.numel();
  };
  return (share(a) - share(b)).abs().max().item<double>();
}

TEST(OnnxIdioms, DrawsHaveEagersDistributionsAndAreReported) {
  const std::vector<std::function<Tensor(const Tensor&)>> draws{
      [](const Tensor& x) { return torch::randn_like(x) - torch::randn_like(x); },
      [](const Tensor& x) { return torch::rand(x.sizes()) * torch::rand_like(x, torch::kHalf); },
      [](const Tensor& x) { return at::normal(x, x + 1) + torch::empty_like(x).uniform_(-3, 1); },
      [](const Tensor& x) { return torch::randint(-2, 5, x.sizes()) + x.clone().random_(3); },
      [](const Tensor& x) { return x.bernoulli() + 2 * x.clone().bernoulli_(0.2); },
      [](const Tensor& x) {
        return torch::dropout(x, 0.3, true) + torch::feature_dropout(x, 0.5, true);
      },
      [](const Tensor& x) { return nn::functional::gumbel_softmax(x); },
      [](const Tensor& x) {
        return x.multinomial(2).select(1, 1) + 4 * x.multinomial(3, true).sum(1);
      },
      [](const Tensor& x) { return torch::randperm(x.size(0)).diff(); }};
  const Tensor x = torch::tensor({0.1, 0.9, 0.0, 0.5}).expand({20'000, 4}).contiguous();
  for (size_t i = 0; i < draws.size(); ++i) {
    std::optional<OnnxFile> file;
    const auto model =
        std::make_shared<Model>([&](Model&, const Tensor& y) { return draws[i](y); });
    EXPECT_THAT(support::logged_by([&] { file.emplace(bg::wrap(model).trace(x)); }),
                HasSubstr("draws other random numbers"));
    EXPECT_THAT(file->metadata().at("blockgraph.random"), HasSubstr("onnx_idioms_test.cpp:"));
    const Tensor first = (*file)({x})[0];
    // Two samples of this size from one distribution are this far apart less than once in 1e7
    // times.
    EXPECT_LT(distance(first, draws[i](x)), 0.03) << i;
    EXPECT_FALSE(first.equal((*file)({x})[0])) << i;
  }
}

TEST(OnnxIdioms, KnownHardValuesAreRight) {
  const auto gives = [](const std::function<Tensor(Tensor)>& forward, const Tensor& x,
                        const Tensor& expected) {
    const auto model = std::make_shared<Model>([&](Model&, const Tensor& y) { return forward(y); });
    return close_to({expected}, OnnxFile(bg::wrap(model).trace(x))({x}));
  };
  using torch::tensor;
  const Tensor infinite = tensor(std::numeric_limits<float>::infinity());
  EXPECT_TRUE(
      gives([](const Tensor& x) { return (-x.expm1()).log(); }, tensor(-1e-8), tensor(-18.4207)));
  EXPECT_TRUE(gives([](const Tensor& x) { return x.erfc().log(); }, tensor(4.0), tensor(-17.9878)));
  EXPECT_TRUE(gives([](const Tensor& x) { return x.__rshift__(31); }, tensor(-7, at::kInt),
                    tensor(-1, at::kInt)));
  EXPECT_TRUE(gives([](const Tensor& x) { return x.clamp_min(0); }, infinite, infinite));
  EXPECT_TRUE(gives([](const Tensor& x) { return x.clamp_min(0); }, tensor({3000000000L, 5L}),
                    tensor({3000000000L, 5L})));
  EXPECT_TRUE(gives([](const Tensor& x) { return x * torch::linspace(0, 61, 8, at::kLong)[7]; },
                    tensor(1), tensor(61)));
  EXPECT_TRUE(gives(
      [](const Tensor& x) {
        return torch::upsample_bilinear2d(x, {}, false, at::ArrayRef{1.25, 1.25}).flatten()[21];
      },
      torch::arange(24.0).view({1, 1, 3, 8}), tensor(16.7)));
  EXPECT_TRUE(gives(
      [](const Tensor& x) {
        return torch::max_pool2d(torch::constant_pad_nd(x, {0, 1, 0, 1}), 2, 1).flatten()[3];
      },
      -torch::arange(1.0, 5.0).view({1, 1, 2, 2}), tensor(0.0)));
}

TEST(OnnxIdioms, AFileHasWhatHooksCompute) {
  const auto model =
      support::seeded<Model>([](Model& m, const Tensor& x) { return m.layer(x).tanh(); });
  const auto net = bg::wrap(model);
  const Tensor adapter = net["layer"].register_parameter("adapter", torch::randn({4, 4}));
  net["layer"].register_forward_hook([&](const bg::HookCall& call, const Tensor& y) {
    return y + call.inputs()[0].matmul(adapter);
  });
  const Tensor x = torch::randn({2, 7, 4});
  EXPECT_TRUE(close_to({(model->layer(x) + x.matmul(adapter)).tanh()},
                       OnnxFile(net.trace(named_input()))({x})));
}

}  // namespace onnx_idioms_test
