#include "blockgraph/lazy/draw/output.h"

#include <algorithm>
#include <fstream>

#include "blockgraph/scope/platform/files.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

std::string format_of(std::string_view operation, const std::filesystem::path& file,
                      std::string_view offered) {
  std::string format = file.extension().string();
  format.erase(0, 1);
  if (format.empty())
    fail("{}: {} has no extension to pick the format. Add {}.", operation, file.string(), offered);
  std::ranges::transform(format, format.begin(), [](unsigned char c) { return std::tolower(c); });
  return format;
}

void write_file(std::string_view operation, const std::filesystem::path& file,
                std::string_view contents) {
  namespace fs = std::filesystem;
  const auto refuse = [&](const std::string& cause) {
    fail("{}: cannot write {}: {}.", operation, file.string(), cause);
  };
  try {
    const fs::path folder = fs::absolute(file).parent_path();
    fs::create_directories(folder);
    // Beside the target, so that the rename at the end is atomic.
    const ScratchFolder scratch(folder / ".blockgraph-");
    const fs::path whole = scratch.path() / "file";
    std::ofstream stream(whole, std::ios::binary);
    stream << contents;
    stream.close();
    if (!stream) refuse(last_error());
    fs::rename(whole, file);
  } catch (const fs::filesystem_error& error) {
    refuse(error.code().message());
  }
}

// No shell runs, and no path is among the arguments.
std::string run_dot(std::string_view operation, std::string_view format, std::string_view source) {
  ProgramResult dot;
  try {
    dot = run_program({"dot", fmt::format("-T{}", format)}, source);
  } catch (const std::system_error& error) {
    fail("{}: this picture needs Graphviz's dot on PATH ({}). Install Graphviz.", operation,
         error.what());
  }
  if (dot.errors.starts_with("Format: ")) {
    fail(
        "{}: .{} is no format that Graphviz writes. Take .svg, .png or .pdf, or .html for a traced "
        "graph.",
        operation, format);
  }
  if (!dot.succeeded) fail("{}: Graphviz could not write .{}: {}", operation, format, dot.errors);
  return std::move(dot.output);
}

bool is_dot(std::string_view format) { return format == "dot" || format == "gv"; }

void write_picture(std::string_view operation, const std::filesystem::path& file,
                   std::string_view source) {
  const std::string format = format_of(operation, file, ".svg, .png, .pdf or .dot");
  if (is_dot(format)) return write_file(operation, file, source);
  write_file(operation, file, run_dot(operation, format, source));
}

}  // namespace blockgraph::detail
