#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>
#include <torch/ordered_dict.h>

#include <any>
#include <array>
#include <concepts>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

namespace blockgraph {

/// Tells blockgraph the parts of an argument or a result. Specialise it for a struct of your own,
/// and list every field, since a trace cannot check a field that is left out:
///
///     template <>
///     struct blockgraph::Flatten<Batch> {
///       static void visit(auto& batch, auto&& field) {
///         field("ids", batch.ids);
///         field("mask", batch.mask);
///       }
///     };
///
/// A part's name is a string or an index. What is neither a tensor nor has parts is a constant.
template <class T>
struct Flatten;

namespace detail {

struct FlattenTuple {
  static void visit(auto& tuple, auto&& field) {
    size_t index = 0;
    std::apply([&](auto&... items) { (field(index++, items), ...); }, tuple);
  }
};

struct FlattenSequence {
  static void visit(auto& items, auto&& field) {
    size_t size = items.size();
    field("size()", size);
    for (size_t i = 0; i < size; ++i) field(i, items[i]);
  }
};

struct FlattenMap {
  static void visit(auto& map, auto&& field) {
    size_t size = map.size();
    field("size()", size);
    size_t index = 0;
    for (auto& item : map) {
      if constexpr (requires { item.key(); }) {
        entry(index++, item.key(), item.value(), field);
      } else {
        entry(index++, item.first, item.second, field);
      }
    }
  }

  template <class Key>
  static void entry(size_t index, Key key, auto& value, auto&& field) {
    field("key " + std::to_string(index), key);
    if constexpr (std::convertible_to<Key, std::string_view>) {
      field(key, value);
    } else {
      field(index, value);
    }
  }
};

}  // namespace detail

template <class... T>
struct Flatten<std::tuple<T...>> : detail::FlattenTuple {};
template <class A, class B>
struct Flatten<std::pair<A, B>> : detail::FlattenTuple {};
template <class T, size_t kSize>
struct Flatten<std::array<T, kSize>> : detail::FlattenSequence {};
template <class T, class Allocator>
  requires(!std::same_as<T, bool>)
struct Flatten<std::vector<T, Allocator>> : detail::FlattenSequence {};
template <class Key, class T, class... Rest>
struct Flatten<std::map<Key, T, Rest...>> : detail::FlattenMap {};
template <class Key, class T, class... Rest>
struct Flatten<std::unordered_map<Key, T, Rest...>> : detail::FlattenMap {};
template <class Key, class T>
struct Flatten<torch::OrderedDict<Key, T>> : detail::FlattenMap {};

template <class T>
struct Flatten<std::optional<T>> {
  static void visit(std::optional<T>& optional, auto&& field) {
    bool has_value = optional.has_value();
    field("has_value()", has_value);
    if (has_value) field("", *optional);
  }
};

template <class Data, class Target>
  requires requires(torch::data::Example<Data, Target> example) { example.target; }
struct Flatten<torch::data::Example<Data, Target>> {
  static void visit(torch::data::Example<Data, Target>& example, auto&& field) {
    field("data", example.data);
    field("target", example.target);
  }
};

template <class... T>
struct Flatten<std::variant<T...>> {
  static void visit(std::variant<T...>& variant, auto&& field) {
    size_t index = variant.index();
    field("index()", index);
    std::visit([&](auto& item) { field("", item); }, variant);
  }
};

}  // namespace blockgraph
