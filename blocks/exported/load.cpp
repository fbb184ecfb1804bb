// Builds a module tree from an exported program.

#include <algorithm>
#include <cctype>

#include "blockgraph/blocks/exported/graph_reader.h"
#include "blockgraph/blocks/exported/operands.h"
#include "blockgraph/blocks/exported/state.h"
#include "blockgraph/blocks/exported/targets.h"
#include "blockgraph/blocks/exported/tree_spec.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

using nlohmann::json;

/// The newest version of the export's schema that this reader was written for. A later minor
/// version only adds to it.
constexpr std::pair<int64_t, int64_t> kKnownSchema{8, 20};

std::pair<std::string_view, std::string> split_off_name(std::string_view path) {
  const size_t dot = path.rfind('.');
  return {path.substr(0, dot == path.npos ? 0 : dot), std::string(path.substr(dot + 1))};
}

class Loader {
 public:
  explicit Loader(const std::filesystem::path& file)
      : archive_(std::make_shared<ExportedArchive>(file)) {}

  std::shared_ptr<ExportedModule> load() {
    read_program();
    build_modules();
    add_tensors(archive_->tensors(/*defer=*/is_lazy_mode()));
    archive_->close();
    return root_;
  }

 private:
  using State = ExportedModule::State;
  using Feed = State::Feed;
  /// A parameter, a buffer or a constant, and the input of the graph that it is, if any.
  struct Wanted {
    std::string path;
    Feed::Kind kind = Feed::Kind::kConstant;
    std::optional<size_t> input;
  };

  /// The JSON is gone before any weight is read, so that the two never add up.
  void read_program() {
    const json program = archive_->program();
    const json& version = program.at("schema_version");
    const std::pair<int64_t, int64_t> schema{version.at("major"), version.at("minor")};
    const std::string difference = fmt::format(
        "PyTorch {:.40} wrote it with the schema {}.{}, and this blockgraph reads {}.{}. {}",
        program.value("torch_version", "?"), schema.first, schema.second, kKnownSchema.first,
        kKnownSchema.second,
        schema > kKnownSchema ? "Update blockgraph, or export with an older PyTorch."
                              : "Export again with PyTorch 2.11 or later.");
    if (schema.first != kKnownSchema.first) fail("{}", difference);
    try {
      read_graph_module(program);
    } catch (const std::exception& error) {
      if (schema <= kKnownSchema) throw;
      fail("{} The obstacle is: {}", difference, message_of(error));
    }
  }

  void read_graph_module(const json& program) {
    const json& module = program.at("graph_module");
    require_runnable_targets(module.at("graph"));
    owned_state_ = std::make_unique<State>(State{archive_, Signature(program)});
    state_ = owned_state_.get();
    for (const json& entry : module.at("module_call_graph")) {
      // Further calls of a module whose signature was preserved are listed as "path@1".
      const std::string path = entry.at("fqn");
      if (path.find('@') == path.npos) state_->calls.add_module(path);
    }
    read_inputs(module.at("signature").at("input_specs"));
    state_->routine =
        read_graph(module.at("graph"), {state_->calls, *mode_, state_->signature.device()});
    read_outputs(module);
    if (state_->feeds.size() != state_->routine.inputs ||
        state_->written_inputs.size() != state_->routine.outputs.size())
      fail("it is damaged: its graph and its signature do not match.");
  }

  void read_inputs(const json& specs) {
    size_t arguments = 0;
    for (const json& each : specs) {
      const Alternative spec(each);
      const size_t input = state_->feeds.size();
      state_->feeds.emplace_back();
      if (spec.kind == "user_input" || spec.kind == "constant_input") {
        state_->feeds.back().index = arguments++;
        if (spec.value.contains("arg") && spec.value.at("arg").contains("as_tensor"))
          argument_inputs_[spec.value.at("arg").at("as_tensor").at("name")] = input;
        continue;
      }
      if (spec.kind != "parameter" && spec.kind != "buffer" && spec.kind != "tensor_constant")
        fail("it has an input of the kind '{:.200}', which only Python can make.", spec.kind);
      want(spec.value.at(spec.kind + "_name"),
           spec.kind == "parameter" ? Feed::Kind::kParameter
           : spec.kind == "buffer"  ? Feed::Kind::kBuffer
                                    : Feed::Kind::kConstant,
           input);
    }
    for (const auto& [path, entry] : archive_->entries()) {
      if (entry.is_constant || state_inputs_.contains(path)) continue;
      want(path, entry.is_parameter ? Feed::Kind::kParameter : Feed::Kind::kBuffer, std::nullopt);
    }
  }

  void want(const std::string& path, Feed::Kind kind, std::optional<size_t> input) {
    if (!archive_->entries().contains(path))
      fail("it is damaged: it has no data for {}.", safetensors::quote(path));
    if (kind != Feed::Kind::kConstant) state_->calls.add_module(split_off_name(path).first);
    if (input) state_inputs_[path] = *input;
    wanted_.push_back({path, kind, input});
  }

