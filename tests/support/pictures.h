#pragma once

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/checks.h"

namespace support {

inline std::string read_file(const std::filesystem::path& file) {
  return c10::str(std::ifstream(file).rdbuf());
}
inline nlohmann::json read_json(const std::filesystem::path& file) {
  return nlohmann::json::parse(read_file(file));
}

inline std::string dot_of(const bg::Graph& graph, const bg::DrawOptions& options = {}) {
  std::ostringstream stream;
  bg::write_dot(graph, stream, options);
  return stream.str();
}

inline int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1))
    ++count;
  return count;
}

/// The line of `text` that first has `part`.
inline std::string line_with(const std::string& text, const std::string& part) {
  std::istringstream lines(text);
  std::string line;
  while (std::getline(lines, line) && line.find(part) == std::string::npos) {
  }
  return line;
}

/// Three ops: t, addmm and relu.
struct Layer : nn::Module {
  Tensor forward(const Tensor& x) { return fc(x).relu(); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

inline bg::Net<nn::SequentialImpl> layers(const std::vector<std::string>& names) {
  nn::Sequential model;
  for (const std::string& name : names) model->push_back(name, Layer());
  return bg::wrap(model);
}

inline bg::Graph graph_of(const bg::Net<nn::SequentialImpl>& net) {
  return net.trace(torch::ones({1, 2})).graph();
}

/// Node n takes n + 1 milliseconds.
inline bg::Profile rising_profile(const bg::Graph& graph) {
  std::vector<double> seconds;
  while (seconds.size() < graph.nodes().size())
    seconds.push_back(1e-3 * static_cast<double>(seconds.size() + 1));
  return {graph, seconds};
}

}  // namespace support
