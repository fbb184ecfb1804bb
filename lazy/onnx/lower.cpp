#include "blockgraph/lazy/onnx/lower.h"

#include <algorithm>

#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// Collects why nodes cannot be exported.
class Obstacles {
 public:
  void add(const NodeData& node, std::string_view cause) {
    const std::string text = fmt::format("{} {}", node.name(), cause);
    const auto [entry, is_new] = sites_.try_emplace(text);
    if (is_new) order_.push_back(text);
    if (const std::string site = detail::where(node.site);
        std::ranges::count(entry->second, site) == 0)
      entry->second.push_back(site);
  }

  void throw_if_any() const {
    constexpr size_t kShown = 4;
    if (order_.empty()) return;
    std::string lines;
    for (const std::string& text : order_) {
      const std::span sites(sites_.at(text));
      lines += fmt::format("\n  {}: in {}", text,
                           fmt::join(sites.first(std::min(kShown, sites.size())), ", "));
      if (sites.size() > kShown) lines += fmt::format(" and {} more", sites.size() - kShown);
    }
    fail(
        "export_onnx: these ops cannot be exported.{}\nCompute those parts with other ops, or "
        "trace a "
        "function without them. An op that has no rule can get one in OnnxOptions::rules.",
        lines);
  }

 private:
  std::vector<std::string> order_;
  std::unordered_map<std::string, std::vector<std::string>> sites_;
};

/// Walks the nodes in order. Tensors that share memory form a tree of views, whose root holds the
/// contents. A write gives the root new contents, and a view is taken anew when it is next read.
class Lowering {
 public:
  Lowering(const SymbolicGraph& graph, const UserRules& rules)
      : graph_(graph),
        data_(graph.data),
        rules_(rules),
        builder_(graph.fit != nullptr ? graph.fit->dims() : std::span<const Dim>()),
        bindings_(data_.values.size()),
        roots_(data_.writers.size()),
        follows_data_(data_.writers.size()) {
    for (size_t v = 0; v < data_.values.size(); ++v) {
      const ValueData& value = data_.values[v];
      bindings_[v].same = bindings_[v].root = ValueId(v);
      if (value.producer) continue;
      ++roots_[value.storage];
      if (!value.source.literal && !value.source.temporary) follows_data_[value.storage] = true;
    }
  }

  OnnxModel run(const Interface& interface) && {
    for (const Interface::Port& port : interface.inputs) add_input(port);
    for (const Interface::Use& use : interface.uses)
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
    for (const Interface::Port& port : interface.outputs) {
      builder_.move_to({});
      builder_.output(port.name, read(port.value), graph_.sizes_of(port.value));
    }
    obstacles_.throw_if_any();
    return std::move(builder_).finish();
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
    if (onnx_element_type(type.dtype) != 0) return std::nullopt;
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
    const at::Tensor tensor = value.source.get();
    if (!tensor.defined())
      fail("export_onnx: {} has been destroyed. Keep its model alive.", name_of(value));
    if (is_lazy(tensor)) {
      fail("export_onnx: {} has no data yet. Call blockgraph::materialize or load_weights first.",
           name_of(value));
    }
    if (const auto flaw = flaw_of(id)) fail("export_onnx: {} is {}.", name_of(value), *flaw);
    return builder_.weight(tensor, value.name);
  }

  /// Runs the rule of a view's producer on other contents of its parent.
  Term take_view(ValueId view, const Term& of) {
    const NodeId producer = *data_[view].producer;
    const ValueId parent = binding(view).parent;
    Call call(graph_, producer, builder_, [&](ValueId id) { return id == parent ? of : read(id); });
    return find_rule(
        data_, call.node())(call)[std::ranges::find(call.targets(), view) - call.targets().begin()];
  }

  /// Returns, for each element of a value, the row-major position that it has in its root.
  Term positions_in_root(ValueId id) {
    const Binding& bound = binding(id);
    if (bound.parent == kNoValue) return positions(builder_, graph_.sizes_of(id));
    return take_view(bindings_[index(id)].same, positions_in_root(bound.parent));
  }

  bool only_reshapes_root(ValueId id) {
    const Binding& bound = binding(id);
    if (bound.parent == kNoValue) return true;
    return data_[*data_[bindings_[index(id)].same].producer].has(Fact::kReshapes) &&
           only_reshapes_root(bound.parent);
  }

  void write(ValueId id, const Term& contents) {
    if (roots_[data_[id].storage] > 1)
      throw Unsupported("writes to memory that several inputs, parameters or buffers share");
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
    const bool follows_data = std::ranges::any_of(
        node.inputs, [&](ValueId input) { return follows_data_[data_[input].storage]; });
    for (const ValueIds* values : {&node.outputs, &node.writes}) {
      for (const ValueId value : *values) {
        if (follows_data) follows_data_[data_[value].storage] = true;
      }
    }
    if (node.kind == NodeData::Kind::kFunction) {
      for (size_t i = 0; i < node.results.size(); ++i) {
        if (node.results[i] != kNoValue) pass_on(node.arguments[1].values[i], node.results[i]);
      }
      return;
    }
    if (node.can_miss() && !node.assumed && follows_data) {
      throw Unsupported(
          node.kind == NodeData::Kind::kGuard
              ? "hands a tensor's values to C++ code, which a file cannot run (use torch::where)"
              : "gives sizes that depend on values (use a mask)");
    }
    if (node.draws()) throw Unsupported("draws random numbers (pass them in as an input)");
    if (node.modes.any_autocast()) throw Unsupported("runs under autocast (trace without it)");
    if (node.kind == NodeData::Kind::kOp && !(node.outputs.empty() && node.writes.empty()))
      lower_op(id);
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
    Call call(graph_, id, builder_, [&](ValueId value) { return read(value); });
    const OnnxRule* users_rule = find_rule(rules_, node);
    const Rule::Lower rule = find_rule(data_, node);
    if (users_rule == nullptr && rule == nullptr) throw Unsupported("has no rule");
    // An op such as t_ counts as a write, though it only changes how a tensor sees its memory.
    const bool writes = !node.writes.empty() && !node.has(Fact::kSetsAutogradFlag) &&
                        (!node.op->hasTag(at::Tag::inplace_view) || node.has(Fact::kResizes));
    for (const ValueId written : node.writes) {
      const auto storage = [&](ValueId value) { return data_[value].storage; };
      if (std::ranges::count(call.targets(), storage(written), storage) == 0)
        throw Unsupported("updates statistics (call eval() before tracing)");
    }
    const Results results = users_rule != nullptr ? apply(*users_rule, call) : rule(call);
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
    if (data_[view].type.dtype != data_[parent].type.dtype)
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
      if (!builder_.knows(sizes[axis])) builder_.locate(sizes[axis].position(), term, axis);
    }
  }

  const SymbolicGraph& graph_;
  const GraphData& data_;
  const UserRules& rules_;
  Builder builder_;
  std::vector<Binding> bindings_;
  /// For each storage, how many roots lie in it.
  std::vector<int> roots_;
  /// For each storage, whether its contents follow from inputs or from the model's tensors.
  std::vector<bool> follows_data_;
  Obstacles obstacles_;
};

}  // namespace

OnnxModel lower(const SymbolicGraph& graph, const Interface& interface, const UserRules& rules) {
  return Lowering(graph, rules).run(interface);
}

}  // namespace blockgraph::detail::lowering
