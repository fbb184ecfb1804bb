#include "blockgraph/blocks/weights/file_kinds.h"

#include <algorithm>
#include <array>

#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/scope/platform/files.h"

namespace blockgraph::detail {
namespace {

struct Signature {
  std::string_view start, meaning;
};

constexpr std::string_view kBarePickle =
    "this is a pickle that torch.save did not write, or one that is cut short. If you trust the "
    "file, convert it in Python with: torch.save(pickle.load(open(FILE, \"rb\")), \"weights.pt\")";
constexpr std::string_view kCompressed = "this file is compressed. Unpack it first.";

constexpr auto kSignatures = std::to_array<Signature>({
    {"version https://git-lfs", "this is a Git LFS pointer, not the data. Run `git lfs pull`."},
    {"GGUF", "this is a GGUF file, for llama.cpp. Download the model's safetensors instead."},
    {"\x1f\x8b", "this file is compressed with gzip. Unpack it first."},
    {"\x28\xb5\x2f\xfd", kCompressed},
    {"\xfd\x37zXZ", kCompressed},
    {"BZh", kCompressed},
    {"\x89HDF", "this is an HDF5 file, as Keras writes. Download the model's safetensors instead."},
    {"\x93NUMPY", "this is one NumPy array, which has no keys."},
    {"\x80\x02", kBarePickle},
    {"\x80\x03", kBarePickle},
    {"\x80\x04", kBarePickle},
    {"\x80\x05", kBarePickle},
    {"<", "this is an HTML or XML page, as a failed download leaves. Download the weights again."},
    {"{",
     "this is JSON, such as a model's config, and holds no weights. Name the weights' file or its "
     "folder."},
});

bool has_extension(const std::filesystem::path& name,
                   std::initializer_list<std::string_view> among) {
  return std::ranges::count(among, name.extension().string()) > 0;
}

}  // namespace

std::optional<TorchFormat> torch_format_of(const File& file) {
  using namespace std::string_view_literals;
  constexpr int64_t kTarMagicAt = 257;
  constexpr size_t kLengthBytes = 8;
  const std::string start = file.read(0, std::min(file.size(), kTarMagicAt + 5));
  // A safetensors file begins with the length of its header, which may look like anything else.
  if (start.find("\0\0\0\0{"sv) == kLengthBytes / 2) return std::nullopt;
  if (start.starts_with("PK\x03\x04")) return TorchFormat::kZip;
  // The first pickle is a magic number, after a frame from protocol 4 on, and in decimal before 2.
  const size_t magic = start.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19");
  if ((start.starts_with('\x80') && (magic == 2 || magic == 3 + kLengthBytes)) ||
      start.starts_with("L119547037146038801333356L"))
    return TorchFormat::kStream;
  if (start.rfind("ustar") == kTarMagicAt) return TorchFormat::kTar;
  return std::nullopt;
}

void refuse_other_formats(const File& file) {
  constexpr int64_t kBytes = 64;
  const std::string start = file.read(0, std::min(file.size(), kBytes));
  const size_t first = std::min(start.find_first_not_of(" \t\r\n\xef\xbb\xbf"), start.size());
  for (const Signature& signature : kSignatures) {
    if (std::string_view(start).substr(first).starts_with(signature.start))
      safetensors::refuse(file.path(), signature.meaning);
  }
  if (file.path().extension() == ".onnx")
    safetensors::refuse(file.path(), "this is an ONNX model. Download its safetensors instead.");
}

bool has_torch_extension(const std::filesystem::path& name) {
  return has_extension(name, {".pt", ".pth", ".bin", ".ckpt"}) ||
         name.native().ends_with(".pth.tar");
}

bool has_foreign_extension(const std::filesystem::path& name) {
  return has_extension(
      name, {".gguf", ".onnx", ".h5", ".msgpack", ".npz", ".tflite", ".ot", ".gz", ".zip", ".tar"});
}

}  // namespace blockgraph::detail
