#include "blockgraph/blocks/weights/safetensors_json.h"

#include <fmt/format.h>

#include <cstddef>
#include <set>
#include <utility>
#include <vector>

#include "blockgraph/blocks/weights/safetensors_files.h"

namespace blockgraph::detail::safetensors {
namespace {

using nlohmann::json;

constexpr size_t kMaxDepth = 16;
/// Enough for 400,000 tensors in one file. Bounds the tree, which can be 50 times its text.
constexpr size_t kMaxValues = 4'000'000;

/// A pass of its own, because the parser's callback form takes quadratic time on a large object.
class Screen final : public json::json_sax_t {
 public:
  /// Why the parse was stopped, as the rest of a sentence about the text.
  const std::string& objection() const { return objection_; }

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    return keys_.back().insert(name).second ||
           stop(fmt::format("has the duplicate key {}", quote(name)));
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    return stop(fmt::format("is not valid JSON at its byte {}", position));
  }

 private:
  bool stop(std::string objection) {
    objection_ = std::move(objection);
    return false;
  }

  bool count() {
    return ++values_ <= kMaxValues || stop(fmt::format("has over {} values", kMaxValues));
  }

  bool enter() {
    if (keys_.size() == kMaxDepth) return stop(fmt::format("is nested over {} deep", kMaxDepth));
    keys_.emplace_back();
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  /// The keys so far of each container that is still open.
  std::vector<std::set<std::string>> keys_;
  size_t values_ = 0;
  std::string objection_;
};

}  // namespace

json parse_object(std::string_view text, const std::filesystem::path& file, std::string_view role) {
  // The parser would take a zero byte for the end, and ignore what follows.
  if (text.find('\0') != std::string_view::npos) {
    refuse(file, fmt::format("the {} is not valid JSON: it holds a zero byte.", role));
  }
  if (Screen screen; !json::sax_parse(text, &screen)) {
    refuse(file, fmt::format("the {} {}.", role, screen.objection()));
  }
  json root = json::parse(text);
  if (!root.is_object()) refuse(file, fmt::format("the {} is not a JSON object.", role));
  return root;
}

bool is_utf8(const std::string& text) {
  try {
    json(text).dump();
    return true;
  } catch (const json::type_error&) {
    return false;
  }
}

}  // namespace blockgraph::detail::safetensors
