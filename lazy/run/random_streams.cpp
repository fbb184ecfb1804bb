#include "blockgraph/lazy/run/random_streams.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {
namespace {

thread_local RandomStream* current_stream = nullptr;
/// If set, the generator that `draw` uses, even where a stream is in force.
thread_local const at::Generator* forced = nullptr;
/// If set, the generator that `substitute_generator` passes to the ops inside the running op.
thread_local const at::Generator* substituted = nullptr;
/// Is held while a generator that threads share has a borrowed state, or one that is out of date.
std::recursive_mutex borrowing;

void with_generator(const at::Generator*& variable, const at::Generator& generator, Call call) {
  const auto restore =
      c10::make_scope_exit([&, outer = std::exchange(variable, &generator)] { variable = outer; });
  call();
}

/// Whether a stream is in force for the node. It never replaces a generator that the user passed.
bool draws_from_stream(const NodeData& node) {
  return current_stream != nullptr && std::ranges::none_of(node.arguments, [](const Argument& a) {
           return a.constant.isGenerator();
         });
}

}  // namespace

RandomStream::RandomStream(uint64_t seed)
    : seed_(seed), outer_(std::exchange(current_stream, this)) {}

RandomStream::~RandomStream() { current_stream = outer_; }

bool RandomStream::is_in_force() { return current_stream != nullptr; }

bool RandomStream::has_drawn() const {
  return std::ranges::any_of(generators_, [](const at::Generator& used) {
    at::Generator fresh = clone_of(used);
    fresh.set_current_seed(used.current_seed());
    return !state_of(fresh).equal(state_of(used));
  });
}

at::Generator RandomStream::instead_of(const at::Generator& usual) {
  const auto known = std::ranges::find(generators_, usual.device(), &at::Generator::device);
  if (known != generators_.end()) return *known;
  generators_.push_back(clone_of(usual));
  generators_.back().set_current_seed(seed_ + generators_.size());
  return generators_.back();
}

at::Generator PrivateDraws::instead_of(const at::Generator& usual) {
  for (const auto& [original, copy] : copies_) {
    if (original == usual) return copy;
  }
  return copies_.emplace_back(usual, clone_of(usual)).second;
}

PrivateDraws::PrivateDraws(const GeneratorCopies& start) {
  for (const auto& [usual, copy] : start) copies_.emplace_back(usual, clone_of(copy));
}

Around PrivateDraws::around(const GraphData& graph, Around outer) {
  return [this, &graph, outer = std::move(outer)](NodeId id, std::span<const at::Tensor> inputs,
                                                  RunNode run) {
    const auto call = [&] { outer ? outer(id, inputs, run) : void(run()); };
    if (!graph[id].random) return call();
    with_generator(forced, instead_of(generator_of(graph, graph[id])), call);
  };
}

void PrivateDraws::commit() const {
  for (const auto& [usual, copy] : copies_) set_state(usual, state_of(copy));
}

void draw(const at::Generator& usual, const NodeData& node, Call call) {
  if (forced == nullptr && !draws_from_stream(node)) return call();
  draw_from(forced != nullptr ? *forced : current_stream->instead_of(usual), node, call);
}

void draw_from(const at::Generator& other, const NodeData& node, Call call) {
  // On the CPU, every draw of libtorch's own goes through an op that takes a generator.
  if (other.device().is_cpu() && node.is_aten()) {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard intercept(keys.included_.add(kUpperKey),
                                                     keys.excluded_.remove(kUpperKey));
    return with_generator(substituted, other, call);
  }
  const at::Generator usual = generator_of(node, other.device());
  const std::scoped_lock lock(borrowing);
  const GeneratorGuard restore(usual);
  set_state(usual, state_of(other));
  call();
  set_state(other, state_of(usual));
}

at::Generator record_draws(const at::Generator& usual, const NodeData& node, Call run) {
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

bool substitute_generator(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (substituted == nullptr) return false;
  if (const auto position = op.schema().argumentIndexWithName("generator"))
    stack[stack.size() - op.schema().arguments().size() + *position] = *substituted;
  return true;
}

}  // namespace blockgraph::detail
