// Trains a small GPT on padded pieces of some text, with clipping, in two checkpointed stages.
// Those are threads, or processes under torchrun. More processes than stages make replicas:
//
//   torchrun --no-python --nproc-per-node 4 train --checkpoint run
//
// --checkpoint saves to a folder every ten steps, and resumes from it under any layout.
// --device runs the stages there. With "cuda", each process takes the GPU of its local rank.
// --fast takes the fast kernels and a fused optimizer, and --bfloat16 computes in that type.
// --compare turns dropout off, and checks each loss against one eager process.

#include <ATen/CPUGeneratorImpl.h>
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
constexpr int kLayers = 4;
constexpr int64_t kPadding = -100;
constexpr double kRate = 5e-4;
constexpr double kLargestNorm = 1;
constexpr int kSaveEvery = 10;

struct Settings {
  int steps = 200, stages = 2;
  bool compare = false, sharded = false, fast = false, bfloat16 = false;
  bg::Schedule schedule = bg::Schedule::k1F1B;
  torch::Device device = torch::kCPU;
  fs::path text = BLOCKGRAPH_DOCS;
  std::optional<fs::path> checkpoint;
};

int parse_count(std::string_view flag, std::string_view word, int most) {
  int count = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), count);
  if (error != std::errc() || end != word.end() || count < 1 || count > most)
    throw std::runtime_error(std::format("{} takes a number from 1 to {}", flag, most));
  return count;
}

