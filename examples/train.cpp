// Trains a small GPT on the bytes of some text, in two checkpointed stages: on two threads, or
// under `torchrun --no-python --nproc-per-node 2` on two processes.
//
// usage: train [--steps N] [--device NAME] [--compare] [FILE_OR_FOLDER]
// --device runs the stages there. With "cuda", each process takes the GPU of its local rank.
// --compare turns dropout off, and checks each loss against eager gradient accumulation.

#include <blockgraph/blockgraph.h>

#include <charconv>
#include <filesystem>
#include <format>
#include <fstream>
#include <iostream>
#include <set>

#include "models/gpt2.h"

namespace bg = blockgraph;
namespace fs = std::filesystem;
using torch::Tensor;

namespace {

constexpr int64_t kBatch = 16;
constexpr int64_t kLength = 64;
constexpr int kMicroBatches = 4;
constexpr double kRate = 5e-4;

struct Settings {
  int steps = 200;
  bool compare = false;
  torch::Device device = torch::kCPU;
  fs::path text = BLOCKGRAPH_DOCS;
};

Settings parse(std::span<char*> words) {
  Settings settings;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (word == "--compare") {
      settings.compare = true;
    } else if (word == "--steps" && i + 1 < words.size()) {
      const std::string_view count = words[++i];
      const auto [end, error] = std::from_chars(count.begin(), count.end(), settings.steps);
      if (error != std::errc() || end != count.end() || settings.steps < 1)
        throw std::runtime_error("--steps takes a positive number");
    } else if (word == "--device" && i + 1 < words.size()) {
      settings.device = torch::Device(words[++i]);
    } else if (word.starts_with("--")) {
      throw std::runtime_error(
          "usage: train [--steps N] [--device NAME] [--compare] [FILE_OR_FOLDER]");
    } else {
      settings.text = word;
    }
  }
  return settings;
}

/// A file's bytes, or those of a folder's .md and .txt files.
Tensor read_text(const fs::path& path) {
  std::set<fs::path> files{path};
  if (fs::is_directory(path)) {
    files.clear();
    for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
      const fs::path& file = entry.path();
      if (file.extension() == ".md" || file.extension() == ".txt") files.insert(file);
    }
  }
  std::string text;
  for (const fs::path& file : files) {
    std::ifstream stream(file, std::ios::binary);
    if (!stream) throw std::runtime_error("cannot read " + file.string());
    text.append(std::istreambuf_iterator<char>(stream), {});
  }
  if (std::ssize(text) <= kLength)
    throw std::runtime_error(std::format("{} has {} bytes of text, and it takes more than {}",
                                         path.string(), text.size(), kLength));
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
}

Tensor loss_of(models::Gpt2Impl& model, const Tensor& x, const Tensor& y) {
  return torch::cross_entropy_loss(model.forward(x).flatten(0, 1), y.flatten());
}

/// The same training with no blockgraph in it.
class Eager {
 public:
  explicit Eager(const models::Gpt2& model)
      : model_(model), optimizer_(model->parameters(), kRate) {}

  float step(const Tensor& x, const Tensor& y) {
    optimizer_.zero_grad();
    float mean = 0;
    for (int m = 0; m < kMicroBatches; ++m) {
      const Tensor loss =
          loss_of(*model_, x.chunk(kMicroBatches)[m], y.chunk(kMicroBatches)[m]) / kMicroBatches;
      loss.backward();
      mean += loss.item<float>();
    }
    optimizer_.step();
    return mean;
  }

 private:
  models::Gpt2 model_;
  torch::optim::AdamW optimizer_;
};

bool train(const Settings& settings) {
  const Tensor text = read_text(settings.text);
  const auto backend =
      std::getenv("RANK") != nullptr ? bg::connect_ranks({.device = settings.device}) : nullptr;
  const bool speaks = !backend || backend->getRank() == 0;
  const auto construct = [&] {
    torch::manual_seed(0);  // Every rank builds the same model, and draws the same batches.
    return models::Gpt2(models::Gpt2Config{.vocabulary = 256,
                                           .context = kLength,
                                           .width = 96,
                                           .layers = 4,
                                           .heads = 4,
                                           .dropout = settings.compare ? 0 : 0.1});
  };
  std::optional<Eager> eager;
  if (settings.compare) eager.emplace(construct());

  const auto net = bg::wrap(bg::defer(construct));
  net["h.2"].config().stage_id(1);
  net["h"].config().activation_checkpointing(true);
  const auto pipeline = net.pipeline(loss_of, {.micro_batches = kMicroBatches,
                                               .devices = {settings.device, settings.device},
                                               .backend = backend});
  const Tensor shape = bg::lazy_tensor({kBatch, kLength}, torch::kLong);
  pipeline.prepare(shape, shape.variable_data());
  bg::materialize(pipeline.part(), {.device = settings.device});
  torch::optim::AdamW optimizer(pipeline.parameters(), kRate);

  float worst = 0;
  for (int step = 1; step <= settings.steps; ++step) {
    const Tensor starts = torch::randint(text.size(0) - kLength, {kBatch, 1}, torch::kLong);
    const Tensor places = starts + torch::arange(kLength);
    const Tensor x = text.take(places).to(torch::kLong);
    const Tensor y = text.take(places + 1).to(torch::kLong);
    optimizer.zero_grad();
    const auto loss = pipeline.step(x, y).item<float>();
    optimizer.step();
    if (eager) worst = std::max(worst, std::abs(loss - eager->step(x, y)));
    if (!speaks) continue;
    const bool keep = step == 1 || step % 50 == 0 || step == settings.steps;
    std::cout << std::format("\rstep {:>4} of {}  loss {:.4f}{}", step, settings.steps, loss,
                             keep ? "\n" : "")
              << std::flush;
  }
  if (eager && speaks)
    std::cout << std::format("The losses differ from eager's by at most {:.1e}.\n", worst);
  return worst < 1e-3;
}

}  // namespace

int main(int argc, char** argv) try {
  return train(parse(std::span(argv, argc))) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "train: " << error.what() << '\n';
  return 1;
}
