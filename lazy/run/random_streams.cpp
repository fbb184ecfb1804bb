#include "blockgraph/lazy/run/random_streams.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

#include "blockgraph/lazy/run/generators.h"

namespace blockgraph::detail {
namespace {

thread_local RandomStream* current_stream = nullptr;
/// What the next random node draws from, ahead of any stream.
thread_local const at::Generator* forced = nullptr;
/// Set while an op runs whose inner ops get this generator as their argument.
thread_local const at::Generator* substituted = nullptr;
/// Held while a generator that threads share is not in its true state.
std::recursive_mutex borrowing;

void with_generator(const at::Generator*& variable, const at::Generator& generator, Call call) {
  const auto restore =
      c10::make_scope_exit([&, outer = std::exchange(variable, &generator)] { variable = outer; });
  call();
}

at::Generator clone_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

/// A stream does not replace a generator that the user passed.
bool draws_from_stream(const NodeData& node) {
  return current_stream != nullptr && std::ranges::none_of(node.arguments, [](const Argument& a) {
           return a.constant.isGenerator();
         });
}

}  // namespace

RandomStream::RandomStream(uint64_t seed)
    : seed_(seed), outer_(std::exchange(current_stream, this)) {}

RandomStream::~RandomStream() { current_stream = outer_; }

at::Generator RandomStream::instead_of(const at::Generator& usual) {
  const auto known = std::ranges::find(generators_, usual.device(), &at::Generator::device);
  if (known != generators_.end()) return *known;
  generators_.push_back(clone_of(usual));
  generators_.back().set_current_seed(seed_ + generators_.size());
  return generators_.back();
}

void draw(const GraphData& graph, const NodeData& node, Call call) {
  if (forced == nullptr && !draws_from_stream(node)) return call();
  const at::Generator usual = generator_of(graph, node);
  const at::Generator other = forced != nullptr ? *forced : current_stream->instead_of(usual);
  // On the CPU, every draw of libtorch's own goes through an op that takes a generator.
  if (usual.device().is_cpu() && node.name().starts_with("aten::")) {
    const c10::impl::IncludeDispatchKeyGuard intercept(c10::DispatchKey::DeferredInit);
    return with_generator(substituted, other, call);
  }
  const std::scoped_lock lock(borrowing);
  const GeneratorGuard restore(usual);
  set_state(usual, state_of(other));
  call();
  set_state(other, state_of(usual));
}

at::Generator record_draws(const GraphData& graph, const NodeData& node, Call run) {
  const at::Generator usual = generator_of(graph, node);
  if (draws_from_stream(node)) {
    at::Generator start = clone_of(current_stream->instead_of(usual));
    run();
    return start;
  }
  const std::scoped_lock lock(borrowing);
  at::Generator start = clone_of(usual);
  const at::Generator working = start.clone();
  with_generator(forced, working, run);
  set_state(usual, state_of(working));
  return start;
}

void repeat_draws(const at::Generator& start, Call run) {
  with_generator(forced, start.clone(), run);
}

bool substitute_generator(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (substituted == nullptr) return false;
  if (const auto position = op.schema().argumentIndexWithName("generator"))
    stack[stack.size() - op.schema().arguments().size() + *position] = *substituted;
  return true;
}

}  // namespace blockgraph::detail
