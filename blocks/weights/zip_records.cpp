// The offsets of fields are those of PKWARE's APPNOTE.TXT.

#include "blockgraph/blocks/weights/zip_records.h"

#include <caffe2/serialize/inline_container.h>
#include <libdeflate.h>

#include <algorithm>
#include <cstring>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using safetensors::refuse;

class FileReader : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit FileReader(std::shared_ptr<const File> file) : file_(std::move(file)) {}
  size_t size() const override { return file_->size(); }
  size_t read(uint64_t position, void* data, size_t bytes, const char* /*what*/) const override {
    if (position > size() || bytes > size() - position) return 0;
    file_->read(static_cast<int64_t>(position), data, static_cast<int64_t>(bytes));
    return bytes;
  }

 private:
  std::shared_ptr<const File> file_;
};

[[noreturn]] void refuse_archive(const File& file, std::string_view cause) {
  refuse(file.path(),
         fmt::format("this zip archive is cut short, or is none that torch.save wrote: {:.200}",
                     cause));
}

/// `header` has to reach past the field.
template <class Number>
Number field_of(std::string_view header, size_t offset) {
  Number number = 0;
  std::memcpy(&number, header.data() + offset, sizeof(number));
  return number;
}

/// Returns the central directory, which has an entry for each record.
std::string directory_of(const File& file) {
  constexpr int64_t kEndBytes = 22, kLocatorBytes = 20, kEnd64Bytes = 56, kLongestComment = 65535;
  constexpr uint64_t kMaxDirectoryBytes = 100'000'000;
  const auto part = [&](uint64_t offset, uint64_t bytes) {
    const auto size = static_cast<uint64_t>(file.size());
    if (offset > size || bytes > std::min(size - offset, kMaxDirectoryBytes))
      refuse_archive(file, "its directory is damaged, or is over the limit of 100 MB.");
    return file.read(static_cast<int64_t>(offset), static_cast<int64_t>(bytes));
  };
  const int64_t tail_bytes = std::min(file.size(), kLocatorBytes + kEndBytes + kLongestComment);
  const std::string tail = part(file.size() - tail_bytes, tail_bytes);
  const size_t end =
      tail_bytes < kEndBytes ? tail.npos : tail.rfind("PK\5\6", tail_bytes - kEndBytes);
  if (end == tail.npos) refuse_archive(file, "it has no directory at its end.");
  if (end < kLocatorBytes || tail.compare(end - kLocatorBytes, 4, "PK\6\7") != 0)
    return part(field_of<uint32_t>(tail, end + 16), field_of<uint32_t>(tail, end + 12));
  const std::string end64 = part(field_of<uint64_t>(tail, end - kLocatorBytes + 8), kEnd64Bytes);
  return part(field_of<uint64_t>(end64, 48), field_of<uint64_t>(end64, 40));
}

}  // namespace

ZipRecords::ZipRecords(std::shared_ptr<const File> file) : file_(std::move(file)) {
  read_checksums();
  try {
    reader_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(
        std::make_shared<FileReader>(file_));
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    refuse_archive(*file_, message_of(error));
  }
}

ZipRecords::~ZipRecords() = default;

void ZipRecords::read_checksums() {
  constexpr size_t kEntryBytes = 46;
  const std::string directory = directory_of(*file_);
  for (std::string_view rest = directory; rest.size() >= kEntryBytes;) {
    const size_t name_bytes = field_of<uint16_t>(rest, 28);
    const std::string_view name = rest.substr(kEntryBytes, name_bytes);
    // The records lie in one folder, whose name is not part of theirs.
    checksums_.emplace(name.substr(name.find('/') + 1), field_of<uint32_t>(rest, 16));
    rest.remove_prefix(std::min(
        rest.size(),
        kEntryBytes + name_bytes + field_of<uint16_t>(rest, 30) + field_of<uint16_t>(rest, 32)));
  }
}

std::vector<std::string> ZipRecords::names() const {
  std::vector<std::string> found;
  for (const auto& [name, checksum] : checksums_) found.push_back(name);
  return found;
}

std::optional<ZipRecords::Extent> ZipRecords::find(const std::string& record) const {
  // No data deflates by more than this, so a larger size must not lead to an allocation.
  constexpr size_t kBestRatio = 1032;
  if (!checksums_.contains(record)) return std::nullopt;
  try {
    const size_t bytes = reader_->getRecordSize(record);
    if (std::cmp_greater(bytes / kBestRatio, file_->size())) return std::nullopt;
    return Extent{static_cast<int64_t>(reader_->getRecordOffset(record)),
                  static_cast<int64_t>(bytes)};
  } catch (const Error&) {
    throw;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

void ZipRecords::read(const std::string& record, void* data, int64_t bytes,
                      std::string_view title) const {
  try {
    reader_->getRecord(record, data, bytes);
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    refuse(file_->path(), fmt::format("{} is damaged: {:.200}", title, message_of(error)));
  }
  // PyTorch writes 0 where it has been told to compute no checksums.
  const uint32_t expected = checksums_.at(record);
  if (expected == 0 || libdeflate_crc32(0, data, bytes) == expected) return;
  refuse(
      file_->path(),
      fmt::format("{} is damaged: it does not match its checksum. Copy or download the file again.",
                  title));
}

std::string ZipRecords::text(const std::string& record, int64_t max_bytes,
                             std::string_view title) const {
  const std::optional<Extent> extent = find(record);
  if (!extent) refuse_archive(*file_, fmt::format("it lacks the record {}.", record));
  if (extent->bytes > max_bytes)
    refuse(file_->path(), fmt::format("{} is over the limit of {} bytes.", title, max_bytes));
  std::string text(extent->bytes, '\0');
  read(record, text.data(), extent->bytes, title);
  return text;
}

}  // namespace blockgraph::detail
