#include "support/checks.h"

#include <ATen/CPUGeneratorImpl.h>

namespace support {

testing::AssertionResult same_bits(const Tensor& a, const Tensor& b) {
  if (a.defined() != b.defined()) return testing::AssertionFailure() << "only one is defined";
  if (!a.defined()) return testing::AssertionSuccess();
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) {
    return testing::AssertionFailure()
           << bg::TensorType::of(a).to_string() << " against " << bg::TensorType::of(b).to_string();
  }
  const auto bits = [](const Tensor& tensor) {
    return torch::empty(tensor.sizes(), tensor.dtype())
        .copy_(tensor.detach())
        .view(-1)
        .view(torch::kByte);
  };
  if (torch::equal(bits(a), bits(b))) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "they differ by up to "
         << (a.cpu().to(torch::kDouble) - b.cpu().to(torch::kDouble)).abs().max().item<double>();
}

testing::AssertionResult same_bits(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  if (a.size() != b.size())
    return testing::AssertionFailure() << a.size() << " tensors against " << b.size();
  for (size_t i = 0; i < a.size(); ++i) {
    if (auto same = same_bits(a[i], b[i]); !same)
      return same << " at tensor " << i << " of " << a.size();
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult refuses(const std::function<void()>& action,
                                 const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const bg::Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos)
        return testing::AssertionFailure() << "no \"" << part << "\" in: " << message;
    }
    return testing::AssertionSuccess() << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

Tensor generator_state() { return at::detail::getDefaultCPUGenerator().get_state(); }

std::vector<Tensor> state_of(nn::Module& model) {
  std::vector<Tensor> state{generator_state()};
  const auto add = [&](const Tensor& tensor) {
    state.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
  };
  for (const Tensor& parameter : model.parameters()) {
    add(parameter);
    add(parameter.grad());
  }
  for (const Tensor& buffer : model.buffers()) add(buffer);
  return state;
}

std::vector<Tensor> train(nn::Module& model, const std::function<Tensor()>& forward, int steps) {
  torch::manual_seed(7);
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  std::vector<Tensor> history;
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const Tensor result = forward();
    history.push_back(result.detach().clone());
    if (result.requires_grad()) result.square().mean().backward();
    optimizer.step();
    for (Tensor& tensor : state_of(model)) history.push_back(std::move(tensor));
  }
  return history;
}

std::vector<std::string> ops_of(const bg::Graph& graph) {
  std::vector<std::string> ops;
  for (const bg::Node& node : graph.nodes()) {
    const std::string& name = node.op_name();
    ops.push_back(node.block_path() + ' ' + (name.starts_with("aten::") ? name.substr(6) : name));
  }
  return ops;
}

}  // namespace support
