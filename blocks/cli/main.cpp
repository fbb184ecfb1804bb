// The blockgraph command. It exits with 0 on success, 1 if the work fails, and 2 for a mistake in
// the command line.

#include <ATen/DynamicLibrary.h>
#include <ATen/Parallel.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "blockgraph/blocks/cli/commands.h"
#include "blockgraph/blocks/cli/input_specs.h"
#include "blockgraph/scope/error.h"
#include "blockgraph/version.h"

namespace blockgraph::cli {
namespace {

constexpr int kFailure = 1, kMisuse = 2;

/// The command line, and what it has chosen.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "blockgraph " BLOCKGRAPH_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "Exits with 0 on success, 1 if the work fails, and 2 for a mistake in the command.");
    add_depth(add("summary", "Print a table of the model's blocks", summarize));
    add_drawing(add("draw", "Draw the model as an interactive page or a picture", draw_model));
    add_onnx(add("onnx", "Write the model as an ONNX file", write_onnx));
    add_planning(add("plan", "Divide the model's training among devices", plan));
    CLI::App& bench = add("bench", "Time the model, as it is and optimized", benchmark);
    bench.add_option("--runs", request_.runs, "How many calls to time")
        ->check(CLI::Range(1, 1'000'000))
        ->capture_default_str();
    bench.add_option("--threads", threads_, "How many threads to use")->check(CLI::Range(1, 1024));
  }

  int run(int count, char** words) {
    try {
      app_.parse(count, words);
      // CLI11's own check comes before the one that would name a mistyped subcommand.
      if (command_ == nullptr) throw CLI::RequiredError::Subcommand(1);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kMisuse;
    }
    request_.largest.insert(largest_.begin(), largest_.end());
    if (threads_) at::set_num_threads(*threads_);
    const Report report = work();
    constexpr auto kReplace = nlohmann::json::error_handler_t::replace;
    std::cout << (as_json_ ? report.json.dump(2, ' ', false, kReplace) + '\n' : report.text);
    return std::cout.flush() ? 0 : kFailure;
  }

 private:
  Report work() const {
    Progress progress(is_quiet_);
    progress.set("loading");
    // The dispatcher keeps pointers into a library of ops, so it is never unloaded.
    for (const std::string& library : libraries_)
      at::DynamicLibrary(std::filesystem::absolute(library).c_str(), nullptr, /*leak_handle=*/true);
    return command_(Model(request_.file), request_, progress);
  }

  CLI::App& add(const std::string& name, const std::string& purpose, Command command) {
    CLI::App& sub = *app_.add_subcommand(name, purpose);
    sub.callback([this, command] { command_ = command; });
    sub.add_option("file", request_.file,
                   "A .pt2 file from torch.export.save. Any other is loaded as TorchScript, which "
                   "runs its code.")
        ->required()
        ->check(CLI::ExistingFile);
    const auto fault_of = [](const std::string& text) -> std::string {
      try {
        const InputSpec checked(text);
        return "";
      } catch (const Error& error) {
        return error.what_without_backtrace();
      }
    };
    sub.add_option("-i,--input", request_.inputs,
                   "One input, such as 1x3x224x224 or 1..8x128:int64. Repeat it for each. The "
                   "default is what the file was exported with.")
        ->allow_extra_args(false)
        ->check(fault_of);
    sub.add_option("--ops", libraries_, "A shared library that registers custom ops")
        ->allow_extra_args(false)
        ->check(CLI::ExistingFile);
    sub.add_flag("--json", as_json_, "Print the result as JSON");
    sub.add_flag("-q,--quiet", is_quiet_, "Print no progress");
    return sub;
  }

  void add_depth(CLI::App& sub) {
    sub.add_option("--depth", request_.depth, "How many levels of blocks to show")
        ->check(CLI::NonNegativeNumber);
  }

  void add_drawing(CLI::App& sub) {
    sub.add_option("-o,--output", request_.output,
                   "A .html, .svg, .png, .pdf, .dot or .json file. The default is NAME.html.");
    add_depth(sub);
    sub.add_flag("--parameters", request_.drawing.parameters, "Draw parameters and buffers too");
    sub.add_flag("--time", request_.is_timed, "Run the model, and colour its ops by their time");
  }

  void add_onnx(CLI::App& sub) {
    sub.add_option("-o,--output", request_.output, "The file. The default is NAME.onnx.");
    sub.add_option("--opset", request_.onnx.opset, "The version of ONNX's operators")
        ->capture_default_str();
    sub.add_option("--largest", largest_, "A dimension and its largest size, as in: ids_1 512")
        ->allow_extra_args(false);
    sub.add_option("--samples", request_.onnx.samples,
                   "Confirm the file at this many sizes, and not at every one");
  }

  void add_planning(CLI::App& sub) {
    TrainingOptions& training = request_.training;
    sub.add_option("--devices", training.devices, "How many devices there are")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
    sub.add_option("--memory", training.device_bytes, "The memory of each device, as in 24GiB")
        ->required()
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
    sub.add_option("--micro-batches", training.micro_batches,
                   "How many times the input goes into one step's batch")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
  }

  CLI::App app_{"Looks at, converts and times a PyTorch model, without Python.", "blockgraph"};
  Request request_;
  Command command_ = nullptr;
  std::vector<std::pair<std::string, int64_t>> largest_;
  std::vector<std::string> libraries_;
  std::optional<int> threads_;
  bool as_json_ = false, is_quiet_ = false;
};

}  // namespace
}  // namespace blockgraph::cli

int main(int count, char** words) {
  try {
    return blockgraph::cli::CommandLine().run(count, words);
  } catch (const c10::Error& error) {
    std::cerr << "blockgraph: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "blockgraph: " << error.what() << '\n';
  }
  return blockgraph::cli::kFailure;
}
