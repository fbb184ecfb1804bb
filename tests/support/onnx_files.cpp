#include "support/onnx_files.h"

#include <fmt/ranges.h>
#include <onnx/checker.h>
#include <onnxruntime/core/session/onnxruntime_cxx_api.h>

#include <fstream>

namespace support {
namespace {

const std::map<at::ScalarType, ONNXTensorElementDataType> element_types{
    {at::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    {at::kDouble, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {at::kHalf, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16},
    {at::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16},
    {at::kLong, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},
    {at::kInt, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
    {at::kShort, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16},
    {at::kChar, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8},
    {at::kByte, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    {at::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};

Ort::Env& environment() {
  static Ort::Env shared = [] {
    Ort::Env made(ORT_LOGGING_LEVEL_FATAL);
    made.DisableTelemetryEvents();
    return made;
  }();
  return shared;
}

std::vector<std::string> described(const auto& values) {
  std::vector<std::string> texts;
  for (const onnx::ValueInfoProto& value : values) {
    std::vector<std::string> sizes;
    for (const auto& size : value.type().tensor_type().shape().dim())
      sizes.push_back(size.has_dim_value() ? std::to_string(size.dim_value()) : size.dim_param());
    texts.push_back(fmt::format("{}[{}]", value.name(), fmt::join(sizes, ", ")));
  }
  return texts;
}

}  // namespace

struct OnnxFile::State {
  Scratch folder;
  std::filesystem::path path;
  onnx::ModelProto model;
  Ort::Session session{nullptr};
};

OnnxFile::OnnxFile(const std::filesystem::path& path) : state_(std::make_unique<State>()) {
  load(path);
}

OnnxFile::OnnxFile(const bg::TracedGraph& traced, const bg::OnnxOptions& options)
    : state_(std::make_unique<State>()) {
  bg::export_onnx(traced, state_->folder / "model.onnx", options);
  load(state_->folder / "model.onnx");
}

OnnxFile::~OnnxFile() = default;

void OnnxFile::load(const std::filesystem::path& path) {
  state_->path = path;
  onnx::checker::check_model(path.string());
  std::ifstream stream(path, std::ios::binary);
  TORCH_CHECK(state_->model.ParseFromIstream(&stream));
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  state_->session = Ort::Session(environment(), path.c_str(), options);
}

std::vector<Tensor> OnnxFile::operator()(const std::vector<Tensor>& inputs) const {
  const onnx::GraphProto& graph = state_->model.graph();
  TORCH_CHECK(std::cmp_equal(inputs.size(), graph.input_size()), "the file has ",
              graph.input_size(), " inputs");
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  std::vector<Tensor> dense;
  std::vector<Ort::Value> values;
  for (const Tensor& input : inputs) {
    const Tensor& x = dense.emplace_back(as_reals(input).contiguous());
    values.push_back(Ort::Value::CreateTensor(memory, x.data_ptr(), x.nbytes(), x.sizes().data(),
                                              x.dim(), element_types.at(x.scalar_type())));
  }
  const auto names = [](const auto& infos) {
    std::vector<const char*> all;
    for (const onnx::ValueInfoProto& info : infos) all.push_back(info.name().c_str());
    return all;
  };
  std::vector<Tensor> results;
  for (Ort::Value& output :
       state_->session.Run(Ort::RunOptions(), names(graph.input()).data(), values.data(),
                           values.size(), names(graph.output()).data(), graph.output_size())) {
    const auto type = output.GetTensorTypeAndShapeInfo();
    const auto dtype = std::ranges::find(element_types, type.GetElementType(),
                                         [](const auto& entry) { return entry.second; });
    results.push_back(
        torch::from_blob(output.GetTensorMutableRawData(), type.GetShape(), dtype->first).clone());
  }
  return results;
}

std::vector<std::string> OnnxFile::inputs() const {
  return described(state_->model.graph().input());
}
std::vector<std::string> OnnxFile::outputs() const {
  return described(state_->model.graph().output());
}

std::vector<std::string> OnnxFile::nodes() const {
  std::vector<std::string> texts;
  for (const onnx::NodeProto& node : state_->model.graph().node())
    texts.push_back(node.name() + " from " + node.doc_string());
  return texts;
}

std::vector<std::string> OnnxFile::operators() const {
  std::vector<std::string> texts;
  for (const onnx::NodeProto& node : state_->model.graph().node()) {
    std::string& text = texts.emplace_back(node.op_type());
    for (const onnx::AttributeProto& attribute : node.attribute())
      text += fmt::format(" {}={}", attribute.name(),
                          attribute.has_i() ? std::to_string(attribute.i()) : attribute.s());
  }
  return texts;
}

const std::filesystem::path& OnnxFile::path() const { return state_->path; }

std::vector<std::string> OnnxFile::weights() const {
  std::vector<std::string> names;
  for (const onnx::TensorProto& weight : state_->model.graph().initializer())
    names.push_back(weight.name());
  return names;
}

std::map<std::string, std::string> OnnxFile::metadata() const {
  std::map<std::string, std::string> entries;
  for (const auto& entry : state_->model.metadata_props()) entries[entry.key()] = entry.value();
  return entries;
}

Tensor as_reals(const Tensor& x) {
  return x.is_complex() ? torch::view_as_real(x.detach().resolve_conj()) : x.detach().resolve_neg();
}

testing::AssertionResult close_to(const std::vector<Tensor>& expected,
                                  const std::vector<Tensor>& actual) {
  if (expected.size() != actual.size())
    return testing::AssertionFailure() << actual.size() << " tensors for " << expected.size();
  for (size_t i = 0; i < expected.size(); ++i) {
    const Tensor& a = actual[i];
    const Tensor b = as_reals(expected[i]);
    if (a.sizes() != b.sizes() || a.scalar_type() != b.scalar_type())
      return testing::AssertionFailure()
             << "tensor " << i << " is " << bg::TensorType::of(a).to_string() << " for "
             << bg::TensorType::of(b).to_string();
    if (!torch::allclose(a, b, 1e-4, 1e-4, /*equal_nan=*/true))
      return testing::AssertionFailure()
             << "tensor " << i << " is off by "
             << (a.to(at::kDouble) - b.to(at::kDouble)).abs().max().item<double>();
  }
  return testing::AssertionSuccess();
}

}  // namespace support
