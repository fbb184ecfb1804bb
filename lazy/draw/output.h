#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

// How pictures get to disk. `operation` is the public function, for messages.
namespace blockgraph::detail {

/// Graphviz takes minutes from about here on.
inline constexpr size_t kMaxLaidOutBoxes = 5000;

/// The file's extension in lower case, without the dot. If it has none, throws and names `offered`.
std::string format_of(std::string_view operation, const std::filesystem::path& file,
                      std::string_view offered);

/// Creates missing folders and replaces the file in one step, so a failure leaves no part of it.
void write_file(std::string_view operation, const std::filesystem::path& file,
                std::string_view contents);

/// What Graphviz's `dot` makes of `source` in `format`.
std::string run_dot(std::string_view operation, std::string_view format, std::string_view source);

bool is_dot(std::string_view format);

/// The title of the frame "cluster_N" in a DOT text.
struct FrameTitle {
  int cluster = 0;
  /// Its `label=` attribute, and the colour behind it.
  std::string label;
  std::string_view ground;
};

/// Writes DOT text as it is to a .dot or .gv file, and through Graphviz to any other. There,
/// arrows pass beneath the `titles`.
void write_picture(std::string_view operation, const std::filesystem::path& file,
                   std::string_view source, std::span<const FrameTitle> titles = {});

}  // namespace blockgraph::detail