  void read_outputs(const json& module) {
    for (const json& each : module.at("signature").at("output_specs")) {
      const Alternative spec(each);
      std::optional<size_t>& written = state_->written_inputs.emplace_back();
      if (spec.kind == "user_output" || spec.kind == "loss_output") continue;
      if (!spec.kind.ends_with("_mutation"))
        fail("it has an output of the kind '{:.200}'. Export forward alone.", spec.kind);
      const std::string target = spec.kind.substr(0, spec.kind.rfind('_'));
      const auto& inputs = target == "user_input" ? argument_inputs_ : state_inputs_;
      const auto found = inputs.find(spec.value.at(target + "_name"));
      if (found == inputs.end())
        fail("it is damaged: it writes to a tensor that it does not have.");
      written = found->second;
    }
    const json& call = module.at("module_call_graph").at(0).at("signature");
    for (const TreePath& path :
         leaves_of_spec(call.at("out_spec"), module.at("treespec_namedtuple_fields"))) {
      std::string& name = state_->output_names.emplace_back("output");
      for (const TreeKey& key : path) name += '.' + key.name;
    }
    if (std::ranges::count(state_->written_inputs, std::optional<size_t>()) !=
        std::ssize(state_->output_names))
      fail("it is damaged: its graph and its results do not match.");
  }

  void build_modules() {
    const auto& modules = state_->calls.modules();
    // A module that is never called has no class in the file. One with numbered children is a list.
    std::vector<bool> is_list(modules.size());
    for (const ModuleCalls::Module& module : modules) {
      if (module.parent != kNone && split_off_name(module.path).second == "0")
        is_list[module.parent] = true;
    }
    for (size_t index = 0; const auto& [path, parent, known_class, children] : modules) {
      std::string name = !known_class.empty() ? known_class
                         : is_list[index]     ? "ModuleList"
                                              : "Module";
      ++index;
      if (parent == kNone) {
        root_ = std::make_shared<ExportedModule>(std::move(name), mode_, std::move(owned_state_));
        state_->modules.push_back(root_.get());
        state_->children.emplace_back();
        continue;
      }
      torch::nn::Module& holder = *state_->modules[parent];
      const auto child = std::make_shared<ImportedModule>(std::move(name), mode_);
      state_->children.push_back({child, children_of(holder).size()});
      state_->modules.push_back(holder.register_module(split_off_name(path).second, child).get());
    }
  }

  void add_tensors(const std::map<std::string, at::Tensor>& tensors) {
    for (const auto& [path, kind, input] : wanted_) {
      const at::Tensor& tensor = tensors.at(path);
      const ExportedTensor& entry = archive_->entries().at(path);
      const auto [holder_path, name] = split_off_name(path);
      const bool is_constant = kind == Feed::Kind::kConstant;
      Feed feed{kind, 0, is_constant ? 0 : state_->calls.add_module(holder_path)};
      auto& holder = dynamic_cast<ImportedModule&>(*state_->modules[feed.module]);
      if (is_constant) {
        feed.index = ImportedAccess::constants(holder).size();
        ImportedAccess::constants(holder).push_back(tensor);
      } else if (kind == Feed::Kind::kParameter) {
        feed.index = parameters_of(holder).size();
        holder.register_parameter(name, tensor, entry.requires_grad);
      } else {
        feed.index = buffers_of(holder).size();
        holder.register_buffer(name, tensor);
        if (entry.is_constant) ImportedAccess::transient_buffers(holder).push_back(name);
      }
      if (input) state_->feeds[*input] = feed;
    }
  }

  std::shared_ptr<ExportedArchive> archive_;
  std::shared_ptr<FixedMode> mode_ = std::make_shared<FixedMode>("exported", /*assumed=*/false);
  /// The root takes the state over once it is made.
  std::unique_ptr<State> owned_state_;
  State* state_ = nullptr;
  std::shared_ptr<ExportedModule> root_;
  std::vector<Wanted> wanted_;
  /// The inputs of the graph, by the path of a model's tensor and by the name of an argument.
  std::map<std::string, size_t> state_inputs_, argument_inputs_;
};

}  // namespace

void with_file_errors(std::string_view operation, const std::filesystem::path& file,
                      c10::function_ref<void()> action) {
  const auto refuse = [&](std::string_view cause) {
    // The readers of weights begin their messages in the same way.
    const std::string start = fmt::format("{}: {}: ", safetensors::kFormatName, file.string());
    if (cause.starts_with(start)) cause.remove_prefix(start.size());
    fail("{}: {}: {}", operation, file.string(), cause);
  };
  try {
    action();
  } catch (const Error& error) {
    refuse(message_of(error));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    refuse(fmt::format("it is damaged: {:.300}", message_of(error)));
  }
}

}  // namespace detail

std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& file) {
  // Inside `defer`, the archive itself decides what is read now.
  const detail::RealOps real;
  const std::filesystem::path path = file.empty() ? file : std::filesystem::absolute(file);
  std::shared_ptr<ExportedModule> model;
  detail::with_file_errors("load_exported", path, [&] { model = detail::Loader(path).load(); });
  return model;
}

}  // namespace blockgraph
