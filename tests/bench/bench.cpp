// Prints the figures of docs/performance.md. Each ratio comes from one run, with its two sides
// interleaved, on one thread.

#include <blockgraph/blockgraph.h>

#include <filesystem>
#include <iostream>

#include "measure.h"
#include "models/gpt2.h"
#include "models/llama.h"
#include "models/resnet.h"
#include "support/browser.h"
#include "tiny_ops.h"

namespace {

namespace bg = blockgraph;
namespace nn = torch::nn;
using namespace bench;

/// First, while the process has done nothing but load libtorch.
void giant_model() {
  double time = 0;
  models::Llama model(nullptr);
  const double memory = peak_megabytes([&] {
    time = milliseconds([&] {
      model = bg::defer([] { return models::Llama(models::llama_70b()); });
      bg::wrap(model).trace(bg::lazy_tensor({8, 4096}, torch::kLong));
    });
  });
  report("LLaMA 70B: defer, wrap and first trace", time, "ms (target: under 1000)");
  report("LLaMA 70B: peak memory above an empty process", memory, "MB (target: under 100)");
  const auto net = bg::wrap(model);
  report("LLaMA 70B: materialize the last layer's k_proj",
         milliseconds([&] { bg::materialize(net["model.layers.79.self_attn.k_proj"]); }), "ms");

  const bg::Graph graph = net.trace(bg::lazy_tensor({8, 4096}, torch::kLong)).graph();
  const auto page = std::filesystem::current_path() / "llama_70b.html";
  report("LLaMA 70B: write the page", milliseconds([&] { bg::draw(graph, page); }),
         "ms (target: under 3000)");
  report("LLaMA 70B: its size", static_cast<double>(std::filesystem::file_size(page)) / 1e6,
         "MB (target: under 5)");
  if (const auto browser = support::Browser::start())
    report("LLaMA 70B: open it in Chromium", milliseconds([&] { browser->open(page); }),
           "ms (target: under 1000)");
  std::filesystem::remove(page);
}

template <class Model>
void trace_and_call(const std::string& name, Model model, const torch::Tensor& x, int rounds) {
  const auto net = bg::wrap(model);
  const auto traced = net.trace(x);
  const bg::Program program(traced.graph());
  const auto edited = traced.transform([](bg::GraphEditor& /*editor*/) {});
  const std::vector<std::function<torch::Tensor()>> calls{
      [&] { return model->forward(x); }, [&] { return traced(x); }, [&] { return program({x})[0]; },
      [&] { return edited(x); }};
  for (const bool trains : {true, false}) {
    const torch::AutoGradMode grad(trains);
    std::vector<std::function<void()>> runs;
    for (const auto& call : calls)
      runs.emplace_back([&] { trains ? call().sum().backward() : void(call()); });
    const auto seconds = medians(runs, rounds);
    for (size_t i = 1; const char* way : {"a trace", "a Program", "an edited trace"})
      report(name + (trains ? ": training step of " : ": forward of ") + way,
             seconds[i++] / seconds[0], "times eager");
  }
}

void scaling() {
  const torch::Tensor x = torch::ones(4);
  using Traced = bg::Traced<torch::Tensor>;
  struct Job {
    nn::Sequential model;
    Traced traced;
  };
  const auto job = [&](int ops) {
    const nn::Sequential model = tiny_ops(ops);
    return Job{model, bg::wrap(model).trace(x)};
  };
  const Job small = job(10'000);
  const Job large = job(100'000);
  const auto compare = [&](const std::string& name, const std::function<void(const Job&)>& work) {
    const std::vector<Action> actions{[&] { work(small); }, [&] { work(large); }};
    const double memory = peak_megabytes(actions[1]) / peak_megabytes(actions[0]);
    const auto times = medians(actions, 6);
    report(name + ", 100,000 ops against 10,000", times[1] / times[0],
           c10::str("times the time (", std::lround(times[1]), " ms)"));
    report(name + ", 100,000 ops against 10,000", memory, "times the memory");
  };
  compare("Wrap and trace", [&](const Job& j) { bg::wrap(j.model).trace(x); });
  compare("Sort", [](const Job& j) {
    const bg::Graph& graph = j.traced.graph();
    bg::toposort(graph, {}, {graph.outputs()[0]});
  });
  compare("The four passes", [](const Job& j) {
    j.traced.transform([](bg::GraphEditor& editor) {
      bg::eliminate_dead_code(editor);
      bg::eliminate_common_subexpressions(editor);
      bg::fold_constants(editor);
      bg::rewrite_in_place(editor);
    });
  });
  compare("Summary", [](const Job& j) { j.traced.summary(); });
}

void guard_cost() {
  constexpr int kGuards = 1'000'000;
  const nn::Module module;
  const double time = medians({[&] {
                                for (int i = 0; i < kGuards; ++i)
                                  const bg::ScopeGuard guard(module);
                              }},
                              5)[0];
  report("A ScopeGuard outside tracing", time * 1e6 / kGuards, "ns");
}

void loading() {
  const auto file = std::filesystem::current_path() / "bench.safetensors";
  bg::save_weights(bg::wrap(models::Gpt2()), file);
  const auto net = bg::wrap(bg::defer([] { return models::Gpt2(); }));
  const double peak = peak_megabytes([&] { bg::load_weights(net, file); });
  report("GPT-2: peak memory of loading into a deferred model",
         peak * 1e6 / static_cast<double>(std::filesystem::file_size(file)), "times the file");
  std::filesystem::remove(file);
}

}  // namespace

int main() try {
  giant_model();
  torch::set_num_threads(1);
  trace_and_call("ResNet-50, 1x3x224x224", models::resnet50(), torch::randn({1, 3, 224, 224}), 20);
  trace_and_call("GPT-2, 1x64", models::Gpt2(), torch::randint(50257, {1, 64}, torch::kLong), 12);
  trace_and_call("1,000 ops on 4 floats", tiny_ops(1000), torch::ones(4), 101);
  scaling();
  guard_cost();
  loading();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
