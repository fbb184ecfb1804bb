#include "blockgraph/blocks/weights/safetensors_format.h"

#include <c10/util/safe_numerics.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <string_view>
#include <utility>

#include "blockgraph/blocks/weights/file_kinds.h"
#include "blockgraph/blocks/weights/safetensors_json.h"

namespace blockgraph::detail::safetensors {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = 8;
/// The reference implementation's limit.
constexpr int64_t kMaxJsonBytes = 100'000'000;
constexpr std::string_view kMetadata = "__metadata__";

struct Dtype {
  std::string_view name;
  at::ScalarType type;
};

constexpr auto kDtypes = std::to_array<Dtype>({
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
});

int64_t header_length(const File& file) {
  if (file.size() < kLengthBytes) {
    refuse_other_formats(file);
    refuse(file.path(), fmt::format("the file is truncated: it has only {} bytes.", file.size()));
  }
  uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (length > kMaxJsonBytes) {
    refuse_other_formats(file);
    refuse(file.path(), fmt::format("the header's length of {} bytes is over the limit of {}, so "
                                    "this is damaged or no safetensors file.",
                                    length, kMaxJsonBytes));
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    refuse(file.path(), fmt::format("the file is truncated: its header needs {} bytes, and it has "
                                    "{}.",
                                    length + kLengthBytes, file.size()));
  }
  return static_cast<int64_t>(length);
}

/// One tensor's entry in a header, with its offset counted from the start of the data.
StoredTensor parse_entry(const std::string& key, const json& entry, const fs::path& file) {
  const auto require = [&]<class... Args>(bool condition, fmt::format_string<Args...> format,
                                          Args&&... args) {
    if (condition) return;
    const std::string cause = fmt::format(format, std::forward<Args>(args)...);
    refuse(file, fmt::format("tensor {} {:.300}.", quote(key), cause));
  };
  const auto field = [&](const char* name) -> const json& {
    require(entry.contains(name), "has no {}", name);
    return entry.at(name);
  };
  const auto integers = [&](const char* name) {
    const json& list = field(name);
    const auto fits = [](const json& item) {
      return item.is_number_unsigned() && std::in_range<int64_t>(item.get<uint64_t>());
    };
    require(list.is_array() && std::ranges::all_of(list, fits),
            "needs a list of integers from 0 to 2^63 - 1 for its {}", name);
    return list.get<std::vector<int64_t>>();
  };

  require(field("dtype").is_string(), "needs a string for its dtype");
  const auto& dtype_name = field("dtype").get_ref<const std::string&>();
  const auto* dtype = std::ranges::find(kDtypes, dtype_name, &Dtype::name);
  require(dtype != kDtypes.end(), "has the unknown dtype {}", quote(dtype_name));

  // A zero counts as one here, since strides must not overflow even in an empty tensor.
  std::vector<int64_t> sizes = integers("shape");
  auto extent = static_cast<int64_t>(c10::elementSize(dtype->type));
  for (const int64_t size : sizes) {
    require(!c10::mul_overflows(extent, std::max<int64_t>(size, 1), &extent),
            "has a size that overflows: its shape is {}", sizes);
  }
  const int64_t bytes = std::ranges::count(sizes, 0) > 0 ? 0 : extent;

  const std::vector<int64_t> range = integers("data_offsets");
  require(range.size() == 2 && range[0] <= range[1],
          "needs a begin and a later end for its data_offsets, not {}", range);
  require(range[1] - range[0] == bytes, "spans {} bytes, but needs {} for {} of shape {}",
          range[1] - range[0], bytes, dtype->name, sizes);
  return {key, dtype->type, std::move(sizes), file, range[0], bytes};
}

/// `tensors` are in order of offset.
void check_coverage(std::span<const StoredTensor> tensors, int64_t data_bytes,
                    const fs::path& file) {
  int64_t end = 0;
  std::string_view previous;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset < end) {
      refuse(file, fmt::format("tensors {} and {} overlap.", quote(previous), quote(tensor.key)));
    }
    if (tensor.offset > end) {
      refuse(file, fmt::format("there is a hole of {} bytes before tensor {}.", tensor.offset - end,
                               quote(tensor.key)));
    }
    end += tensor.bytes;
    previous = tensor.key;
  }
  if (end > data_bytes) {
    refuse(file, fmt::format("the file is truncated: its tensors need {} bytes, and it has {}.",
                             end, data_bytes));
  }
  if (end < data_bytes) {
    refuse(file, fmt::format("the last {} bytes belong to no tensor.", data_bytes - end));
  }
}

}  // namespace

