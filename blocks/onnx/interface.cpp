#include "blockgraph/blocks/onnx/interface.h"

#include <algorithm>
#include <range/v3/view/transform.hpp>

#include "blockgraph/lazy/onnx/constants.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Port = lowering::Interface::Port;

/// Returns "input1.3" for "argument 1[3]".
std::string port_name(std::string name) {
  constexpr std::string_view kArgument = "argument ";
  if (name.starts_with(kArgument)) name.replace(0, kArgument.size(), "input");
  std::erase(name, ']');
  std::ranges::replace(name, '[', '.');
  return name;
}

void rename(std::vector<Port>& ports, const std::vector<std::string>& names,
            std::string_view kind) {
  if (names.size() > ports.size()) {
    fail("export_onnx: {}_names has {} names, but the file's {}s are: {}.", kind, names.size(),
         kind, fmt::join(ports | ranges::views::transform(&Port::name), ", "));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (!names[i].empty()) ports[i].name = names[i];
  }
}

class InterfaceMaker {
 public:
  InterfaceMaker(const TraceFamily& family, const lowering::SymbolicGraph& graph)
      : family_(family),
        trace_(family.largest()),
        recording_(trace_.recording()),
        graph_(graph),
        data_(graph.data) {}

  lowering::Interface make(const OnnxOptions& options) && {
    add_arguments();
    add_dims(family_.named());
    add_state();
    rename(made_.inputs, options.input_names, "input");
    add_results();
    add_written_inputs();
    add_assignments();
    if (made_.outputs.empty())
      fail("export_onnx: the traced function returns no tensor and changes none.");
    rename(made_.outputs, options.output_names, "output");
    return std::move(made_);
  }

 private:
  const Port* input_for(ValueId value) const {
    const auto found = std::ranges::find(made_.inputs, value, &Port::value);
    return found != made_.inputs.end() ? &*found : nullptr;
  }

  void add_arguments() {
    const std::vector<std::string>& names = trace_.input_names();
    for (size_t i = 0; i < names.size(); ++i) {
      const size_t first = std::ranges::find(data_.inputs, data_.inputs[i]) - data_.inputs.begin();
      if (first < i) {
        fail(
            "export_onnx: {} and {} were one tensor when traced, and a file could be given two. "
            "Trace with a tensor for each.",
            names[first], names[i]);
      }
      made_.inputs.push_back({port_name(names[i]), data_.inputs[i]});
    }
  }

  void add_dims(const NamedDims& named) {
    for (const NamedDims::Use& use : named.sizes())
      made_.uses.push_back({use.dim, data_.inputs[use.tensor], use.axis});
    for (size_t d = 0; d < named.dims().size(); ++d) {
      if (std::ranges::count(named.sizes(), d, &NamedDims::Use::dim) == 0)
        made_.inputs.push_back({named.dims()[d].name(), kNoValue, d});
    }
  }

  bool is_written(ValueId id) const {
    return std::ranges::any_of(data_.writers[data_[id].storage], [&](NodeId writer) {
      return !data_[writer].has(Fact::kSetsAutogradFlag);
    });
  }

  std::string state_name(ValueId id) {
    return data_[id].name.empty() ? fmt::format("state{}", unnamed_++) : data_[id].name;
  }

  void add_state() {
    made_.settled = lowering::find_settled(graph_);
    for (size_t v = 0; v < data_.values.size(); ++v) {
      const ValueData& value = data_.values[v];
      if (value.producer || value.role == Role::kInput || value.source.temporary) continue;
      if (value.source.member != nullptr ||
          (is_written(ValueId(v)) && !made_.settled.contains(ValueId(v))))
        made_.inputs.push_back({state_name(ValueId(v)), ValueId(v)});
    }
  }

  /// The results are followed by all tensors of the arguments, if forward replaced any of them.
  void add_results() {
    const std::vector<std::string>& arguments = trace_.input_names();
    for (size_t i = 0; i < recording_.results; ++i) {
      const std::string& name = recording_.names[i];
      const ValueId value = data_.outputs[i];
      const size_t input = std::ranges::find(arguments, name) - arguments.begin();
      if (name.starts_with("output")) {
        made_.outputs.push_back({port_name(name), value});
      } else if (input == arguments.size()) {
        made_.outputs.push_back({port_name(name) + ".out", value});
      } else if (data_.inputs[input] != value || is_written(value)) {
        give_back(made_.inputs[input], value);
      }
    }
  }

  void give_back(const Port& input, ValueId value) {
    if (given_back_.insert(input.value).second)
      made_.outputs.push_back({input.name + ".out", value});
  }

  void add_written_inputs() {
    for (const Port& input : made_.inputs) {
      if (input.value != kNoValue && data_[input.value].source.member == nullptr &&
          is_written(input.value))
        give_back(input, input.value);
    }
  }

  void add_assignments() {
    for (const auto& [member, owner, output] : recording_.capture.assignments) {
      const auto read = std::ranges::find(
          data_.values, member, [](const ValueData& value) { return value.source.member; });
      const Port* input =
          read != data_.values.end() ? input_for(ValueId(read - data_.values.begin())) : nullptr;
      if (input == nullptr) {
        const bool is_cache = std::ranges::count(family_.steady().recording().capture.assignments,
                                                 member, &Assignment::member) == 0;
        if (output && !is_cache)
          made_.outputs.push_back({fmt::format("state{}.out", unnamed_++), data_.outputs[*output]});
        continue;
      }
      if (!output || graph_.sizes_of(data_.outputs[*output]) != graph_.sizes_of(input->value)) {
        fail(
            "export_onnx: forward replaces {} with a tensor of other sizes, so a file could not be "
            "given its own output. Pass that state as an argument, with a Dim for the size that "
            "changes, or write into a tensor of the full size.",
            name_of(*read));
      }
      give_back(*input, data_.outputs[*output]);
    }
  }

  const TraceFamily& family_;
  const Trace& trace_;
  const Recording& recording_;
  const lowering::SymbolicGraph& graph_;
  const GraphData& data_;
  lowering::Interface made_;
  std::unordered_set<ValueId> given_back_;
  int unnamed_ = 0;
};

}  // namespace

lowering::Interface interface_of(const TraceFamily& family, const lowering::SymbolicGraph& graph,
                                 const OnnxOptions& options) {
  return InterfaceMaker(family, graph).make(options);
}

}  // namespace blockgraph::detail