Settings parse(std::span<char*> words) {
  Settings settings;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string_view word = words[i];
    const bool has_value = i + 1 < words.size();
    if (word == "--compare") {
      settings.compare = true;
    } else if (word == "--sharded") {
      settings.sharded = true;
    } else if (word == "--fast") {
      settings.fast = true;
    } else if (word == "--bfloat16") {
      settings.bfloat16 = true;
    } else if (word == "--zero-bubble") {
      settings.schedule = bg::Schedule::kZeroBubble;
    } else if (word == "--steps" && has_value) {
      settings.steps = parse_count(word, words[++i], std::numeric_limits<int>::max());
    } else if (word == "--stages" && has_value) {
      settings.stages = parse_count(word, words[++i], kLayers);
    } else if (word == "--device" && has_value) {
      settings.device = torch::Device(words[++i]);
    } else if (word == "--checkpoint" && has_value) {
      settings.checkpoint = words[++i];
    } else if (word.starts_with("--")) {
      throw std::runtime_error(
          "usage: train [--steps N] [--stages N] [--sharded] [--zero-bubble] [--checkpoint FOLDER] "
          "[--fast] [--bfloat16] [--device NAME] [--compare] [FILE_OR_FOLDER]");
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

/// Returns the inputs and the targets of a step's whole batch, which are the same on every rank.
std::pair<Tensor, Tensor> batch_of(const Tensor& text, int64_t step) {
  const at::Generator generator = at::detail::createCPUGenerator(step);
  const Tensor starts =
      torch::randint(text.size(0) - kLength, {kBatch, 1}, generator, torch::kLong);
  const Tensor lengths =
      torch::randint(kLength / 4, kLength + 1, {kBatch, 1}, generator, torch::kLong);
  const Tensor places = starts + torch::arange(kLength);
  const Tensor is_padding = torch::arange(kLength) >= lengths;
  return {text.take(places).to(torch::kLong).masked_fill(is_padding, 0),
          text.take(places + 1).to(torch::kLong).masked_fill(is_padding, kPadding)};
}

bg::Loss loss_of(models::Gpt2Impl& model, const Tensor& x, const Tensor& y) {
  const Tensor logits = model.forward(x).flatten(0, 1);
  const Tensor count = (y != kPadding).sum();
  return {.sum = torch::cross_entropy_loss(logits, y.flatten(), {}, at::Reduction::Sum, kPadding),
          .count = count,
          .metrics = {{"right", (logits.argmax(1) == y.flatten()).sum()}, {"targets", count}}};
}

models::Gpt2 construct(const Settings& settings) {
  torch::manual_seed(0);
  return models::Gpt2(models::Gpt2Config{.vocabulary = 256,
                                         .context = kLength,
                                         .width = 96,
                                         .layers = kLayers,
                                         .heads = 4,
                                         .dropout = settings.compare ? 0 : 0.1});
}

/// The same training with no blockgraph in it.
class Eager {
 public:
  explicit Eager(const models::Gpt2& model)
      : model_(model), optimizer_(model->parameters(), kRate) {}

  /// Trains up to and including `step`, and returns that step's loss.
  float train_until(const Tensor& text, int64_t step) {
    Tensor loss;
    while (done_ < step) {
      const auto [x, y] = batch_of(text, ++done_);
      optimizer_.zero_grad();
      loss = torch::cross_entropy_loss(model_->forward(x).flatten(0, 1), y.flatten());
      loss.backward();
      torch::nn::utils::clip_grad_norm_(model_->parameters(), kLargestNorm);
      optimizer_.step();
    }
    return loss.item<float>();
  }

 private:
  models::Gpt2 model_;
  torch::optim::AdamW optimizer_;
  int64_t done_ = 0;
};

bool train(const Settings& settings) {
  const Tensor text = read_text(settings.text);
  const auto backend =
      std::getenv("RANK") != nullptr ? bg::connect_ranks({.device = settings.device}) : nullptr;
  const int rank = backend ? backend->getRank() : 0;
  const int replicas = backend ? std::max(1, backend->getSize() / settings.stages) : 1;
  const auto own_share = [&](const Tensor& whole) {
    return whole.tensor_split(replicas)[rank / settings.stages % replicas];
  };
  std::optional<Eager> eager;
  if (settings.compare && rank == 0) eager.emplace(construct(settings));

  const auto net = bg::wrap(bg::defer([&] { return construct(settings); }));
  for (int stage = 1; stage < settings.stages; ++stage)
    net["h"].children()[stage * kLayers / settings.stages].config().stage_id(stage);
  net["h"].config().activation_checkpointing(true);
  if (settings.sharded) net.config().sharded(true);
  if (settings.fast) net.config().fast_kernels(true);
  if (settings.bfloat16) net.config().precision(torch::kBFloat16);
  const auto pipeline =
      net.pipeline(loss_of, {.schedule = settings.schedule,
                             .devices = std::vector(settings.stages, settings.device),
                             .backend = backend,
                             .replicas = replicas});
  const auto [first_x, first_y] = batch_of(text, 1);
  pipeline.prepare(own_share(first_x), own_share(first_y));
  torch::optim::AdamW optimizer(pipeline.parameters(), kRate);

  int64_t done = 0;
  if (settings.checkpoint && bg::has_checkpoint(*settings.checkpoint)) {
    done = pipeline.load(*settings.checkpoint, optimizer).at("step").toInt();
    if (rank == 0) std::cout << "Resuming after step " << done << ".\n";
  } else {
    bg::materialize(pipeline.part(), {.device = settings.device});
  }

  float worst = 0;
  for (int64_t step = done + 1; step <= settings.steps; ++step) {
    const auto [x, y] = batch_of(text, step);
    optimizer.zero_grad();
    const auto loss = pipeline.step(own_share(x), own_share(y)).item<float>();
    const double norm = pipeline.clip_grad_norm(kLargestNorm);
    settings.fast ? bg::fused_step(optimizer) : void(optimizer.step());
    if (settings.checkpoint && (step % kSaveEvery == 0 || step == settings.steps))
      pipeline.save(*settings.checkpoint, optimizer, {{"step", step}});
    if (eager) worst = std::max(worst, std::abs(loss - eager->train_until(text, step)));
    if (rank != 0) continue;
    const auto metrics = pipeline.metrics();
    const bool keep = step == done + 1 || step % 50 == 0 || step == settings.steps;
    std::cout << std::format(
                     "\rstep {:>4} of {}  loss {:.4f}  right {:4.1f}%  gradient norm {:5.2f}{}",
                     step, settings.steps, loss,
                     100 * metrics.at("right").item<double>() /
                         metrics.at("targets").item<double>(),
                     norm, keep ? "\n" : "")
              << std::flush;
  }
  if (eager) std::cout << std::format("The losses differ from eager's by at most {:.1e}.\n", worst);
  return worst < 1e-3;
}

}  // namespace

int main(int argc, char** argv) try {
  return train(parse(std::span(argv, argc))) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "train: " << error.what() << '\n';
  return 1;
}
