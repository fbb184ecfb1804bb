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
      // A replay has to know that the call changed its arguments, but not how.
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

}  // namespace blockgraph::detail
