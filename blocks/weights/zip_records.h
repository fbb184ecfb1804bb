#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace blockgraph::detail {

class File;

/// The records of a zip archive that PyTorch wrote. libtorch's reader finds and unpacks them, but
/// neither checks nor shows their checksums, so those are taken from the archive's directory here.
class ZipRecords {
 public:
  struct Extent {
    /// The position of the record in the file.
    int64_t offset = 0;
    /// The size of the record once it is unpacked.
    int64_t bytes = 0;
  };

  explicit ZipRecords(std::shared_ptr<const File> file);
  ZipRecords(const ZipRecords&) = delete;
  ZipRecords& operator=(const ZipRecords&) = delete;
  ~ZipRecords();

  /// Returns the names of all records, in no order.
  std::vector<std::string> names() const;
  /// Returns nothing if the record is absent, or if what the archive says of it cannot be true.
  std::optional<Extent> find(const std::string& record) const;
  /// Unpacks a record of that many `bytes` into `data`. If it is damaged, this throws an error that
  /// calls it `title`.
  void read(const std::string& record, void* data, int64_t bytes, std::string_view title) const;
  /// Returns a record that has to be there, and to have at most `max_bytes`.
  std::string text(const std::string& record, int64_t max_bytes, std::string_view title) const;

 private:
  void read_checksums();

  std::shared_ptr<const File> file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
  std::unordered_map<std::string, uint32_t> checksums_;
};

}  // namespace blockgraph::detail