std::vector<StoredTensor> read_header(const File& file) {
  const int64_t length = header_length(file);
  const json header = parse_object(file.read(kLengthBytes, length), file.path(), "header");

  std::vector<StoredTensor> tensors;
  for (const auto& [key, entry] : header.items()) {
    if (key != kMetadata) tensors.push_back(parse_entry(key, entry, file.path()));
  }
  std::ranges::stable_sort(tensors, {},
                           [](const StoredTensor& t) { return std::pair(t.offset, t.bytes); });
  const int64_t data_start = kLengthBytes + length;
  check_coverage(tensors, file.size() - data_start, file.path());
  for (StoredTensor& tensor : tensors) tensor.offset += data_start;
  return tensors;
}

json parse_index(const fs::path& index) {
  const File file(kFormatName, index, File::Mode::kRead);
  constexpr int64_t kStart = 16;
  if (file.read(0, std::min(file.size(), kStart)).find('{') == std::string::npos)
    refuse_other_formats(file);
  if (file.size() > kMaxJsonBytes) {
    refuse(index, fmt::format("the index is over the limit of {} bytes.", kMaxJsonBytes));
  }
  return parse_object(file.read(0, file.size()), index, "index");
}

WeightMap read_index(const fs::path& index) {
  const json root = parse_index(index);
  const auto listed = root.find("weight_map");
  if (listed == root.end() || !listed->is_object()) {
    refuse(index, "the index has no weight_map object.");
  }

  WeightMap shards;
  for (const auto& [key, value] : listed->items()) {
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    if (name.empty() || name.size() > PATH_MAX || name.find('\0') != std::string::npos) {
      refuse(index, fmt::format("the shard of {} is not a file name.", quote(key)));
    }
    // Links are not resolved: Hugging Face's cache makes every shard a link out of the folder.
    const fs::path shard = fs::path(name).lexically_normal();
    if (shard.is_absolute() || *shard.begin() == "..") {
      refuse(index, fmt::format("the shard {} leaves the index's folder.", quote(name)));
    }
    shards.emplace(key, shard);
  }
  return shards;
}

void check_storable(const StoredTensor& tensor, const fs::path& file) {
  if (tensor.key == kMetadata) {
    refuse(file, fmt::format("the key {} is reserved by the format.", quote(kMetadata)));
  }
  if (!is_utf8(tensor.key)) {
    refuse(file, fmt::format("the key {:?} is not valid UTF-8.", tensor.key));
  }
  if (std::ranges::count(kDtypes, tensor.dtype, &Dtype::type) == 0) {
    refuse(file, fmt::format("tensor {} has the dtype {}, which the format lacks.",
                             quote(tensor.key), c10::toString(tensor.dtype)));
  }
}

std::string encode_header(std::span<const StoredTensor> tensors, Metadata metadata) {
  metadata.try_emplace("format", "pt");
  json header = {{kMetadata, metadata}};
  int64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.key] = {{"dtype", std::ranges::find(kDtypes, tensor.dtype, &Dtype::type)->name},
                          {"shape", tensor.sizes},
                          {"data_offsets", {offset, offset + tensor.bytes}}};
    offset += tensor.bytes;
  }
  std::string bytes = std::string(kLengthBytes, '\0') + header.dump();
  // Readers that map the file need the data aligned.
  bytes.resize((bytes.size() + 7) / 8 * 8, ' ');
  const uint64_t length = bytes.size() - kLengthBytes;
  std::memcpy(bytes.data(), &length, kLengthBytes);
  return bytes;
}

std::string encode_index(const WeightMap& shards, int64_t total_bytes) {
  const json index = {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", shards}};
  return index.dump(2) + '\n';
}

}  // namespace blockgraph::detail::safetensors
