#include "blockgraph/lazy/onnx/lower.h"

#include <algorithm>

#include "blockgraph/lazy/onnx/obstacles.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

constexpr std::string_view kSharedMemory =
    "writes to memory that several inputs, parameters or buffers share";

std::vector<ValueId> input_values(const Interface& interface) {
  std::vector<ValueId> values;
  for (const Interface::Port& port : interface.inputs) {
    if (port.value != kNoValue) values.push_back(port.value);
  }
  return values;
}

/// Walks the nodes in order. Tensors that share memory form a tree of views, whose root holds the
/// contents. A write gives the root new contents, and a view is taken anew when it is next read.
class Lowering {
 public:
  /// If it `only_reports`, the graph may have been traced with values.
  Lowering(const SymbolicGraph& graph, const Interface& interface, const UserRules& rules,
           int64_t opset, bool only_reports)
      : graph_(graph),
        data_(graph.data),
        interface_(interface),
        rules_(rules),
        only_reports_(only_reports),
        builder_(graph.fit != nullptr ? graph.fit->dims() : std::span<const Dim>(),
                 graph.fit != nullptr ? graph.fit->named_dims().size() : 0, opset),
        constants_(graph, input_values(interface)),
        bindings_(data_.values.size()),
        roots_(data_.writers.size()) {
    for (size_t v = 0; v < data_.values.size(); ++v) {
      bindings_[v].same = bindings_[v].root = ValueId(v);
      if (!data_.values[v].producer) ++roots_[data_.values[v].storage];
    }
  }

  OnnxModel run() && {
    for (const Interface::Port& port : interface_.inputs) add_input(port);
    for (const Interface::Use& use : interface_.uses)
      builder_.locate(use.dim, bindings_[index(use.value)].term, use.axis);
    for (size_t n = 0; n < data_.nodes.size(); ++n) {
      const NodeData& node = data_.nodes[n];
      builder_.move_to(node.site);
      try {
        visit(NodeId(n));
      } catch (const Unsupported& obstacle) {
        if (!follows_flaw(node)) obstacles_.add(node, obstacle.what());
        for (const ValueId id : node.outputs)
          bindings_[index(id)] = {id, id, kNoValue, builder_.placeholder(data_[id].type.dtype)};
      }
    }
    for (const Interface::Port& port : interface_.outputs) {
      builder_.move_to({});
      builder_.output(port.name, read(port.value), graph_.sizes_of(port.value));
    }
    obstacles_.throw_if_any();
    if (only_reports_) return {};
    OnnxModel model = std::move(builder_).finish();
    if (!draws_.empty())
      model.metadata.emplace_back("blockgraph.random", fmt::to_string(fmt::join(draws_, ", ")));
    return model;
  }

 private:
  struct Binding {
    /// The first value that is the same tensor. The other fields count only for that one.
    ValueId same = kNoValue;
    ValueId root = kNoValue;
    /// For a view, the argument of which its producer took it.
    ValueId parent = kNoValue;
    Term term;
    /// For a root, the number of writes so far. For a view, the root's when `term` was made.
    size_t version = 0;
  };

  Binding& binding(ValueId id) { return bindings_[index(bindings_[index(id)].same)]; }

  void add_input(const Interface::Port& port) {
    if (port.value == kNoValue)
      return builder_.locate(port.dim, builder_.input(port.name, at::kLong, {}), std::nullopt);
    if (const auto flaw = flaw_of(port.value))
      fail("export_onnx: the input {} is {}.", port.name, *flaw);
    binding(port.value).term =
        builder_.input(port.name, data_[port.value].type.dtype, graph_.sizes_of(port.value));
  }

  /// Says what ONNX lacks for a value, if anything.
  std::optional<std::string> flaw_of(ValueId id) const {
    const TensorType& type = data_[id].type;
    if (type.strides.size() != type.sizes.size())
      return "a sparse tensor, which cannot be exported";
    if (onnx_element_type(type.dtype) != 0 || type.dtype == at::kComplexFloat ||
        type.dtype == at::kComplexDouble)
      return std::nullopt;
    return fmt::format("a tensor of {}, which cannot be exported", c10::toString(type.dtype));
  }

