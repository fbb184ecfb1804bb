#include "support/onnx_manual.h"

#include <fnmatch.h>

#include <fstream>
#include <regex>

namespace support {
namespace {

std::set<std::string> matches(const std::string& text, const std::string& pattern) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1), {}};
}

/// Returns the names in the last column of the table that follows `heading`.
std::set<std::string> names_under(const std::string& heading) {
  const std::string manual = c10::str(std::ifstream(BLOCKGRAPH_DOCS "/onnx.md").rdbuf());
  const size_t table = manual.find("\n|", manual.find(heading));
  std::string cells;
  for (const std::string& cell :
       matches(manual.substr(table, manual.find("\n\n", table) - table), R"(\n\|[^|]*\|([^|]*))"))
    cells += cell;
  return matches(cells, R"(`([\w*]+)`)");
}

std::string find_listing(const std::set<std::string>& listed, std::string op) {
  if (op.ends_with('_') && !op.ends_with("__")) op.pop_back();
  const auto found = std::ranges::find_if(listed, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), op.c_str(), 0) == 0;
  });
  return found != listed.end() ? *found : "";
}

}  // namespace

const std::set<std::string>& ops_that_never_export() {
  static const std::set<std::string> listed = names_under("### Ops without a rule");
  return listed;
}

std::string listing_of(const std::string& op) { return find_listing(ops_that_never_export(), op); }

bool has_limits(const std::string& op) {
  static const std::set<std::string> limited = names_under("### Ops with limits");
  return !find_listing(limited, op).empty();
}

testing::AssertionResult is_foretold_by_the_manual(const std::string& error) {
  const std::set<std::string> lines = matches(error, "\n  aten::(.*): in ");
  if (lines.empty()) return testing::AssertionFailure() << error;
  for (const std::string& line : lines) {
    const std::string op = line.substr(0, line.find(' '));
    // The manual has these limits in general, and not op by op.
    const bool is_general =
        std::regex_search(line, std::regex("[cC]omplex|without channels|convert to float|needs "
                                           "opset|empty weight|named dimension"));
    if (!is_general && !op.starts_with('_') && listing_of(op).empty() && !has_limits(op))
      return testing::AssertionFailure() << "the manual does not say that " << line;
  }
  return testing::AssertionSuccess();
}

}  // namespace support
