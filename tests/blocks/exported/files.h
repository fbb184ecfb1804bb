#pragma once

#include <caffe2/serialize/inline_container.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/checks.h"

// The files that files/make.py has written.
namespace support::exported {

using Tensors = std::vector<Tensor>;

inline std::filesystem::path file(const std::string& name) {
  return std::filesystem::path(BLOCKGRAPH_RELEASED).parent_path() / "blocks/exported/files" / name;
}

inline std::shared_ptr<bg::ExportedModule> load(const std::string& name) {
  return bg::load_exported(file(name + ".pt2"));
}

inline std::string bytes_of(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(stream), {}};
}

/// What Python has computed with one model.
class Expected {
 public:
  explicit Expected(const std::string& name) {
    const std::string bytes = bytes_of(file(name + ".expected"));
    for (const auto& item : torch::pickle_load({bytes.begin(), bytes.end()}).toGenericDict())
      tensors_[item.key().toStringRef()] = item.value().toTensor();
  }

  /// Returns copies of the tensors of one call, whose `kind` is "input" or "output".
  Tensors list(int call, const std::string& kind) const {
    Tensors found;
    const auto key = [&] { return c10::str(call, '.', kind, '.', found.size()); };
    while (tensors_.contains(key())) found.push_back(tensors_.at(key()).clone());
    return found;
  }
  Tensors inputs(int call = 0) const { return list(call, "input"); }

  /// Makes each of Python's calls through `forward`, and compares results, gradients and buffers.
  /// Another processor rounds in its own way, so `./dev pretrained` is what compares bits.
  void check(nn::Module& model, const std::function<Tensors(const Tensors&)>& forward) const {
    ASSERT_FALSE(inputs().empty());
    for (int call = 0; !inputs(call).empty(); ++call) {
      SCOPED_TRACE(c10::str("call ", call));
      torch::manual_seed(call);
      model.zero_grad();
      const Tensors outputs = forward(inputs(call));
      const Tensors wanted = list(call, "output");
      ASSERT_EQ(outputs.size(), wanted.size());
      for (auto next = wanted.begin(); const Tensor& output : outputs) expect_near(output, *next++);
      if (!with_prefix(c10::str(call, ".grad.")).empty()) outputs[0].square().sum().backward();
      for (const auto& [path, gradient] : with_prefix(c10::str(call, ".grad."))) {
        // For a branch that is not taken, Python gives zeros.
        const Tensor own = model.named_parameters()[path].grad();
        expect_near(own.defined() ? own : torch::zeros_like(gradient), gradient);
      }
    }
    for (const auto& [path, buffer] : with_prefix("state."))
      expect_near(model.named_buffers()[path], buffer);
  }

 private:
  static void expect_near(const Tensor& actual, const Tensor& wanted) {
    ASSERT_EQ(actual.sizes(), wanted.sizes());
    ASSERT_EQ(actual.scalar_type(), wanted.scalar_type());
    const double scale = wanted.numel() == 0 ? 0 : wanted.abs().max().item<double>();
    EXPECT_TRUE(actual.allclose(wanted, 0, 1e-4 * std::max(scale, 1.0))) << actual << wanted;
  }

  std::map<std::string, Tensor> with_prefix(const std::string& prefix) const {
    std::map<std::string, Tensor> found;
    for (const auto& [key, tensor] : tensors_) {
      if (key.starts_with(prefix)) found[key.substr(prefix.size())] = tensor;
    }
    return found;
  }

  std::map<std::string, Tensor> tensors_;
};

/// The records of a .pt2 file, to be changed and written again with good checksums.
struct Records {
  static constexpr const char* kProgram = "models/model.json";
  static constexpr const char* kWeights = "data/weights/model_weights_config.json";

  explicit Records(const std::string& name) {
    caffe2::serialize::PyTorchStreamReader reader(file(name + ".pt2"));
    for (const std::string& record : reader.getAllRecords()) {
      const auto [data, size] = reader.getRecord(record);
      if (!record.starts_with('.'))
        texts[record].assign(static_cast<const char*>(data.get()), size);
    }
  }

  Records& edit(const std::string& record, const std::function<void(nlohmann::json&)>& change) {
    nlohmann::json parsed = nlohmann::json::parse(texts.at(record));
    change(parsed);
    texts[record] = parsed.dump();
    return *this;
  }
  Records& edit_nodes(const std::function<void(nlohmann::json&)>& change) {
    return edit(kProgram,
                [&](auto& program) { change(program["graph_module"]["graph"]["nodes"]); });
  }

  std::shared_ptr<bg::ExportedModule> load() const {
    const Scratch scratch;
    caffe2::serialize::PyTorchStreamWriter writer(scratch / "changed.pt2");
    for (const auto& [record, text] : texts) writer.writeRecord(record, text.data(), text.size());
    writer.writeEndOfFile();
    return bg::load_exported(scratch / "changed.pt2");
  }

  std::map<std::string, std::string> texts;
};

/// Returns "path op line" for each node, with "#1" after the path in a block's second call.
inline std::vector<std::string> sites_of(const bg::Graph& graph) {
  std::vector<std::string> sites;
  for (const bg::Node& node : graph.nodes()) {
    EXPECT_EQ(node.placement(), bg::Placement::kExact) << node.op_name();
    const std::filesystem::path source(node.location().file);
    sites.push_back(c10::str(
        node.block_path(), node.call_number() > 0 ? c10::str('#', node.call_number()) : "", ' ',
        node.op_name().substr(6), ' ', source.filename().string(), ':', node.location().line));
  }
  return sites;
}

/// Returns "make.py:LINE" for the line of that script which holds `text`.
inline std::string line_with(const std::string& text) {
  const std::string script = bytes_of(file("make.py"));
  const std::string before = script.substr(0, script.find(text));
  return c10::str("make.py:", std::ranges::count(before, '\n') + 1);
}

}  // namespace support::exported
