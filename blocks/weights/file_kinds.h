#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace blockgraph::detail {

class File;

bool is_zip(const File& file);

/// Says what a file is if it is one of the usual mistakes, and otherwise returns. Call it only for
/// a file that is being refused anyway, since a valid one can start with the same bytes.
void refuse_other_formats(const File& file);

/// Whether the name is one that PyTorch's users give to what torch.save writes.
bool has_torch_extension(const std::filesystem::path& name);
/// Whether the name is that of weights in a format that cannot be loaded.
bool has_foreign_extension(const std::filesystem::path& name);

}  // namespace blockgraph::detail
