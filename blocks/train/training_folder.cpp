#include "blockgraph/blocks/train/training_folder.h"

#include <regex>

#include "blockgraph/blocks/training_state.h"
#include "blockgraph/blocks/weights/safetensors_format.h"
#include "blockgraph/blocks/weights/safetensors_json.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr int kCheckpointVersion = 2;
constexpr std::string_view kUsualFile = "model.safetensors";

fs::path index_in(const fs::path& folder) { return safetensors::index_of(folder / kUsualFile); }

/// Returns the number of the save that a file is named after, if it is.
std::optional<int64_t> save_of(const std::string& name) {
  static const std::regex kName(
      R"((?:model|state|index)-save(\d{1,15})(?:-rank\d+\.safetensors|\.partial))");
  std::smatch match;
  return std::regex_match(name, match, kName) ? std::optional(std::stoll(match[1])) : std::nullopt;
}

}  // namespace

fs::path weights_file(const fs::path& folder, int64_t save, int rank) {
  return folder / fmt::format("model-save{}-rank{}.safetensors", save, rank);
}

fs::path state_file(const fs::path& folder, int64_t save, int rank) {
  return folder / fmt::format("state-save{}-rank{}.safetensors", save, rank);
}

std::optional<Manifest> read_manifest(const fs::path& folder) {
  const fs::path index = index_in(folder);
  // Readers prefer a single file to an index.
  const bool has_file = !safetensors::is_absent(folder / kUsualFile);
  if (!has_file && safetensors::is_absent(index)) return std::nullopt;
  const nlohmann::json root = has_file ? nlohmann::json::object() : safetensors::parse_index(index);
  if (!root.contains("blockgraph")) {
    fail(
        "pipeline: {} holds weights that are no training checkpoint. Read those with load_weights, "
        "and save to another folder.",
        folder.string());
  }
  try {
    const nlohmann::json& own = root.at("blockgraph");
    const int version = own.at("version");
    if (version < 1 || version > kCheckpointVersion)
      fail(
          "pipeline: {} has version {} of the format, and this release reads up to version {}. Use "
          "a newer one.",
          index.string(), version, kCheckpointVersion);
    Manifest manifest{own.at("save"), own.at("ranks"), own.at("replicas")};
    if (version == 1) {
      manifest.optimizers = {own.at("optimizer").get<std::string>()};
    } else {
      own.at("optimizers").get_to(manifest.optimizers);
      own.at("schedulers").get_to(manifest.schedulers);
      own.at("copies").get_to(manifest.copies);
    }
    if (manifest.ranks < 1 || manifest.replicas < 1 || manifest.ranks % manifest.replicas != 0)
      fail("pipeline: {} is damaged: {} ranks cannot be {} replicas.", index.string(),
           manifest.ranks, manifest.replicas);
    return manifest;
  } catch (const nlohmann::json::exception& error) {
    fail("pipeline: {} is damaged: {}", index.string(), error.what());
  }
}

PendingSave::PendingSave(fs::path folder) : folder_(std::move(folder)) {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) fail("pipeline: cannot create the folder {}: {}.", folder_.string(), error.message());
  lock_.emplace(folder_, FolderLock::Mode::kExclusive);
  const std::optional<Manifest> earlier = read_manifest(folder_);
  // A number is not used again, since a rank of a run that was killed may still be writing.
  for (const std::string& name : safetensors::names_in(folder_))
    number_ = std::max(number_, save_of(name).value_or(0) + 1);
  remove_all_but(earlier ? earlier->save : 0);
}

void PendingSave::commit(const Manifest& manifest) const {
  safetensors::WeightMap weight_map;
  int64_t total_bytes = 0;
  for (int rank = 0; rank < manifest.ranks; ++rank) {
    const fs::path weights = weights_file(folder_, number_, rank);
    if (safetensors::is_absent(weights))
      fail(
          "pipeline: rank 0 cannot see {}. Give every rank the same folder, on a file system that "
          "they share.",
          weights.string());
    safetensors::read_header(
        File(safetensors::kFormatName, state_file(folder_, number_, rank), File::Mode::kRead));
    for (const StoredTensor& tensor :
         safetensors::read_header(File(safetensors::kFormatName, weights, File::Mode::kRead))) {
      weight_map.emplace(tensor.key, weights.filename());
      total_bytes += tensor.bytes;
    }
  }
  nlohmann::json root = nlohmann::json::parse(safetensors::encode_index(weight_map, total_bytes));
  root["blockgraph"] = {{"version", kCheckpointVersion},     {"save", number_},
                        {"ranks", manifest.ranks},           {"replicas", manifest.replicas},
                        {"optimizers", manifest.optimizers}, {"schedulers", manifest.schedulers},
                        {"copies", manifest.copies}};
  File index(safetensors::kFormatName, folder_ / fmt::format("index-save{}.partial", number_),
             File::Mode::kCreate);
  index.append(root.dump(2) + '\n');
  index.sync();
  lock_->sync();
  fs::rename(index.path(), index_in(folder_));
  lock_->sync();
  remove_all_but(number_);
}

void PendingSave::remove_all_but(int64_t save) const {
  std::error_code ignored;
  for (const std::string& name : safetensors::names_in(folder_)) {
    if (save_of(name).value_or(save) != save) fs::remove(folder_ / name, ignored);
  }
}

}  // namespace detail

bool has_checkpoint(const std::filesystem::path& folder) {
  return detail::read_manifest(folder).has_value();
}

}  // namespace blockgraph
