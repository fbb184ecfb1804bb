#include "blockgraph/blocks/recording.h"

namespace blockgraph::detail {

Recording record(ModelView model, const Invocation& call, CaptureOptions options,
                 bool keeps_results, c10::function_ref<void()> ended) {
  Outcome shape;
  size_t results = 0;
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
    for (std::string& name : std::exchange(shape.names, {}))
      output_names.push_back(name.find('.') != name.npos ? std::move(name) : "");
    results = shape.tensors.size();
    ended();
    return std::exchange(shape.tensors, {});
  };
  Capture captured =
      capture(std::move(model), call.arguments.tensors, call.arguments.names, run, options);
  return {std::move(captured), std::move(shape), results};
}

}  // namespace blockgraph::detail
