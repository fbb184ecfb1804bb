// One measurement of training on two ranks, for scale_peers.py, which has the same layers in
// Python. With no arguments it times the overhead of a step, and plan_training. usage:
// scale_benchmarks [replicas|sharded|stage|1f1b|zero_bubble seconds|megabytes|predicted]

#include <blockgraph/blockgraph.h>

#include <iostream>

#include "layers.h"
#include "measure.h"
#include "models/llama.h"

namespace {

namespace bg = blockgraph;
using bench::Action;
using bench::kMeanSquare;
using Backend = c10::intrusive_ptr<c10d::Backend>;

constexpr int64_t kReplicaWidth = 512;

auto replicated_net(bool sharded) {
  auto net = bg::wrap(bg::defer([] { return bench::transformer_layers(8, kReplicaWidth); }));
  net.config().sharded(sharded);
  return net;
}

Action replicas_step(const Backend& backend, bool sharded) {
  const auto pipeline = replicated_net(sharded).pipeline(
      kMeanSquare, {.micro_batches = 1, .backend = backend, .replicas = 2});
  const torch::Tensor x = torch::randn({4, 128, kReplicaWidth});
  pipeline.prepare(x);
  bg::materialize(pipeline.part());
  return [=, optimizer = std::make_shared<torch::optim::AdamW>(pipeline.parameters())] {
    pipeline.step(x);
    optimizer->step();
    optimizer->zero_grad();
  };
}

Action stages_step(const Backend& backend, bg::Schedule schedule) {
  const torch::nn::Sequential model = bench::transformer_layers(8);
  const auto net = bg::wrap(model);
  if (backend) net["4"].config().stage_id(1);
  const auto pipeline =
      net.pipeline(kMeanSquare, {.micro_batches = 4, .schedule = schedule, .backend = backend});
  return [=, x = torch::randn({16, 128, 256})] {
    model.ptr()->zero_grad();
    pipeline.step(x);
  };
}

double measure(const std::string& mode, const std::string& unit) {
  if (unit == "predicted") {
    const auto traced = replicated_net(mode == "sharded")
                            .trace_with(kMeanSquare, bg::lazy_tensor({4, 128, kReplicaWidth}));
    return traced.stage_report({.micro_batches = 1, .replicas = 2, .optimizer_tensors = 2})
               .stages[0]
               .peak_bytes /
           1e6;
  }
  const Backend backend = mode == "stage" ? nullptr : bg::connect_ranks();
  const auto make = [&] {
    if (mode == "replicas" || mode == "sharded") return replicas_step(backend, mode == "sharded");
    return stages_step(backend,
                       mode == "zero_bubble" ? bg::Schedule::kZeroBubble : bg::Schedule::k1F1B);
  };
  if (unit == "seconds") return bench::medians({make()}, 7)[0] / 1000;
  // The first model leaves libtorch's code and its kernels' scratch memory resident.
  make()();
  return bench::peak_megabytes([&] {
    const Action step = make();
    step();
    step();
  });
}

/// A small policy network, on which any cost of a step beyond eager's shows.
void time_small_step() {
  namespace nn = torch::nn;
  const nn::Sequential policy(nn::Linear(24, 256), nn::Tanh(), nn::Linear(256, 256), nn::Tanh(),
                              nn::Linear(256, 6));
  const torch::Tensor x = torch::randn({64, 24});
  const auto pipeline = bg::wrap(policy).pipeline(kMeanSquare);
  const auto many = [&](Action step) {
    return [&, step = std::move(step)] {
      for (int i = 0; i < 20; ++i) {
        policy.ptr()->zero_grad();
        step();
      }
    };
  };
  const std::vector<double> times = bench::medians(
      {many([&] { pipeline.step(x); }), many([&] { kMeanSquare(*policy.ptr(), x).backward(); })},
      201);
  bench::report("A step of a 24-256-256-6 policy at batch 64", times[0] / times[1],
                "of eager's time");
}

/// All that a staged step does outside its stages, for each op of each micro-batch.
void time_lazy_forwards() {
  constexpr int kMicroBatches = 16;
  const auto net = bg::wrap(bench::transformer_layers(8));
  net["4"].config().stage_id(1);
  const torch::Tensor x = torch::randn({2 * kMicroBatches, 4, 256});
  const auto pipeline =
      net.pipeline(kMeanSquare, {.micro_batches = kMicroBatches, .timeline = true});
  const auto trace = [&] { return net.trace_with(kMeanSquare, x.narrow(0, 0, 2)); };
  const auto ops = static_cast<double>(trace().graph().nodes().size());
  std::vector<double> outside;
  std::vector<double> ratios;
  for (int step = 0; step < 31; ++step) {
    net.origin().module->zero_grad();
    const double whole = bench::milliseconds([&] { pipeline.step(x); });
    const std::vector<bg::Timeline::Event> events = pipeline.timeline().events;
    const double stages = std::ranges::max(events, {}, &bg::Timeline::Event::end).end -
                          std::ranges::min(events, {}, &bg::Timeline::Event::start).start;
    outside.push_back((whole - 1000 * stages) / kMicroBatches);
    ratios.push_back(outside.back() / bench::medians({trace}, 5)[0]);
  }
  std::ranges::sort(outside);
  std::ranges::sort(ratios);
  bench::report("A repeated lazy forward in a staged step",
                1000 * outside[outside.size() / 2] / ops, "microseconds an op");
  bench::report("  the same", ratios[ratios.size() / 2], "of a warm trace's time");
}

void time_plans() {
  for (const auto& [name, config] :
       {std::pair("70B", models::llama_70b()), std::pair("405B", models::llama_405b())}) {
    const auto net = bg::wrap(bg::defer([&] {
      models::Llama llama(config);
      llama->to(torch::kBFloat16);
      return llama;
    }));
    const auto traced = net.trace(bg::lazy_tensor({1, 4096}, torch::kLong));
    double slowest = 0;
    for (const int devices : {128, 256, 720, 1024}) {
      for (const int micro_batches : {1024, 4096}) {
        slowest = std::max(slowest, bench::milliseconds([&] {
                             traced.plan_training({.devices = devices,
                                                   .device_bytes = int64_t{70} << 30,
                                                   .micro_batches = micro_batches});
                           }));
      }
    }
    bench::report(c10::str("The slowest plan for ", name, " on 128 to 1,024 devices"),
                  slowest / 1000, "s");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  torch::set_num_threads(1);
  if (argc == 3) {
    std::cout << c10::str(measure(argv[1], argv[2]), '\n');
  } else {
    time_small_step();
    time_lazy_forwards();
    time_plans();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
