#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "blockgraph/blocks/weights/pickled_tensor.h"
#include "blockgraph/blocks/weights/zip_records.h"

// The archive that torch.export.save writes, as far as its tensors go. Errors name `file`.
namespace blockgraph::detail {

/// One entry of an exported program's state dict, or one of its constants.
struct ExportedTensor {
  PickledTensor view;
  bool is_parameter = false;
  bool requires_grad = false;
  /// Whether it lies outside the state dict, as a buffer that is not persistent does.
  bool is_constant = false;
};

/// Whether torch.export.save or AOTInductor wrote the archive.
bool is_exported_archive(const ZipRecords& zip);

/// Returns the name of the program in the archive. Throws if it has none, or a layout that is too
/// old or too new.
std::string exported_program_name(const ZipRecords& zip, const std::filesystem::path& file);

/// Parses a record as JSON. Throws if it is damaged, or past the limits of size and depth.
nlohmann::json read_exported_json(const ZipRecords& zip, const std::string& record,
                                  const std::filesystem::path& file);

/// Returns the dtype that has this number in the export's schema, or Undefined.
at::ScalarType exported_dtype(int64_t number);

/// Returns the program's tensors by their paths. One that cannot be read has an obstacle.
std::map<std::string, ExportedTensor> exported_tensors(const ZipRecords& zip,
                                                       const std::string& program,
                                                       const std::filesystem::path& file);

}  // namespace blockgraph::detail
