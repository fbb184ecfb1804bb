#include "blockgraph/lazy/onnx/onnx_file.h"

#include <c10/util/ScopeExit.h>

#include <bit>

#include "blockgraph/scope/platform/files.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "ONNX stores numbers little-endian.");

/// Protobuf reads no message of 2 GiB or more.
constexpr int64_t kLargestMessage = std::numeric_limits<int32_t>::max();
/// Shape inference reads small weights, which therefore stay in the model's own file.
constexpr size_t kLargestInlined = 1024;
/// A runtime can map a weight into memory if it begins at a multiple of this.
constexpr int64_t kPageSize = 4096;

int64_t size_of(const FilePieces& pieces) {
  size_t bytes = 0;
  for (const auto& piece : pieces) {
    const auto* text = std::get_if<std::string>(&piece);
    bytes += text != nullptr ? text->size() : std::get<at::Tensor>(piece).nbytes();
  }
  return static_cast<int64_t>(bytes);
}

/// Gives the large weights their offsets, and returns the file that they make.
FilePieces move_weights_out(OnnxModel& model) {
  FilePieces pieces;
  int64_t end = 0;
  for (OnnxModel::Weight& weight : model.weights) {
    if (weight.tensor.nbytes() <= kLargestInlined) continue;
    weight.offset = (end + kPageSize - 1) / kPageSize * kPageSize;
    pieces.emplace_back(std::string(*weight.offset - end, '\0'));
    pieces.emplace_back(weight.tensor);
    end = *weight.offset + static_cast<int64_t>(weight.tensor.nbytes());
  }
  return pieces;
}

void write_pieces(const fs::path& path, const FilePieces& pieces) {
  File file("export_onnx", path, File::Mode::kCreate);
  for (const auto& piece : pieces) {
    if (const auto* text = std::get_if<std::string>(&piece)) {
      file.append(*text);
    } else {
      const at::Tensor dense =
          std::get<at::Tensor>(piece).detach().cpu().resolve_neg().contiguous();
      file.append(dense.const_data_ptr(), static_cast<int64_t>(dense.nbytes()));
    }
  }
}

fs::path data_path(const fs::path& path) { return fs::path(path) += ".data"; }

/// Replaces a model and its data by those in `scratch`. The earlier model goes first and the new
/// one comes last, so that no model ever lies beside another's weights.
void replace_pair(const fs::path& scratch, const fs::path& path) {
  std::vector<std::pair<fs::path, fs::path>> moves;
  auto undo = c10::make_scope_exit([&] {
    std::error_code ignored;
    for (auto move = moves.rbegin(); move != moves.rend(); ++move)
      fs::rename(move->second, move->first, ignored);
  });
  const auto move = [&](const fs::path& from, const fs::path& to) {
    if (!fs::exists(from)) return;
    fs::rename(from, to);
    moves.emplace_back(from, to);
  };
  move(path, scratch / "earlier");
  move(data_path(path), scratch / "earlier.data");
  move(scratch / "new.data", data_path(path));
  move(scratch / "new", path);
  undo.release();
}

}  // namespace

void require_writable(const fs::path& path) {
  std::error_code ignored;
  if (!path.has_filename() || fs::is_directory(path, ignored) ||
      fs::is_directory(data_path(path), ignored))
    fail("export_onnx: {:?} is a folder. Name a file, such as model.onnx.",
         (fs::is_directory(data_path(path), ignored) ? data_path(path) : path).string());
  if (path.has_parent_path() && !fs::is_directory(path.parent_path(), ignored))
    fail("export_onnx: the folder {:?} does not exist. Create it first.",
         path.parent_path().string());
}

void write_onnx(OnnxModel model, const fs::path& path, int64_t external_above, OnnxEncoder encode) {
  int64_t bytes = 0;
  for (const OnnxModel::Weight& weight : model.weights)
    bytes += static_cast<int64_t>(weight.tensor.nbytes());
  FilePieces pieces;
  FilePieces data;
  if (bytes <= external_above) pieces = encode(model);
  if (pieces.empty() || size_of(pieces) > kLargestMessage) {
    data = move_weights_out(model);
    model.data_file = data_path(path).filename().string();
    pieces = encode(model);
  }
  try {
    const ScratchFolder scratch(path.parent_path() / ".export-");
    write_pieces(scratch.path() / "new", pieces);
    if (data.empty()) return fs::rename(scratch.path() / "new", path);
    write_pieces(scratch.path() / "new.data", data);
    replace_pair(scratch.path(), path);
  } catch (const fs::filesystem_error& error) {
    fail("export_onnx: {:?} cannot be written: {}.", path.string(), error.code().message());
  }
}

}  // namespace blockgraph::detail
