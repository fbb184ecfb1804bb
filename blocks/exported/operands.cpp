// The kinds of argument are those of `Argument` in torch/_export/serde/schema.py.

#include "blockgraph/blocks/exported/operands.h"

#include <ATen/ScalarOps.h>

#include "blockgraph/blocks/weights/exported_weights.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

using nlohmann::json;

json::const_iterator sole_entry(const json& object) {
  if (!object.is_object() || object.size() != 1) fail("it is damaged: an argument has no kind.");
  return object.begin();
}

double real_of(const json& value) {
  if (value == "Infinity") return std::numeric_limits<double>::infinity();
  if (value == "-Infinity") return -std::numeric_limits<double>::infinity();
  return value == "NaN" ? std::numeric_limits<double>::quiet_NaN() : value.get<double>();
}

/// Returns the item of `choices` that the schema numbers `number`, counting from 1.
template <class T>
T numbered(const json& number, std::initializer_list<T> choices) {
  const int64_t position = number.get<int64_t>();
  if (position < 1 || position > std::ssize(choices))
    fail("it has the unknown layout or memory format {}.", position);
  return choices.begin()[position - 1];
}

/// Returns the kind of the items of a list, or nothing for a kind that is no list.
std::optional<std::string_view> item_kind(std::string_view kind) {
  if (kind == "as_int_lists") return "as_ints";
  if (kind == "as_float_lists") return "as_floats";
  if (kind == "as_nested_tensors") return "as_tensors";
  if (kind.ends_with('s')) return kind.substr(0, kind.size() - 1);
  return std::nullopt;
}

bool is_constant(const Operand& operand) { return operand.kind == Operand::Kind::kConstant; }

}  // namespace

Alternative::Alternative(const json& json)
    : kind(sole_entry(json).key()), value(sole_entry(json).value()) {}

bool Alternative::is_number() const {
  return !item_kind(kind) && (kind.ends_with("_int") || kind.ends_with("_float") ||
                              kind.ends_with("_bool") || kind == "as_complex");
}

at::Device exported_device(const json& device) {
  const json& index = device.at("index");
  const std::string type = device.at("type");
  return {index.is_null() ? type : fmt::format("{}:{}", type, index.get<int>())};
}

