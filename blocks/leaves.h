#pragma once

#include <c10/util/FunctionRef.h>

#include <charconv>
#include <span>

#include "blockgraph/blocks/flatten.h"

// Takes arguments and results apart into tensors and constants, and puts them together again.
namespace blockgraph::detail {

template <class T>
concept HasParts = requires { sizeof(Flatten<T>); };

template <class T>
concept PointerLike = (std::is_pointer_v<T> && !std::is_function_v<std::remove_pointer_t<T>>) ||
                      !std::same_as<T, std::unwrap_reference_t<T>> ||
                      requires(const T& pointer) { pointer.operator->(); };

/// Whether a copy of a value can tell later if the value is still the same. A copy of a pointer or
/// a view cannot, since what it refers to may change.
template <class T>
concept Comparable =
    std::convertible_to<const T&, std::string_view> || std::same_as<T, c10::Scalar> ||
    std::same_as<T, std::nullopt_t> ||
    (std::copyable<T> && std::equality_comparable<T> && !PointerLike<T> && !std::ranges::view<T> &&
     !std::ranges::range<T> && !std::same_as<T, c10::IValue>) ||
    std::same_as<T, std::vector<bool>>;

/// A leaf of an argument or a result that is not a tensor, kept so that a later call's can be
/// compared with it.
struct Constant {
  std::string name;
  /// The value is empty if its type cannot be compared.
  std::any value;
  bool (*equal)(const std::any&, const std::any&) = nullptr;
  std::string (*text)(const std::any&) = nullptr;

  bool is_comparable() const { return value.has_value(); }
  bool is_same(const Constant& other) const {
    return value.has_value() && value.type() == other.value.type() && equal(value, other.value);
  }
};

template <class T>
Constant store_constant(std::string name, T value) {
  const auto equal = [](const std::any& a, const std::any& b) {
    const T& x = *std::any_cast<T>(&a);
    const T& y = *std::any_cast<T>(&b);
    if constexpr (std::same_as<T, double>) {  // So that NaN is itself and -0.0 is not 0.0.
      return std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(y);
    } else {
      return static_cast<bool>(x == y);
    }
  };
  const auto text = [](const std::any& stored) {
    const T& x = *std::any_cast<T>(&stored);
    std::ostringstream stream;
    if constexpr (std::same_as<T, std::string>) {
      stream << '"' << x << '"';
    } else if constexpr (std::same_as<T, double>) {
      std::array<char, 32> digits{};
      std::to_chars(digits.begin(), digits.end(), x);
      stream << digits.data();
      if (stream.view().find_first_of(".en") == std::string_view::npos) stream << ".0";
    } else if constexpr (std::is_arithmetic_v<T> || std::same_as<T, at::ScalarType> ||
                         std::same_as<T, at::Device>) {
      stream << std::boolalpha << x;
    } else if constexpr (std::is_enum_v<T>) {
      stream << static_cast<int64_t>(x);
    }
    return stream.str();
  };
  return {std::move(name), std::move(value), equal, text};
}

template <class T>
Constant make_constant(std::string name, const T& value) {
  if constexpr (std::same_as<T, std::nullopt_t> || std::same_as<T, std::nullptr_t>) {
    return store_constant(std::move(name) + ".has_value()", false);
  } else if constexpr (!Comparable<T>) {
    if constexpr (PointerLike<T> && requires { value == nullptr; }) {
      if (value == nullptr) return make_constant(std::move(name), nullptr);
    }
    return {std::move(name)};
  } else if constexpr (std::same_as<T, c10::Scalar>) {
    if (value.isFloatingPoint()) return make_constant(std::move(name), value.toDouble());
    if (value.isBoolean()) return make_constant(std::move(name), value.toBool());
    return value.isComplex() ? Constant{std::move(name)}
                             : make_constant(std::move(name), value.toLong());
  } else if constexpr (std::convertible_to<const T&, std::string_view>) {
    if constexpr (std::is_pointer_v<T>) {
      if (value == nullptr) return make_constant(std::move(name), nullptr);
    }
    return store_constant(std::move(name), std::string(std::string_view(value)));
  } else if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    return store_constant(std::move(name), static_cast<int64_t>(value));
  } else if constexpr (std::same_as<T, float>) {
    return store_constant(std::move(name), static_cast<double>(value));
  } else {
    return store_constant(std::move(name), value);
  }
}

/// The tensors and the constants in some arguments or in a result, each with a name such as
/// "argument 0.mask".
struct Leaves {
  /// The tensors that are defined. An undefined one counts as a constant.
  std::vector<at::Tensor> tensors;
  std::vector<std::string> names;
  std::vector<Constant> constants;
  /// For each argument, the position in `tensors` that follows its last tensor.
  std::vector<size_t> ends;

  template <class T>
  void add(const std::string& name, T& value) {
    if constexpr (std::same_as<T, at::Tensor>) {
      if (!value.defined()) return constants.push_back(make_constant(name + ".defined()", false));
      tensors.push_back(value);
      names.push_back(name);
    } else if constexpr (HasParts<T>) {
      Flatten<T>::visit(value,
                        [&](const auto& key, auto& part) { add(part_name(name, key), part); });
    } else {
      constants.push_back(make_constant(name, value));
    }
  }

  static std::string part_name(const std::string& name, size_t index) {
    return name + '[' + std::to_string(index) + ']';
  }
  static std::string part_name(const std::string& name, std::string_view key) {
    return key.empty() ? name : name + '.' + std::string(key);
  }
};

/// Calls `visit` on each defined tensor in `value`, in the order of `Leaves`.
template <class T>
void visit_tensors(T& value, const auto& visit) {
  if constexpr (std::same_as<T, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (HasParts<T>) {
    Flatten<T>::visit(value, [&](const auto& /*key*/, auto& part) { visit_tensors(part, visit); });
  }
}

/// Gives each tensor among a function's results to a visitor, which may replace it. Returns whether
/// the results can hold no other tensors.
using ResultTensors = c10::function_ref<bool(c10::function_ref<void(at::Tensor&)>)>;

/// Does what `ResultTensors` has to for a `result` of any type.
template <class T>
bool visit_result(T& result, c10::function_ref<void(at::Tensor&)> visit) {
  if constexpr (std::same_as<T, at::Tensor>) {
    if (result.defined()) visit(result);
    return true;
  } else if constexpr (HasParts<T>) {
    bool is_whole = true;
    Flatten<T>::visit(
        result, [&](const auto& /*key*/, auto& part) { is_whole &= visit_result(part, visit); });
    return is_whole;
  } else {
    return std::is_scalar_v<T> || std::convertible_to<const T&, std::string_view>;
  }
}

/// Returns what `call` does, which `run(body, results)` has to call once through `body`.
template <class Call, class Run>
auto call_through(const Call& call, const Run& run) {
  using Result = decltype(call());
  if constexpr (std::is_void_v<Result>) {
    run(call, ResultTensors());
  } else {
    std::optional<Result> result;
    run([&] { result.emplace(call()); },
        [&](c10::function_ref<void(at::Tensor&)> visit) { return visit_result(*result, visit); });
    return *std::move(result);
  }
}

/// Replaces the tensors of `value` with those at the front of `tensors`, and advances `tensors`
/// past them.
template <class T>
void fill_tensors(T& value, std::span<at::Tensor>& tensors) {
  visit_tensors(value, [&](at::Tensor& tensor) {
    tensor = std::move(tensors.front());
    tensors = tensors.subspan(1);
  });
}

}  // namespace blockgraph::detail