  /// Whether the node reads such a value from an op, which has then been reported.
  bool follows_flaw(const NodeData& node) const {
    return std::ranges::any_of(node.inputs,
                               [&](ValueId id) { return data_[id].producer && flaw_of(id); });
  }

  Term read(ValueId id) {
    Binding& bound = binding(id);
    const size_t version = binding(bound.root).version;
    if (bound.term && bound.version == version) return bound.term;
    id = bindings_[index(id)].same;
    if (bound.parent != kNoValue) {
      bound.term = take_view(id, read(bound.parent));
      bound.version = version;
    } else if (const auto producer = data_[id].producer) {
      obstacles_.add(data_[*producer], "has a rule for its first result only, and another is used");
      bound.term = builder_.placeholder(data_[id].type.dtype);
    } else {
      bound.term = store(id);
    }
    return bound.term;
  }

  Term store(ValueId id) {
    const ValueData& value = data_[id];
    const auto settled = interface_.settled.find(id);
    const at::Tensor tensor =
        settled != interface_.settled.end() ? settled->second : stored_tensor(value);
    if (const auto flaw = flaw_of(id)) fail("export_onnx: {} is {}.", name_of(value), *flaw);
    return builder_.weight(tensor, value.name);
  }

  /// Runs the rule of a view's producer on other contents of its parent.
  Term take_view(ValueId view, const Term& of) {
    const NodeId producer = *data_[view].producer;
    const ValueId parent = binding(view).parent;
    Call call(graph_, producer, builder_, [&](ValueId id) { return id == parent ? of : read(id); });
    const auto position = std::ranges::find(call.targets(), view) - call.targets().begin();
    return find_rule(data_, call.node())->lower(call)[position];
  }

  /// Returns, for each element of a value, the row-major position that it has in its root.
  Term positions_in_root(ValueId id) {
    const Binding& bound = binding(id);
    if (bound.parent == kNoValue) return positions(builder_, graph_.sizes_of(id));
    if (data_[*data_[bindings_[index(id)].same].producer].has(Fact::kViewsOtherNumbers))
      throw Unsupported("writes to a view of complex numbers or of their parts (clone it first)");
    return take_view(bindings_[index(id)].same, positions_in_root(bound.parent));
  }

  bool only_reshapes_root(ValueId id) {
    const Binding& bound = binding(id);
    if (bound.parent == kNoValue) return true;
    return data_[*data_[bindings_[index(id)].same].producer].has(Fact::kReshapes) &&
           only_reshapes_root(bound.parent);
  }

  void write(ValueId id, const Term& contents) {
    if (roots_[data_[id].storage] > 1) throw Unsupported(std::string(kSharedMemory));
    Binding& bound = binding(id);
    Binding& root = binding(bound.root);
    const Sizes sizes = graph_.sizes_of(bound.root);
    if (bound.parent != kNoValue && only_reshapes_root(id)) {
      root.term = reshape(contents, sizes);
    } else if (bound.parent != kNoValue) {
      root.term = overwrite(read(bound.root), sizes, positions_in_root(id), contents);
    }
    bound.term = contents;
    bound.version = ++root.version;
  }

  void visit(NodeId id) {
    const NodeData& node = data_[id];
    if (node.kind == NodeData::Kind::kFunction) {
      for (size_t i = 0; i < node.results.size(); ++i) {
        if (node.results[i] != kNoValue) pass_on(node.arguments[1].values[i], node.results[i]);
      }
      return;
    }
    require_no_values(data_, id, constants_, only_reports_);
    if (node.modes.any_autocast())
      throw Unsupported("runs under autocast (trace without it, and without a 16-bit precision)");
    if (node.kind != NodeData::Kind::kOp || (node.outputs.empty() && node.writes.empty())) return;
    if (node.draws()) {
      const std::string draw = fmt::format("{} in {}", node.name(), detail::where(node.site));
      if (std::ranges::count(draws_, draw) == 0) draws_.push_back(draw);
    }
    if (gives_nothing(node)) return;
    if (!constants_.is_constant(id)) return lower_op(id);
    const auto is_settled = [&](ValueId value) {
      return interface_.settled.contains(binding(value).root);
    };
    if (changes_contents(node) && std::ranges::any_of(node.writes, is_settled)) return fold(id);
    try {
      lower_op(id);
    } catch (const Unsupported&) {
      fold(id);
    }
  }

