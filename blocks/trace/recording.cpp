#include "blockgraph/blocks/trace/recording.h"

namespace blockgraph::detail {

Recording record(ModelView model, const Invocation& call, CaptureOptions options,
                 bool keeps_results, c10::function_ref<void()> ended) {
  Outcome shape;
  size_t results = 0;
  std::vector<std::string> names;
  model.outer = current_scope();
  if (!keeps_results) {
    options.drop_results = [&] {
      shape.result.reset();
      shape.constants.clear();
      // A later call has to know that the call changed its arguments, but not how.
      if (shape.arguments) shape.arguments = std::make_shared<const bool>();
    };
  }
  const auto run = [&](std::vector<at::Tensor> lazy, std::vector<std::string>& output_names) {
    shape = call.run(std::move(lazy));
    names = std::exchange(shape.names, {});
    for (const std::string& name : names) {
      if (name.starts_with("output"))
        output_names.push_back(name.find('.') != name.npos ? name : "");
    }
    results = shape.tensors.size();
    ended();
    return std::exchange(shape.tensors, {});
  };
  Capture captured =
      capture(std::move(model), call.arguments.tensors, call.arguments.names, run, options);
  return {std::move(captured), std::move(shape), results, std::move(names)};
}

Outcome Recording::outcome_of(std::vector<at::Tensor> outputs) const {
  Outcome outcome = shape;
  outcome.extras.assign(outputs.begin() + std::ssize(data().outputs), outputs.end());
  outcome.tensors = std::move(outputs);
  outcome.tensors.resize(results);
  return outcome;
}

ModelView LazyCalls::view(const Tree& tree, std::string_view operation) {
  if (!held_in_members_) {
    ModelView whole = tree.view(operation);
    add_member_owners(whole, whole.members());
    held_in_members_ = std::move(whole.tensors);
  }
  tree.require_unchanged(operation);
  ModelView view{.index = &tree.modules, .tensors = tree.tensors(), .hooks = tree.hooks()};
  for (const BlockData& block : tree.blocks) {
    if (block.type == BlockType::kParameter) view.registered.push_back(block.tensor());
  }
  for (const auto& [impl, facts] : *held_in_members_) {
    const at::Tensor tensor(facts.tensor.lock());
    if (tensor.defined())
      view.tensors.try_emplace(impl, tensor).first->second.owners = facts.owners;
  }
  return view;
}

}  // namespace blockgraph::detail
