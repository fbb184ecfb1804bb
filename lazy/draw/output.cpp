#include "blockgraph/lazy/draw/output.h"

#include <algorithm>
#include <atomic>
#include <fstream>

#include "blockgraph/lazy/draw/draw.h"
#include "blockgraph/scope/platform/files.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::atomic<std::chrono::milliseconds> graphviz_timeout{std::chrono::minutes(1)};

/// Graphviz draws a frame's title before the arrows, and routes none around it. So this takes a
/// finished layout, and puts each title into a box of its own, which is drawn after them.
std::string with_raised_titles(std::string layout, std::span<const FrameTitle> titles) {
  std::string boxes = "layout=nop2; outputorder=edgesfirst;\n";
  for (const auto& [cluster, label, ground] : titles) {
    constexpr std::string_view kPosition = "\tlp=\"";
    const size_t frame = layout.find(fmt::format("\tsubgraph cluster_{} {{\n", cluster));
    const size_t begin = layout.find(kPosition, frame);
    if (begin == std::string::npos) continue;
    const std::string_view rest = std::string_view(layout).substr(begin + kPosition.size());
    boxes += fmt::format(
        "title{} [{} pos=\"{}\" shape=plain margin=0 height=0 style=filled fillcolor=\"{}\" "
        "tooltip=\" \"];\n",
        cluster, label, rest.substr(0, rest.find('"')), ground);
    const size_t own = layout.find("\tlabel=<", frame);
    layout.replace(own, layout.find(">>,\n", own) + 2 - own, "label=\"\"");
  }
  return layout.insert(layout.rfind('}'), boxes);
}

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
  const std::chrono::milliseconds limit = graphviz_timeout;
  ProgramResult dot;
  try {
    dot = run_program({"dot", fmt::format("-T{}", format)}, source, limit);
  } catch (const std::system_error& error) {
    fail("{}: this picture needs Graphviz's dot on PATH ({}). Install Graphviz.", operation,
         error.what());
  }
  if (dot.timed_out) {
    fail(
        "{}: Graphviz was stopped after {:g} s. Choose a smaller picture, as with a lower depth; "
        "draw a traced graph to .html, which is laid out block by block; write a .dot file; or "
        "allow more time with blockgraph::set_graphviz_timeout.",
        operation, std::chrono::duration<double>(limit).count());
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
                   std::string_view source, std::span<const FrameTitle> titles) {
  const std::string format = format_of(operation, file, ".svg, .png, .pdf or .dot");
  if (is_dot(format)) return write_file(operation, file, source);
  const std::string raised =
      titles.empty() ? "" : with_raised_titles(run_dot(operation, "dot", source), titles);
  write_file(operation, file, run_dot(operation, format, titles.empty() ? source : raised));
}

}  // namespace blockgraph::detail

void blockgraph::set_graphviz_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0 || timeout > std::chrono::years(1))
    detail::fail("set_graphviz_timeout: the timeout is {} ms, and must be from 1 ms to a year.",
                 timeout.count());
  detail::graphviz_timeout = timeout;
}
