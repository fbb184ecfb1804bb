#include "blockgraph/scope/text.h"

#include <array>
#include <filesystem>

namespace blockgraph::detail {
namespace {

std::pair<double, size_t> scaled(int64_t number, double step) {
  auto value = static_cast<double>(number);
  size_t steps = 0;
  for (; value >= step; ++steps) value /= step;
  return {value, steps};
}

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

std::string join_path(std::string_view parent, std::string_view name) {
  return parent.empty() ? std::string(name) : fmt::format("{}.{}", parent, name);
}

std::string display_path(std::string_view path, std::string_view class_name) {
  return std::string(path.empty() ? class_name : path);
}

std::string display_path(const Scope& scope) {
  return display_path(scope.path(), scope.class_name());
}

std::string call_title(const Scope& scope) {
  const int call = scope.call_number() + 1;
  if (call <= 1) return display_path(scope);
  constexpr std::array<std::string_view, 4> kEndings{"th", "st", "nd", "rd"};
  const int ending = call % 10 < 4 && call % 100 / 10 != 1 ? call % 10 : 0;
  return fmt::format("{} ({}{} call)", display_path(scope), call, kEndings[ending]);
}

std::string_view precision_name(c10::ScalarType dtype) {
  return dtype == c10::kFloat      ? "float32"
         : dtype == c10::kBFloat16 ? "bfloat16"
         : dtype == c10::kHalf     ? "float16"
         : dtype == c10::kChar     ? "int8"
                                   : "";
}

std::string config_text(const BlockConfig& config) {
  std::vector<std::string> settings;
  if (const auto stage = config.stage_id()) settings.push_back(fmt::format("stage_id={}", *stage));
  if (const auto on = config.activation_checkpointing())
    settings.push_back(fmt::format("activation_checkpointing={}", *on));
  if (const auto on = config.sharded()) settings.push_back(fmt::format("sharded={}", *on));
  if (const auto on = config.sync_batch_norm())
    settings.push_back(fmt::format("sync_batch_norm={}", *on));
  if (const auto on = config.fast_kernels())
    settings.push_back(fmt::format("fast_kernels={}", *on));
  if (const auto dtype = config.precision())
    settings.push_back(fmt::format("precision={}", precision_name(*dtype)));
  return fmt::to_string(fmt::join(settings, " "));
}

std::string short_location(const SourceLocation& location) {
  if (location.line == 0) return {};
  return fmt::format("{}:{}", std::filesystem::path(location.file).filename().string(),
                     location.line);
}

std::string with_commas(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

std::string with_prefix(int64_t number) {
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P", "E"};
  const auto [value, steps] = scaled(number, 1000);
  return steps == 0 ? std::to_string(number) : fmt::format("{:.3f} {}", value, kPrefixes.at(steps));
}

std::string byte_size(int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const auto [value, steps] = scaled(bytes, 1024);
  return fmt::format("{:.{}f} {}", value, steps == 0 ? 0 : 1, kUnits.at(steps));
}

}  // namespace blockgraph::detail
