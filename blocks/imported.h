#pragma once

#include <torch/nn/module.h>

#include <span>

#include "blockgraph/blocks/leaves.h"
#include "blockgraph/scope/api.h"

// What the models that come from Python have in common, whether exported or in TorchScript.
namespace blockgraph {

/// An argument that is passed by its name in Python. Make one with `named`.
template <class T>
struct Named {
  std::string name;
  T value;
};

/// Returns an argument that is passed by name, as in `net(ids, bg::named("mask", mask))`.
template <class T>
Named<T> named(std::string name, T value) {
  return {std::move(name), std::move(value)};
}

template <class T>
struct Flatten<Named<T>> {
  static void visit(Named<T>& argument, auto&& field) { field(argument.name, argument.value); }
};

namespace detail {

class TrainMode;
struct ImportedAccess;

/// An argument of a model from Python, or a part of one, without its C++ type.
struct Given {
  /// Its name, or its key or index in the container around it. A positional argument has none.
  std::string key;
  /// The tensor, number or text. It is None for a container.
  c10::IValue value;
  std::vector<Given> parts;
  bool is_container = false;
};

template <class T>
Given as_given(std::string key, T& value) {
  if constexpr (std::same_as<T, std::nullopt_t> || std::same_as<T, std::nullptr_t>) {
    return {std::move(key), {}, {}};
  } else if constexpr (std::same_as<T, at::Tensor>) {
    return {std::move(key), value.defined() ? c10::IValue(value) : c10::IValue(), {}};
  } else if constexpr (std::convertible_to<T&, std::string_view>) {
    return {std::move(key), std::string(std::string_view(value)), {}};
  } else if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    return {std::move(key), static_cast<int64_t>(value), {}};
  } else if constexpr (requires { value.has_value(), *value; }) {
    return value.has_value() ? as_given(std::move(key), *value) : Given{std::move(key), {}, {}};
  } else if constexpr (HasParts<T>) {
    Given given{std::move(key), {}, {}, true};
    Flatten<T>::visit(value, [&]<class Key>(const Key& name, auto& part) {
      if constexpr (std::integral<Key>) {
        given.parts.push_back(as_given(std::to_string(name), part));
      } else if (const std::string_view text(name); text.empty()) {
        given = as_given(std::move(given.key), part);
      } else if (!text.ends_with("()") && !text.starts_with("key ")) {
        // The fields that are left out describe the container, as "size()" does.
        given.parts.push_back(as_given(std::string(text), part));
      }
    });
    return given;
  } else {
    static_assert(std::constructible_from<c10::IValue, T&>,
                  "blockgraph: a model from Python takes tensors, numbers, strings, containers of "
                  "those, and structs with a specialisation of blockgraph::Flatten.");
    return {std::move(key), value, {}};
  }
}

template <class T>
void add_given(std::vector<Given>& arguments, T& positional) {
  arguments.push_back(as_given("", positional));
}
template <class T>
void add_given(std::vector<Given>& arguments, Named<T>& argument) {
  arguments.push_back(as_given(argument.name, argument.value));
}
template <class T>
void add_given(std::vector<Given>& arguments, std::vector<Named<T>>& several) {
  for (Named<T>& argument : several) add_given(arguments, argument);
}

template <class... Args>
std::vector<Given> all_given(Args&... args) {
  std::vector<Given> arguments;
  arguments.reserve(sizeof...(Args));
  (add_given(arguments, args), ...);
  return arguments;
}

}  // namespace detail

/// One module of a model that was written in Python. `name()` is its class there. It holds its
/// parameters, buffers and children, and only the model's root can be called.
class BLOCKGRAPH_API ImportedModule : public torch::nn::Module {
 public:
  ImportedModule(std::string class_name, std::shared_ptr<detail::TrainMode> mode);

  /// Where the file has the mode built into its ops, this throws for the other mode, and warns if
  /// the ops do not show which one that is.
  void train(bool on = true) override;
  bool is_training() const noexcept override;

  /// As in Python, a dtype applies to floating-point tensors alone.
  void to(at::Device device, at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::ScalarType dtype, bool non_blocking = false) override;
  void to(at::Device device, bool non_blocking = false) override;

  /// Whether Python's state dict has this module's parameter or buffer of that name. `save_weights`
  /// leaves out a buffer that is not persistent, and `load_weights` does not miss it.
  bool is_persistent(const std::string& name) const;

 private:
  friend struct detail::ImportedAccess;
  void convert(std::optional<at::Device> device, std::optional<at::ScalarType> dtype,
               bool non_blocking);

  std::shared_ptr<detail::TrainMode> mode_;
  std::vector<std::string> transient_buffers_;
  /// The tensors that forward reads and that are neither parameters nor buffers.
  std::vector<at::Tensor> constants_;
  /// The dtype that `to` has last given the model.
  std::optional<at::ScalarType> converted_to_;
};

}  // namespace blockgraph