at::Tensor wrapped_number(const c10::Scalar& number) {
  at::Tensor tensor = at::detail::scalar_tensor_static(number, number.type(), at::kCPU);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

Destination Operands::define(const json& output, bool is_input) {
  Destination destination;
  const auto add = [&](const json* name, Sort sort) {
    if (name != nullptr) by_name_[name->get<std::string>()] = slots_;
    destination.slots.push_back(slots_++);
    sorts_.push_back(sort);
  };
  const Alternative result(output);
  if (result.kind == "as_tensor") {
    add(&result.value.at("name"), Sort::kTensor);
  } else if (result.kind == "as_tensors" && !is_input) {
    destination.is_list = true;
    for (const json& tensor : result.value) add(&tensor.at("name"), Sort::kTensor);
  } else if (result.is_number() && result.value.contains("as_name")) {
    add(&result.value.at("as_name"), result.kind == "as_sym_int"     ? Sort::kInteger
                                     : result.kind == "as_sym_float" ? Sort::kReal
                                                                     : Sort::kBool);
  } else if (is_input) {
    add(nullptr, Sort::kInteger);
  }
  return destination;
}

Operand Operands::read_name(const json& name) const {
  const auto found = by_name_.find(name.get_ref<const std::string&>());
  if (found == by_name_.end())
    fail("it is damaged: a node reads '{:.200}', which nothing has made.", name.get<std::string>());
  return {.kind = Operand::Kind::kSlot, .slot = found->second};
}

Operand Operands::read(const json& argument) const {
  const Alternative alternative(argument);
  return read_item(alternative.kind, alternative.value);
}

Operand Operands::read_item(std::string_view kind, const json& value) const {
  if (const auto items = item_kind(kind)) {
    Operand list{.kind = Operand::Kind::kList, .element = c10::AnyType::get()};
    for (const json& item : value) list.items.push_back(read_item(*items, item));
    return list;
  }
  if (kind == "as_tensor") return read_name(value.at("name"));
  if (kind == "as_name") return read_name(value);
  if (kind == "as_optional_tensor" || kind.starts_with("as_sym_")) return read(value);
  if (kind == "as_none") return {};
  if (kind == "as_int") return {.constant = value.get<int64_t>()};
  if (kind == "as_float") return {.constant = real_of(value)};
  if (kind == "as_bool") return {.constant = value.get<bool>()};
  if (kind == "as_string") return {.constant = value.get<std::string>()};
  if (kind == "as_complex")
    return {.constant = c10::complex<double>(real_of(value.at("real")), real_of(value.at("imag")))};
  if (kind == "as_device") {
    const at::Device device = exported_device(value);
    return {device == input_device_ ? Operand::Kind::kInputDevice : Operand::Kind::kConstant,
            device};
  }
  if (kind == "as_scalar_type") {
    const at::ScalarType dtype = exported_dtype(value);
    if (dtype == at::ScalarType::Undefined) fail("it has the unknown dtype {}.", value.get<int>());
    return {.constant = dtype};
  }
  if (kind == "as_memory_format") {
    using enum at::MemoryFormat;
    return {.constant = numbered(value, {Contiguous, ChannelsLast, ChannelsLast3d, Preserve})};
  }
  if (kind == "as_layout") {
    using enum at::Layout;
    return {.constant = numbered(
                value, {Sparse, SparseCsr, SparseCsc, SparseBsr, SparseBsc, Mkldnn, Strided})};
  }
  fail("it has an argument of the kind '{:.200}', which only Python can make.", kind);
}

std::optional<Operands::Sort> Operands::sort_of(const Operand& operand) const {
  if (operand.kind == Operand::Kind::kSlot) return sorts_[operand.slot];
  if (operand.constant.isInt()) return Sort::kInteger;
  if (operand.constant.isBool()) return Sort::kBool;
  if (operand.constant.isDouble() || operand.constant.isComplexDouble()) return Sort::kReal;
  return std::nullopt;
}

bool Operands::convert(Operand& operand, const c10::TypePtr& type) const {
  using enum c10::TypeKind;
  const std::optional<Sort> sort = sort_of(operand);
  const bool is_number = sort && sort != Sort::kTensor;
  const bool is_none = is_constant(operand) && operand.constant.isNone();
  // An enum is an integer in an IValue, and libtorch indexes tables with it.
  const auto is_below = [&](auto count) {
    return operand.constant.isInt() && operand.constant.toInt() >= 0 &&
           operand.constant.toInt() < static_cast<int64_t>(count);
  };
  switch (type->kind()) {
    case OptionalType:
      return is_none || convert(operand, type->containedType(0));
    case TensorType:
      if (is_none) operand.constant = at::Tensor();
      if (is_number && is_constant(operand))
        operand.constant = wrapped_number(operand.constant.toScalar());
      if (is_number && !is_constant(operand)) operand.kind = Operand::Kind::kWrappedNumber;
      return is_none || sort;
    case IntType:
    case SymIntType:
      if (operand.constant.isBool()) operand.constant = int64_t{operand.constant.toBool()};
      return sort_of(operand) == Sort::kInteger;
    case FloatType:
    case SymFloatType:
      if (is_number && is_constant(operand))
        operand.constant = operand.constant.toScalar().toDouble();
      if (is_number && !is_constant(operand)) operand.kind = Operand::Kind::kAsReal;
      return is_number;
    case BoolType:
    case SymBoolType:
      if (operand.constant.isInt()) operand.constant = operand.constant.toInt() != 0;
      return sort_of(operand) == Sort::kBool;
    case NumberType:
      return is_number;
    case StringType:
      return operand.constant.isString();
    case DeviceObjType:
      if (operand.constant.isString())
        operand.constant = at::Device(operand.constant.toStringRef());
      return operand.constant.isDevice();
    case ScalarTypeType:
      return is_below(at::ScalarType::Undefined);
    case LayoutType:
      return is_below(at::Layout::NumOptions);
    case MemoryFormatType:
      return is_below(at::MemoryFormat::NumOptions);
    case ListType:
      break;
    default:
      return false;
  }
  if (operand.kind != Operand::Kind::kList) return false;
  const c10::TypePtr element = type->containedType(0);
  if (!std::ranges::all_of(operand.items, [&](Operand& item) { return convert(item, element); }))
    return false;
  operand.element = element->kind() == SymIntType ? c10::IntType::get() : element;
  // An IValue tells a list of optional tensors by the address of this very type.
  if (const c10::TypePtr& known = c10::getTypePtr<std::optional<at::Tensor>>(); *element == *known)
    operand.element = known;
  // A list of tensors is made for each call, since whoever watches ops may replace its items.
  const auto is_plain = [](const Operand& item) {
    return is_constant(item) && !item.constant.isTensor();
  };
  if (!std::ranges::all_of(operand.items, is_plain)) return true;
  c10::impl::GenericList list(operand.element);
  for (const Operand& item : operand.items) list.push_back(item.constant);
  operand = {.constant = list};
  return true;
}

Operand Operands::read_for(const c10::Argument& formal, const json& argument) const {
  Operand operand = read(argument);
  // One integer stands for all of a list with a fixed length, as in "int[2] stride".
  if (formal.N() && sort_of(operand) == Sort::kInteger)
    operand = {.kind = Operand::Kind::kList, .items = std::vector(*formal.N(), operand)};
  if (!convert(operand, formal.real_type())) {
    fail("its argument {} is of the kind '{:.200}', and this libtorch takes a {}.", formal.name(),
         Alternative(argument).kind, formal.real_type()->str());
  }
  return operand;
}

}  // namespace blockgraph::detail::inline exported
