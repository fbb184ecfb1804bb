// All of the library blockgraph-onnx: it turns a model into ONNX's messages, and has ONNX check
// them.

#include <fmt/format.h>
#include <google/protobuf/io/coded_stream.h>
#include <onnx/checker.h>
#include <onnx/defs/schema.h>
#include <onnx/onnx_pb.h>
#include <onnx/shape_inference/implementation.h>

#include <set>

#include "blockgraph/onnx.h"
#include "blockgraph/scope/error.h"
#include "blockgraph/version.h"

namespace blockgraph {
namespace detail {
namespace {

/// Shape inference needs the contents of weights such as a list of sizes. It gets none above this.
constexpr size_t kLargestInspected = 1024;

void describe(onnx::ValueInfoProto& info, const OnnxModel::Typed& value) {
  info.set_name(value.name);
  onnx::TypeProto::Tensor& type = *info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(onnx_element_type(value.dtype));
  onnx::TensorShapeProto& shape = *type.mutable_shape();
  for (const auto& size : value.sizes) {
    onnx::TensorShapeProto::Dimension& dimension = *shape.add_dim();
    if (const auto* number = std::get_if<int64_t>(&size)) {
      dimension.set_dim_value(*number);
    } else if (!std::get<std::string>(size).empty()) {
      dimension.set_dim_param(std::get<std::string>(size));
    }
  }
}

void set_attribute(onnx::AttributeProto& attribute, const std::string& name,
                   const c10::IValue& value) {
  using Proto = onnx::AttributeProto;
  attribute.set_name(name);
  if (value.isInt() || value.isBool()) {
    attribute.set_type(Proto::INT);
    attribute.set_i(value.toScalar().toLong());
  } else if (value.isDouble()) {
    attribute.set_type(Proto::FLOAT);
    attribute.set_f(static_cast<float>(value.toDouble()));
  } else if (value.isString()) {
    attribute.set_type(Proto::STRING);
    attribute.set_s(value.toStringRef());
  } else if (value.isIntList()) {
    attribute.set_type(Proto::INTS);
    for (const int64_t number : value.toIntVector()) attribute.add_ints(number);
  } else if (value.isDoubleList()) {
    attribute.set_type(Proto::FLOATS);
    for (const double number : value.toDoubleVector())
      attribute.add_floats(static_cast<float>(number));
  } else if (value.isList() && value.toList().elementType() == c10::StringType::get()) {
    attribute.set_type(Proto::STRINGS);
    for (const c10::IValue& text : value.toListRef()) attribute.add_strings(text.toStringRef());
  } else {
    throw Error(
        fmt::format("export_onnx: a rule gives the attribute {} a {}. Give it a number, a string "
                    "or a list of those.",
                    name, value.tagKind()));
  }
}

/// Removes the attributes that have their default, since some engines reject one that they do not
/// know whatever its value.
void drop_defaults(onnx::NodeProto& node, int64_t opset) {
  const onnx::OpSchema* schema =
      onnx::OpSchemaRegistry::Schema(node.op_type(), static_cast<int>(opset), node.domain());
  auto& attributes = *node.mutable_attribute();
  const auto has_default = [&](const onnx::AttributeProto& attribute) {
    const auto formal = schema->attributes().find(attribute.name());
    return formal != schema->attributes().end() &&
           formal->second.default_value.SerializeAsString() == attribute.SerializeAsString();
  };
  if (schema == nullptr) return;
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(), has_default),
                   attributes.end());
}

/// Returns the oldest version of ONNX's format that has this opset.
int64_t format_version(int64_t opset) {
  constexpr std::array kVersions{8, 8, 9, 9, 10, 10, 11, 12};
  static_assert(kVersions.size() == OnnxModel::kNewestOpset - OnnxModel::kOldestOpset + 1);
  return kVersions.at(opset - OnnxModel::kOldestOpset);
}

/// Returns the model without its weights.
onnx::ModelProto outline_of(const OnnxModel& model) {
  onnx::ModelProto proto;
  proto.set_ir_version(format_version(model.opset));
  proto.set_producer_name("blockgraph");
  proto.set_producer_version(BLOCKGRAPH_VERSION);
  for (const auto& [key, value] : model.metadata) {
    onnx::StringStringEntryProto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  onnx::GraphProto& graph = *proto.mutable_graph();
  graph.set_name(model.name);
  for (const OnnxModel::Typed& value : model.inputs) describe(*graph.add_input(), value);
  for (const OnnxModel::Typed& value : model.outputs) describe(*graph.add_output(), value);
  for (const OnnxModel::Typed& value : model.inner_values) describe(*graph.add_value_info(), value);
  std::set<std::string> domains{""};
  for (const OnnxModel::Node& node : model.nodes) {
    onnx::NodeProto& made = *graph.add_node();
    made.set_name(node.name);
    made.set_op_type(node.op);
    if (!node.domain.empty()) made.set_domain(node.domain);
    if (!node.source.empty()) made.set_doc_string(node.source);
    for (const std::string& input : node.inputs) made.add_input(input);
    for (const std::string& output : node.outputs) made.add_output(output);
    for (const auto& [name, value] : node.attributes)
      set_attribute(*made.add_attribute(), name, value);
    drop_defaults(made, model.opset);
    domains.insert(node.domain);
  }
  for (const std::string& domain : domains) {
    onnx::OperatorSetIdProto& opset = *proto.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(domain.empty() ? model.opset : 1);
  }
  return proto;
}

/// Returns a weight's message without its contents.
onnx::TensorProto heading_of(const OnnxModel::Weight& weight) {
  onnx::TensorProto proto;
  proto.set_name(weight.name);
  proto.set_data_type(onnx_element_type(weight.tensor.scalar_type()));
  for (const int64_t size : weight.tensor.sizes()) proto.add_dims(size);
  return proto;
}

void set_external(onnx::TensorProto& proto,
                  std::initializer_list<std::pair<const char*, std::string>> entries) {
  proto.set_data_location(onnx::TensorProto::EXTERNAL);
  for (const auto& [key, value] : entries) {
    onnx::StringStringEntryProto& entry = *proto.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

/// Runs ONNX's checker and its strict inference, which compares its types with the traced ones.
void check(onnx::ModelProto proto, const OnnxModel& model) {
  for (const OnnxModel::Weight& weight : model.weights) {
    onnx::TensorProto& tensor = *proto.mutable_graph()->add_initializer() = heading_of(weight);
    if (weight.tensor.nbytes() > kLargestInspected) {
      set_external(tensor, {{"location", "#memory"}});  // The checker looks for no such file.
    } else {
      const at::Tensor dense = weight.tensor.detach().cpu().resolve_neg().contiguous();
      tensor.set_raw_data(
          std::string(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()));
    }
  }
  try {
    onnx::checker::check_model(proto);
    onnx::shape_inference::InferShapes(
        proto, onnx::OpSchemaRegistry::Instance(),
        onnx::ShapeInferenceOptions(/*check_type_val=*/true, /*strict_mode_val=*/1));
  } catch (const std::exception& error) {
    const std::string_view causes = error.what();
    throw Error(fmt::format("export_onnx: ONNX rejects the graph. It says: {}",
                            causes.substr(0, causes.find("\n("))));
  }
}

/// Returns what precedes the contents of a field that holds a message or bytes.
std::string field_heading(int number, size_t bytes) {
  constexpr uint32_t kLengthDelimited = 2;
  using Stream = google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> buffer{};
  uint8_t* end =
      Stream::WriteTagToArray(static_cast<uint32_t>(number) << 3 | kLengthDelimited, buffer.data());
  return {buffer.data(), Stream::WriteVarint64ToArray(bytes, end)};
}

/// Protobuf would copy each weight into its message. A message may end with any of its fields, so
/// the weights end the graph, and their bytes go straight from the tensors to the file.
FilePieces encode(const OnnxModel& model) {
  onnx::ModelProto proto = outline_of(model);
  check(proto, model);
  FilePieces pieces{"", proto.graph().SerializeAsString()};
  size_t graph_bytes = std::get<std::string>(pieces[1]).size();
  for (const OnnxModel::Weight& weight : model.weights) {
    onnx::TensorProto tensor = heading_of(weight);
    const size_t bytes = weight.offset ? 0 : weight.tensor.nbytes();
    if (weight.offset) {
      set_external(tensor, {{"location", model.data_file},
                            {"offset", std::to_string(*weight.offset)},
                            {"length", std::to_string(weight.tensor.nbytes())}});
    }
    std::string heading = tensor.SerializeAsString();
    if (!weight.offset) heading += field_heading(onnx::TensorProto::kRawDataFieldNumber, bytes);
    heading.insert(
        0, field_heading(onnx::GraphProto::kInitializerFieldNumber, heading.size() + bytes));
    graph_bytes += heading.size() + bytes;
    pieces.emplace_back(std::move(heading));
    if (bytes > 0) pieces.emplace_back(weight.tensor);
  }
  proto.clear_graph();
  pieces[0] =
      proto.SerializeAsString() + field_heading(onnx::ModelProto::kGraphFieldNumber, graph_bytes);
  return pieces;
}

}  // namespace
}  // namespace detail

void export_onnx(const TracedGraph& traced, const std::filesystem::path& path,
                 const OnnxOptions& options) {
  detail::export_onnx_with(traced, path, options, detail::encode);
}

}  // namespace blockgraph
