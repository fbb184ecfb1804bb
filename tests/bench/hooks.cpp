// What hooks cost, as ratios to eager in one run, on one thread.

#include <blockgraph/blockgraph.h>

#include <iostream>

#include "measure.h"
#include "models/gpt2.h"
#include "tiny_ops.h"

// Modules in an anonymous namespace would lack the names of their classes in the debug info.
namespace hooks_benchmark {

namespace bg = blockgraph;
namespace nn = torch::nn;
using torch::Tensor;

Tensor look(const bg::HookCall& /*call*/, const Tensor& output) { return output; }

void looking() {
  models::Gpt2 gpt;
  gpt->eval();
  const auto net = bg::wrap(gpt);
  for (const bg::Block& block : net.modules()) {
    if (block.class_name() != "ModuleList") block.register_forward_hook(look);
  }
  const Tensor tokens = torch::randint(50257, {1, 64}, torch::kLong);
  const torch::NoGradGuard no_grad;
  const auto times = bench::medians({[&] { net(tokens); }, [&] { gpt(tokens); }}, 31);
  bench::report("GPT-2, 1x64, a hook on every block", times[0] / times[1],
                "times eager (target: 1.02)");
}

void tiny() {
  nn::Sequential model = bench::tiny_ops(1000);
  const auto net = bg::wrap(model);
  const auto plain = bg::wrap(model);
  for (const bg::Block& layer : net.children()) layer.register_forward_hook(look);
  const Tensor x = torch::ones(4);
  for (const bool grad : {false, true}) {
    const torch::AutoGradMode mode(grad);
    const auto times =
        bench::medians({[&] { net(x); }, [&] { plain(x); }, [&] { model->forward(x); }}, 301);
    const std::string title = c10::str("500 tiny modules, ", grad ? "with" : "without", " grad, ");
    bench::report(title + "a hook on each", times[0] - times[2], "us more an op (target: 3)");
    bench::report(title + "no hook", times[1] / times[2], "times eager (target: 1.00)");
  }
}

/// A frozen GPT-2 with an adapter of rank 8 beside each attention's first projection.
class Lora {
 public:
  Lora() {
    for (const Tensor& parameter : gpt_->parameters()) parameter.requires_grad_(false);
    for (const bg::Block& layer : net_["h"].children()) {
      downs_.push_back(torch::randn({8, 768}).requires_grad_());
      ups_.push_back(torch::zeros({3 * 768, 8}).requires_grad_());
      layer["attn.c_attn"].register_forward_hook(
          [this, i = ups_.size() - 1](const bg::HookCall& call, const Tensor& y) {
            return y + adapt(i, call.inputs()[0]);
          });
    }
  }

  void hooked() {
    const Tensor loss = net_(tokens_).mean();
    loss.backward();
  }

  /// Has the code of the example's GPT-2, with the adapters written into it.
  void edited() {
    Tensor x = gpt_->drop(gpt_->wte(tokens_) + gpt_->wpe(torch::arange(tokens_.size(1))));
    for (size_t i = 0; i < ups_.size(); ++i) {
      auto& layer = *gpt_->h[i]->as<models::Gpt2Block>();
      const Tensor normed = layer.ln_1(x);
      std::vector<Tensor> qkv = (layer.attn->c_attn(normed) + adapt(i, normed)).split(768, 2);
      for (Tensor& each : qkv) each = each.unflatten(2, {12, 64}).transpose(1, 2);
      const Tensor y = torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true);
      x = x + layer.attn->resid_dropout(layer.attn->c_proj(y.transpose(1, 2).flatten(2)));
      x = x + layer.mlp(layer.ln_2(x));
    }
    const Tensor loss = torch::linear(gpt_->ln_f(x), gpt_->wte->weight).mean();
    x.reset();
    loss.backward();
  }

 private:
  Tensor adapt(size_t i, const Tensor& x) const {
    return torch::linear(torch::linear(x, downs_[i]), ups_[i]);
  }

  models::Gpt2 gpt_{models::Gpt2Config{.dropout = 0}};
  bg::Net<models::Gpt2Impl> net_ = bg::wrap(gpt_);
  std::vector<Tensor> downs_, ups_;
  Tensor tokens_ = torch::randint(50257, {2, 128}, torch::kLong);
};

void lora() {
  Lora model;
  const bench::Action hooked = [&] { model.hooked(); };
  const bench::Action edited = [&] { model.edited(); };
  const auto times = bench::medians({hooked, edited}, 7);
  bench::report("A step of LoRA on GPT-2, 2x128, by hooks: time", times[0] / times[1],
                "times an edited model's (target: 1.05)");
  bench::report("  and memory", bench::peak_megabytes(hooked) / bench::peak_megabytes(edited),
                "times (target: 1.05)");
}

}  // namespace hooks_benchmark

int main() try {
  torch::set_num_threads(1);
  hooks_benchmark::tiny();
  hooks_benchmark::looking();
  hooks_benchmark::lora();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