  /// Stores the node's results and returns true if they are always empty. Engines stumble over
  /// those.
  bool gives_nothing(const NodeData& node) {
    const auto is_empty = [&](ValueId id) {
      const Sizes sizes = graph_.sizes_of(id);
      return product(sizes) == 0 && !flaw_of(id) &&
             std::ranges::all_of(sizes, [&](const Formula& size) { return builder_.knows(size); });
    };
    if (node.outputs.empty() || node.has(Fact::kResizes) ||
        !std::ranges::all_of(node.outputs, is_empty) || !std::ranges::all_of(node.writes, is_empty))
      return false;
    for (const ValueId id : node.outputs)
      bindings_[index(id)].term = filled(builder_, 0, data_[id].type.dtype, graph_.sizes_of(id));
    return true;
  }

  /// An op such as t_ counts as a write, though it only changes how a tensor sees its memory.
  static bool changes_contents(const NodeData& node) {
    return !node.writes.empty() && !node.has(Fact::kSetsAutogradFlag) &&
           (!node.op->hasTag(at::Tag::inplace_view) || node.has(Fact::kResizes));
  }

  /// Has libtorch run a constant node, and stores what it gives.
  void fold(NodeId id) {
    const NodeData& node = data_[id];
    const auto stored = [&](ValueId value) {
      if (const auto flaw = flaw_of(value)) throw Unsupported("gives " + *flaw);
      if (only_reports_) return builder_.placeholder(data_[value].type.dtype);
      return builder_.weight(constants_.compute({&value, 1}, id, interface_.settled)[0],
                             data_[value].name);
    };
    for (const ValueId written : changes_contents(node) ? node.writes : ValueIds()) {
      if (roots_[data_[written].storage] > 1) throw Unsupported(std::string(kSharedMemory));
      const ValueId root = binding(written).root;
      binding(root).term = stored(root);
      ++binding(root).version;
    }
    for (const ValueId output : node.outputs) {
      const ValueId shared = shared_argument(node, output);
      if (shared != kNoValue && changes_contents(node) &&
          data_[shared].type.sizes == data_[output].type.sizes) {
        pass_on(shared, output);
      } else {
        // A view that is stored by itself would miss later writes, so those are then refused.
        bind_root(output, stored(output));
      }
    }
  }

  void pass_on(ValueId from, ValueId to) {
    bindings_[index(to)].same = bindings_[index(from)].same;
  }

  /// Returns the argument whose memory a result lies in, or kNoValue. A written one comes first.
  ValueId shared_argument(const NodeData& node, ValueId result) const {
    const auto shares = [&](ValueId id) { return data_[id].storage == data_[result].storage; };
    const auto& formals = node.op->schema().arguments();
    for (size_t a = 0; a < formals.size(); ++a) {
      const ValueIds& values = node.arguments[a].values;
      if (formals[a].alias_info() != nullptr && values.size() == 1 && values[0] != kNoValue &&
          shares(values[0]))
        return values[0];
    }
    const auto* found = std::ranges::find_if(node.inputs, shares);
    return found != node.inputs.end() ? *found : kNoValue;
  }

