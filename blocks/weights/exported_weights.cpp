// The layout is that of torch/export/pt2_archive/_package.py, and the numbers are those of
// torch/_export/serde/schema.py.

#include "blockgraph/blocks/weights/exported_weights.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr int64_t kMaxExportedJsonBytes = 1'000'000'000;
constexpr int kMaxExportedJsonDepth = 400;
constexpr int64_t kMaxExportedJsonValues = 50'000'000;

/// Whether the tree of `text` stays within the limits. It may take 50 times the text's memory.
bool is_within_json_limits(std::string_view text) {
  int depth = 0;
  int64_t values = 0;
  bool in_string = false, escaped = false;
  for (const char c : text) {
    if (in_string) {
      in_string = escaped || c != '"';
      escaped = !escaped && c == '\\';
      continue;
    }
    in_string = c == '"';
    depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    values += static_cast<int>(c == ',' || c == '[' || c == '{');
    if (depth > kMaxExportedJsonDepth || values > kMaxExportedJsonValues) return false;
  }
  return true;
}

PickledTensor exported_view(const nlohmann::json& entry, const ZipRecords& zip,
                            std::string_view folder) {
  constexpr int kStrided = 7;
  if (entry.at("use_pickle").get<bool>()) {
    return {.obstacle =
                "it is a pickled object or a subclass of Tensor, which only Python can open"};
  }
  const nlohmann::json& meta = entry.at("tensor_meta");
  if (meta.at("layout") != kStrided) return {.obstacle = "it is not a dense tensor"};
  const std::string record = fmt::format("{}{}", folder, entry.at("path_name").get<std::string>());
  const auto extent = zip.find(record);
  if (!extent) return {.obstacle = "it has no data in the file"};
  PickledTensor view{.storage = {record, extent->offset, extent->bytes, at::kByte}};
  // GCC 15 destroys a nested aggregate twice if a later initialiser throws, so these come after.
  view.dtype = exported_dtype(meta.at("dtype"));
  view.begin = meta.at("storage_offset").at("as_int");
  for (const auto& size : meta.at("sizes")) view.sizes.push_back(size.at("as_int"));
  for (const auto& stride : meta.at("strides")) view.strides.push_back(stride.at("as_int"));
  if (view.sizes.size() > kMaxPickledDimensions) return {.obstacle = "its shape is damaged"};
  if (extent->bytes == 0 && std::ranges::count(view.sizes, 0) == 0)
    return {.obstacle = "it was exported from a fake or a meta tensor, and has no data"};
  return within_storage(std::move(view));
}

}  // namespace

bool is_exported_archive(const ZipRecords& zip) { return zip.find("archive_format").has_value(); }

std::string exported_program_name(const ZipRecords& zip, const std::filesystem::path& file) {
  using safetensors::quote;
  using safetensors::refuse;
  constexpr std::string_view kModels = "models/", kJson = ".json";
  const auto word = [&](const std::string& record) { return zip.text(record, 100, record); };
  if (const std::string format = word("archive_format"); format != "pt2")
    refuse(file, fmt::format("the archive's format is {}, and not 'pt2'.", quote(format)));
  if (const std::string version = word("archive_version"); version != "0") {
    refuse(file, fmt::format("the archive has the version {}, and this blockgraph reads '0'. "
                             "Update blockgraph, or export with an older PyTorch.",
                             quote(version)));
  }
  if (zip.find("byteorder") && word("byteorder") != "little")
    refuse(file, "the archive was written on a big-endian machine. Export on a little-endian one.");

  std::vector<std::string> programs;
  bool is_compiled = false;
  for (const std::string& record : zip.names()) {
    is_compiled |= record.starts_with("data/aotinductor/");
    if (record.starts_with(kModels) && record.ends_with(kJson))
      programs.push_back(
          record.substr(kModels.size(), record.size() - kModels.size() - kJson.size()));
  }
  if (programs.empty() && is_compiled) {
    refuse(file,
           "this is an AOTInductor package, which holds machine code and no graph. Save the "
           "program that it was compiled from, with torch.export.save.");
  }
  if (programs.empty()) refuse(file, "the archive holds no exported program.");
  if (std::ranges::count(programs, "model") > 0) programs = {"model"};
  if (programs.size() > 1) {
    refuse(file,
           fmt::format(
               "the archive holds {} programs. Save the one that you want with torch.export.save.",
               programs.size()));
  }
  if (zip.find(fmt::format("data/weights/{}.pt", programs[0]))) {
    refuse(file,
           "the archive has its weights in a pickle, as early versions of PyTorch wrote them. "
           "Export again with PyTorch 2.11 or later.");
  }
  return programs[0];
}

nlohmann::json read_exported_json(const ZipRecords& zip, const std::string& record,
                                  const std::filesystem::path& file) {
  const std::string text = zip.text(record, kMaxExportedJsonBytes, record);
  if (!is_within_json_limits(text)) {
    safetensors::refuse(
        file, fmt::format("{} is over the limits of {} values and {} levels of nesting.", record,
                          with_commas(kMaxExportedJsonValues), kMaxExportedJsonDepth));
  }
  nlohmann::json parsed = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_object())
    safetensors::refuse(file, fmt::format("{} is damaged: it is not a JSON object.", record));
  return parsed;
}

at::ScalarType exported_dtype(int64_t number) {
  static const std::map<int64_t, at::ScalarType> kByNumber{{1, at::kByte},
                                                           {2, at::kChar},
                                                           {3, at::kShort},
                                                           {4, at::kInt},
                                                           {5, at::kLong},
                                                           {6, at::kHalf},
                                                           {7, at::kFloat},
                                                           {8, at::kDouble},
                                                           {9, at::kComplexHalf},
                                                           {10, at::kComplexFloat},
                                                           {11, at::kComplexDouble},
                                                           {12, at::kBool},
                                                           {13, at::kBFloat16},
                                                           {28, at::kUInt16},
                                                           {29, at::kFloat8_e4m3fn},
                                                           {30, at::kFloat8_e5m2},
                                                           {31, at::kFloat8_e4m3fnuz},
                                                           {32, at::kFloat8_e5m2fnuz},
                                                           {33, at::kFloat8_e8m0fnu},
                                                           {34, at::kUInt32},
                                                           {35, at::kUInt64}};
  const auto found = kByNumber.find(number);
  return found == kByNumber.end() ? at::ScalarType::Undefined : found->second;
}

std::map<std::string, ExportedTensor> exported_tensors(const ZipRecords& zip,
                                                       const std::string& program,
                                                       const std::filesystem::path& file) {
  std::map<std::string, ExportedTensor> tensors;
  for (const std::string_view kind : {"weights", "constants"}) {
    const std::string folder = fmt::format("data/{}/", kind);
    const std::string record = fmt::format("{}{}_{}_config.json", folder, program, kind);
    const nlohmann::json config = read_exported_json(zip, record, file);
    try {
      for (const auto& [path, entry] : config.at("config").items()) {
        ExportedTensor tensor{exported_view(entry, zip, folder)};
        tensor.is_parameter = entry.at("is_param");
        tensor.requires_grad =
            tensor.view.obstacle.empty() && entry.at("tensor_meta").at("requires_grad").get<bool>();
        tensor.is_constant = kind == "constants";
        tensors.try_emplace(path, std::move(tensor));
      }
    } catch (const nlohmann::json::exception& error) {
      safetensors::refuse(file, fmt::format("{} is damaged: {:.200}", record, error.what()));
    }
  }
  return tensors;
}

}  // namespace blockgraph::detail
