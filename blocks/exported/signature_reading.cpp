// The part of Signature that reads the file.

#include <charconv>

#include "blockgraph/blocks/exported/operands.h"
#include "blockgraph/blocks/exported/signature.h"
#include "blockgraph/blocks/exported/tree_spec.h"
#include "blockgraph/blocks/weights/exported_weights.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {

Signature::Signature(const nlohmann::json& program) {
  const nlohmann::json& module = program.at("graph_module");
  read_names(module);
  size_t index = 0;
  for (const nlohmann::json& spec : module.at("signature").at("input_specs")) {
    if (!spec.contains("user_input") && !spec.contains("constant_input")) continue;
    if (index < inputs_.size()) read_input(spec, program, index);
    ++index;
  }
  if (index != inputs_.size()) fail("it is damaged: its graph and its arguments do not match.");
  if (!program.contains("guards_code")) return;
  for (const nlohmann::json& code : program.at("guards_code")) {
    const auto& text = code.get_ref<const std::string&>();
    const auto lookup = [&](std::string_view source) { return add_source(source); };
    conditions_.push_back({Expression(text, lookup), text});
  }
}

void Signature::read_names(const nlohmann::json& module) {
  const nlohmann::json& call = module.at("module_call_graph").at(0).at("signature");
  const auto known = call.find("forward_arg_names");
  const auto names = known == call.end() || known->is_null()
                         ? std::vector<std::string>()
                         : known->get<std::vector<std::string>>();
  const auto leaves = leaves_of_spec(call.at("in_spec"), module.at("treespec_namedtuple_fields"));
  // A leaf lies in the tuple of positional arguments, or else in the dict of named ones.
  for (const TreePath& path : leaves) {
    if (path.size() < 2) fail("it is damaged: its arguments are no tuple and dict.");
    std::string name = path[1].name;
    // The file does not say where a named argument stands in Python's signature.
    const bool is_positional = path[0].name == "0";
    if (size_t position = 0; is_positional) {
      std::from_chars(name.data(), name.data() + name.size(), position);
      name = position < names.size() ? names[position] : fmt::format("args_{}", name);
    }
    std::string by_names, by_positions, source;
    for (const TreeKey& key : std::span(path).subspan(2)) {
      by_names += '.' + key.name;
      by_positions += '.' + key.position;
      source += key.source;
    }
    const size_t index = inputs_.size();
    inputs_.push_back({.name = name + by_names, .is_positional = is_positional});
    for (const std::string& start : {name, is_positional ? path[1].name : name}) {
      by_path_.try_emplace(start + by_names, index);
      by_path_.try_emplace(start + by_positions, index);
    }
    by_source_[fmt::format("L['{}']{}", name, source)] = index;
    by_source_.try_emplace(fmt::format("L['flat_args'][{}]", index), index);
    by_source_.try_emplace(fmt::format("L['kwargs']['{}']{}", name, source), index);
    // The items of `*args` are called args_0, args_1 and so on.
    if (const size_t cut = name.rfind('_'); cut != name.npos) {
      by_source_.try_emplace(
          fmt::format("L['{}'][{}]{}", name.substr(0, cut), name.substr(cut + 1), source), index);
    }
  }
}

void Signature::read_input(const nlohmann::json& spec, const nlohmann::json& program,
                           size_t index) {
  Input& input = inputs_[index];
  const nlohmann::json& graph = program.at("graph_module").at("graph");
  const nlohmann::json& ranges = program.at("range_constraints");
  const nlohmann::json& argument = spec.contains("user_input")
                                       ? spec.at("user_input").at("arg")
                                       : spec.at("constant_input").at("value");
  const Alternative value(argument);
  if (value.kind == "as_tensor") {
    const nlohmann::json& meta =
        graph.at("tensor_values").at(value.value.at("name").get<std::string>());
    input.kind = Input::Kind::kTensor;
    input.dtype = exported_dtype(meta.at("dtype"));
    if (input.dtype == at::ScalarType::Undefined || meta.at("sizes").size() > kMaxPickledDimensions)
      fail("its input {} has an unknown dtype or too many dimensions.", input.name);
    if (!device_) device_ = exported_device(meta.at("device"));
    for (const nlohmann::json& size : meta.at("sizes"))
      input.extents.push_back(read_extent(size, ranges, {index, input.extents.size()}));
  } else if (value.kind == "as_sym_int" && value.value.contains("as_name")) {
    input.kind = Input::Kind::kInteger;
    input.extents.push_back(
        read_extent(graph.at("sym_int_values").at(value.value.at("as_name").get<std::string>()),
                    ranges, {index, 0}));
  } else {
    input.constant = Operands(std::nullopt).read(argument).constant;
  }
}

Signature::Extent Signature::read_extent(const nlohmann::json& size, const nlohmann::json& ranges,
                                         Place place) {
  if (size.contains("as_int")) return {.sample = size.at("as_int")};
  const nlohmann::json& hint = size.at("as_expr").at("hint");
  Extent extent{.sample = hint.is_null() ? 2 : hint.at("as_int").get<int64_t>(),
                .text = size.at("as_expr").at("expr_str")};
  extent.formula.emplace(extent.text, [&](std::string_view name) {
    const auto [known, is_new] = symbol_numbers_.try_emplace(std::string(name), symbols_.size());
    if (!is_new) return std::optional(known->second);
    Symbol& symbol = symbols_.emplace_back(Symbol{.first = place});
    if (const auto range = ranges.find(known->first); range != ranges.end()) {
      if (!range->at("min_val").is_null()) symbol.min = range->at("min_val");
      if (!range->at("max_val").is_null()) symbol.max = range->at("max_val");
    }
    // Export assumes of any size that it is at least 2, and Python lets 1 pass all the same.
    if (symbol.min == 2) symbol.min = 1;
    return std::optional(known->second);
  });
  return extent;
}

std::optional<size_t> Signature::add_source(std::string_view text) {
  using enum Source::Kind;
  Source source;
  for (const auto& [method, kind] : {std::pair<std::string_view, Source::Kind>(".size()[", kSize),
                                     {".stride()[", kStride},
                                     {".storage_offset()", kOffset}}) {
    const size_t at = text.rfind(method);
    if (at == text.npos) continue;
    source.kind = kind;
    std::from_chars(text.data() + at + method.size(), text.data() + text.size(), source.place.axis);
    text = text.substr(0, at);
  }
  const auto found = by_source_.find(text);
  if (found == by_source_.end()) return std::nullopt;
  source.place.input = found->second;
  const Input& input = inputs_[found->second];
  const bool fits = source.kind == kValue
                        ? input.kind == Input::Kind::kInteger || input.constant.isScalar()
                        : input.kind == Input::Kind::kTensor &&
                              (source.kind == kOffset || source.place.axis < input.extents.size());
  if (!fits) return std::nullopt;
  sources_.push_back(source);
  return sources_.size() - 1;
}

}  // namespace blockgraph::detail::inline exported
