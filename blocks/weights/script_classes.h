#pragma once

#include <map>
#include <set>
#include <string>

#include "blockgraph/blocks/weights/zip_records.h"

namespace blockgraph::detail {

/// Tells the state of a TorchScript module from its other attributes, such as an LSTM's
/// `_flat_weights`. The pickle has both alike, and only the source of the class lists the state.
/// That source is searched as text, and never compiled.
class ScriptClasses {
 public:
  explicit ScriptClasses(const ZipRecords& zip) : zip_(zip) {}

  /// Whether `name` is a parameter or a buffer. Where the source does not say, every name is.
  bool is_state(std::string_view script_class, std::string_view name);

 private:
  using Names = std::set<std::string, std::less<>>;

  void read_source(const std::string& module);

  const ZipRecords& zip_;
  std::set<std::string> read_modules_;
  int64_t read_bytes_ = 0;
  std::map<std::string, Names, std::less<>> state_;
};

}  // namespace blockgraph::detail
