#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace blockgraph::detail {

class File;

/// The containers that torch.save has written.
enum class TorchFormat : uint8_t {
  kZip,
  /// Some pickles and then the storages, as was the default before PyTorch 1.6.
  kStream,
  /// The tar archive of the first versions, in which torchvision published its ResNets.
  kTar,
};

/// Tells the format from the file's first bytes. Returns nullopt if torch.save did not write it.
std::optional<TorchFormat> torch_format_of(const File& file);

/// Throws an error that says what the file is, if it is often mistaken for weights, as a Git LFS
/// pointer is. Call it only for a file that is being refused anyway, since a valid one can start
/// with the same bytes.
void refuse_other_formats(const File& file);

/// Whether the name is one that PyTorch's users give to what torch.save writes.
bool has_torch_extension(const std::filesystem::path& name);
/// Whether the name is that of weights in a format that cannot be loaded.
bool has_foreign_extension(const std::filesystem::path& name);

}  // namespace blockgraph::detail