  void lower_op(NodeId id) {
    const NodeData& node = data_[id];
    for (size_t i = 0; i < node.inputs.size() + node.outputs.size(); ++i) {
      if (const auto flaw = flaw_of(node.operand(i))) throw Unsupported("works on " + *flaw);
    }
    const OnnxRule* users_rule = find_rule(rules_, node);
    const Rule* rule = find_rule(data_, node);
    if (users_rule == nullptr && rule == nullptr)
      throw Unsupported(node.is("set_data") ? "has no rule (use data().copy_)" : "has no rule");
    for (size_t i = 0; i < node.inputs.size() + node.outputs.size() && users_rule == nullptr; ++i) {
      if (at::isComplexType(data_[node.operand(i)].type.dtype) && !rule->takes_complex)
        throw Unsupported("has no rule for complex numbers (use view_as_real)");
    }
    Call call(
        graph_, id, builder_, [&](ValueId value) { return read(value); },
        users_rule == nullptr && rule->widens);
    const bool writes = changes_contents(node);
    for (const ValueId written : node.writes) {
      const auto storage = [&](ValueId value) { return data_[value].storage; };
      if (std::ranges::count(call.targets(), storage(written), storage) == 0)
        throw Unsupported("updates statistics (call eval() before tracing)");
    }
    const Results results = users_rule != nullptr ? apply(*users_rule, call) : rule->lower(call);
    if (users_rule == nullptr) call.require_all_asked();
    for (size_t i = 0; i < results.size(); ++i) {
      const ValueId target = call.targets()[i];
      const ValueId shared = node.outputs.empty() ? target : shared_argument(node, target);
      if (shared != kNoValue && !writes) {
        if (rule == nullptr) throw Unsupported("returns a view, which a rule of yours cannot");
        bind_view(target, shared, results[i]);
        continue;
      }
      const Term term = cast(results[i], data_[target].type.dtype);
      describe(target, term);
      if (shared == kNoValue) {
        bind_root(target, term);
      } else if (graph_.sizes_of(shared) == graph_.sizes_of(target)) {
        write(shared, term);
        pass_on(shared, target);
      } else if (product(graph_.sizes_of(shared)) == 0 && data_[shared].producer) {
        bindings_[index(target)].term = term;  // It is an empty tensor that the op has resized.
      } else {
        throw Unsupported("resizes a tensor that is not empty");
      }
    }
  }

  void bind_root(ValueId id, const Term& term) {
    ++roots_[data_[id].storage];
    bindings_[index(id)].term = term;
  }

  void bind_view(ValueId view, ValueId parent, const Term& term) {
    if (data_[view].type.dtype != data_[parent].type.dtype &&
        !data_[*data_[view].producer].has(Fact::kViewsOtherNumbers))
      throw Unsupported("sees a tensor's bytes as another dtype");
    if (term.id == read(parent).id) return pass_on(parent, view);
    const ValueId root = binding(parent).root;
    bindings_[index(view)] = {view, root, parent, term, binding(root).version};
    describe(view, term);
  }

  /// Gives the file a value's type, and lets later rules use those of its sizes that have no
  /// formula.
  void describe(ValueId id, const Term& term) {
    const Sizes sizes = graph_.sizes_of(id);
    builder_.annotate(term, data_[id].type.dtype, sizes);
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis].kind() == Formula::Kind::kDim && !builder_.knows(sizes[axis]))
        builder_.locate(sizes[axis].position(), term, axis);
    }
  }

  const SymbolicGraph& graph_;
  const GraphData& data_;
  const Interface& interface_;
  const UserRules& rules_;
  bool only_reports_;
  Builder builder_;
  Constants constants_;
  std::vector<Binding> bindings_;
  /// For each storage, how many roots lie in it.
  std::vector<int> roots_;
  /// The ops that draw random numbers, each with its block and line.
  std::vector<std::string> draws_;
  Obstacles obstacles_;
};

}  // namespace

OnnxModel lower(const SymbolicGraph& graph, const Interface& interface, const UserRules& rules,
                int64_t opset) {
  return Lowering(graph, interface, rules, opset, /*only_reports=*/false).run();
}

void report_obstacles(const GraphData& graph, const UserRules& rules, int64_t opset) {
  Interface interface;
  for (size_t v = 0; v < graph.values.size(); ++v) {
    const ValueData& value = graph.values[v];
    if (!value.producer && (value.role == Role::kInput || value.source.member != nullptr))
      interface.inputs.push_back({name_of(value), ValueId(v)});
  }
  Lowering({graph}, interface, rules, opset, /*only_reports=*/true).run();
}

}  // namespace blockgraph::detail::lowering
