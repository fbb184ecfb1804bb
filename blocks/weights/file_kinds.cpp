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

constexpr std::string_view kOldFormat =
    "this is a pickle, as torch.save wrote before PyTorch 1.6. Convert it in Python with: "
    "torch.save(torch.load(FILE, map_location=\"cpu\", weights_only=False), \"weights.pt\")";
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
    {"\x80\x02", kOldFormat},
    {"\x80\x03", kOldFormat},
    {"\x80\x04", kOldFormat},
    {"\x80\x05", kOldFormat},
    {"././@PaxHeader", kOldFormat},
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

bool is_zip(const File& file) {
  // As the length of a safetensors header, these bytes are followed by zeros and a brace.
  constexpr int64_t kBytes = 9;
  const std::string start = file.read(0, std::min(file.size(), kBytes));
  return start.starts_with("PK\x03\x04") && !start.ends_with(std::string_view("\0\0\0\0{", 5));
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
