#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "blockgraph/scope/error.h"
#include "blockgraph/scope/scope.h"

namespace blockgraph::detail {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// An exception's message without the backtrace that libtorch appends.
std::string message_of(const std::exception& error);

std::string join_path(std::string_view parent, std::string_view name);
/// A block's path, or its class for the root, whose path is empty.
std::string display_path(std::string_view path, std::string_view class_name);
std::string display_path(const Scope& scope);
/// That, and after the first call such as " (2nd call)": an ordinal, since `call_number` is from 0.
std::string call_title(const Scope& scope);
/// Returns a name such as "bfloat16", or nothing for a dtype that is no block's precision.
std::string_view precision_name(c10::ScalarType dtype);
/// "stage_id=1 activation_checkpointing=true", of what is set.
std::string config_text(const BlockConfig& config);
/// "gpt.cpp:88", or nothing where the line is unknown.
std::string short_location(const SourceLocation& location);

/// "25,557,032"
std::string with_commas(int64_t number);
/// "4.089 G"
std::string with_prefix(int64_t number);
/// "97.5 MiB"
std::string byte_size(int64_t bytes);

}  // namespace blockgraph::detail
