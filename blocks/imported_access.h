#pragma once

#include "blockgraph/blocks/imported.h"

namespace blockgraph::detail {

/// What `train` and `is_training` mean for one module from Python.
class TrainMode {
 public:
  virtual ~TrainMode() = default;
  /// Throws, with nothing changed, if the module cannot have that mode.
  virtual void set(bool training) = 0;
  virtual bool get() const = 0;
};

/// Opens an ImportedModule to those that build and run one.
struct ImportedAccess {
  static auto& transient_buffers(ImportedModule& module) { return module.transient_buffers_; }
  static auto& constants(ImportedModule& module) { return module.constants_; }
  static auto converted_to(const ImportedModule& module) { return module.converted_to_; }
};

}  // namespace blockgraph::detail
