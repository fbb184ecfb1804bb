#pragma once

#include <set>

#include "support/checks.h"

// The tables under "What does not export" in docs/onnx.md.
namespace support {

/// Returns the ops that never export, which the first table has. A name may have a `*`.
const std::set<std::string>& ops_that_never_export();
/// Returns the entry of that table which stands for `op`, or an empty string.
std::string listing_of(const std::string& op);
/// Whether the second table has `op`, as one that exports in some of its uses.
bool has_limits(const std::string& op);

/// Passes if an export's error names ops, and the manual says of each that it may be refused so.
testing::AssertionResult is_foretold_by_the_manual(const std::string& error);

}  // namespace support
