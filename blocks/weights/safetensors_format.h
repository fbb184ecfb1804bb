#pragma once

// A safetensors file is a little-endian 64-bit length, a JSON header of that length, and then the
// tensors' bytes back to back. An index is a JSON file that maps each key to the shard holding it.

#include <bit>
#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/blocks/weights/safetensors_files.h"

namespace blockgraph::detail::safetensors {

static_assert(std::endian::native == std::endian::little, "bytes are copied without swapping");

/// Maps each key to the path of its shard, relative to the index.
using WeightMap = std::map<std::string, std::string>;

/// Returns the file's tensors in order of offset. Throws unless they cover its data exactly.
std::vector<StoredTensor> read_header(const File& file);
nlohmann::json parse_index(const fs::path& index);
/// Returns the index's map, with its paths in normal form. Throws for one that leaves its folder.
WeightMap read_index(const fs::path& index);

/// Throws, naming `file`, unless a header can hold this key and dtype.
void check_storable(const StoredTensor& tensor, const fs::path& file);
/// Returns the bytes that come before the data, for `tensors` laid out in this order. Their own
/// offsets are ignored.
std::string encode_header(std::span<const StoredTensor> tensors, Metadata metadata = {});
std::string encode_index(const WeightMap& shards, int64_t total_bytes);

}  // namespace blockgraph::detail::safetensors
