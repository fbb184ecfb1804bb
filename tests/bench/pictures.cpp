// Times the pictures of a long loop, of tangled graphs and of a very large model.

#include <blockgraph/blockgraph.h>
#include <sys/resource.h>

#include <filesystem>
#include <iostream>

#include "../support/tangle.h"
#include "measure.h"
#include "models/llama.h"

namespace {

using namespace bench;

struct Rnn : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    torch::Tensor h = torch::zeros({x.size(1), 64});
    for (int64_t t = 0; t < x.size(0); ++t) h = cell(x[t], h);
    return head(h);
  }
  torch::nn::GRUCell cell = register_module("cell", torch::nn::GRUCell(32, 64));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(64, 10));
};

struct Tangle : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) const { return support::tangle(x, 1000, chained); }
  bool chained = false;
};

/// The processor time of this process and of the runs of Graphviz that have ended.
double processor_milliseconds() {
  double total = 0;
  for (const auto who : {RUSAGE_SELF, RUSAGE_CHILDREN}) {
    rusage usage{};
    getrusage(who, &usage);
    for (const timeval time : {usage.ru_utime, usage.ru_stime})
      total += static_cast<double>(time.tv_sec) * 1e3 + static_cast<double>(time.tv_usec) / 1e3;
  }
  return total;
}

void time_drawing(const std::string& name, const blockgraph::Graph& graph,
                  const std::filesystem::path& file) {
  const double before = processor_milliseconds();
  report(name + ", as " + file.extension().string(),
         milliseconds([&] { blockgraph::draw(graph, file); }), "ms (target: under 5000)");
  report("  its processor time", processor_milliseconds() - before, "ms");
}

}  // namespace

int main() try {
  namespace bg = blockgraph;
  const bg::Graph loop =
      bg::wrap(std::make_shared<Rnn>()).trace(bg::lazy_tensor({10'000, 8, 32})).graph();
  for (const char* file : {"rnn.html", "rnn.svg"})
    time_drawing("A GRU of 10,000 steps", loop, file);

  for (const bool chained : {false, true}) {
    const auto tangle = std::make_shared<Tangle>();
    tangle->chained = chained;
    time_drawing(chained ? "1,000 tangled ops in a chain" : "1,000 tangled ops",
                 bg::wrap(tangle).trace(bg::lazy_tensor({4})).graph(), "tangle.svg");
  }

  const auto net = bg::wrap(bg::defer([] {
    models::Llama llama(models::llama_405b());
    llama->to(torch::kBFloat16);
    return llama;
  }));
  const auto traced = net.trace(bg::lazy_tensor({8, 8192}, torch::kLong));
  traced.balance_stages(16);
  traced.checkpoint_to_fit(traced.summary().peak_training_bytes * 2 / 3);
  for (const char* file : {"llama_405b.html", "llama_405b.svg"})
    time_drawing("LLaMA 405B on 16 stages, checkpointed", traced.graph(), file);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
