#include "blockgraph/blocks/weights/key_faults.h"

#include <algorithm>
#include <range/v3/view/take.hpp>
#include <set>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr size_t kShownKeys = 20;

/// Returns "h.*.fc.weight" for "h.11.fc.weight".
std::string without_indices(std::string_view key) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; start <= key.size();) {
    const std::string_view part = key.substr(start, key.find('.', start) - start);
    start += part.size() + 1;
    parts.push_back(part.find_first_not_of("0123456789") == part.npos ? "*" : part);
  }
  return fmt::to_string(fmt::join(parts, "."));
}

std::string fault_line(std::string_view title, const std::vector<std::string>& keys,
                       std::string_view remedy) {
  if (keys.empty()) return {};
  return fmt::format("\n  {} {}: {}{}. {}", keys.size(), title,
                     fmt::join(keys | ranges::views::take(kShownKeys), ", "),
                     keys.size() > kShownKeys ? ", ..." : "", remedy);
}

/// No later error points to a square matrix that the user has overlooked, so this names them all.
std::string square_line(const KeyFaults& faults) {
  std::set<std::pair<bool, bool>> kinds;
  for (const KeyFaults::Matrix& matrix : faults.flipped)
    kinds.emplace(matrix.is_transposed, matrix.is_embedding);
  std::vector<std::string> keys;
  for (const KeyFaults::Matrix& matrix : faults.square) {
    if (kinds.contains({matrix.is_transposed, matrix.is_embedding})) keys.push_back(matrix.key);
  }
  if (keys.empty()) return {};
  std::set<std::string> shown;
  for (const std::string& key : keys)
    shown.insert(keys.size() > kShownKeys ? without_indices(key) : key);
  return fmt::format(
      "\n  {} square, which load either way and are wrong in one: {}. Do the same to them, unless "
      "the checkpoint's model has them in another kind of layer than those above.",
      keys.size(), fmt::join(shown, ", "));
}

/// Where other shapes differ too, swapped sizes are likelier than a transposed layout.
std::string shape_lines(const KeyFaults& faults) {
  if (faults.flipped.size() < faults.misfits.size())
    return fault_line("of another shape or type", faults.misfits, "Check the model's sizes.");
  const auto transposed = std::ranges::count_if(faults.flipped, &KeyFaults::Matrix::is_transposed);
  const std::string_view remedy = transposed == 0 ? "transpose them in map_key"
                                  : transposed == std::ssize(faults.flipped)
                                      ? "do not transpose them in map_key"
                                      : "give each the opposite transpose in map_key";
  return fault_line("with rows and columns swapped", faults.misfits,
                    fmt::format("If the model's sizes are right, {}.", remedy)) +
         square_line(faults);
}

std::string renaming_line(const Renaming& renaming, const std::optional<std::string>& prefix) {
  const auto bare = [](std::string_view parts) { return parts.substr(0, parts.size() - 1); };
  const auto& [from, to, at_start, keys] = renaming;
  std::string how = fmt::format("map_key replaced {:?} by {:?}", bare(from), bare(to));
  if (to.empty()) how = fmt::format("map_key removed {:?}", from);
  if (from.empty()) how = fmt::format("map_key put {:?} in front", to);
  if (to.empty() && at_start && prefix) how = fmt::format("prefix were {:?}", *prefix + from);
  return fmt::format("\n  {} of the keys would fit if {}.", keys, how);
}

std::string name_lines(const KeyFaults& faults) {
  if (faults.missing.empty() && faults.unexpected.empty()) return {};
  // Either option would leave out weights that are there under another name.
  const bool misnamed = !faults.missing_shapes.empty() && !faults.unexpected_shapes.empty();
  std::string text = fault_line(
      "missing", faults.missing,
      misnamed               ? "Rename in map_key what the file has under other names."
      : faults.has_named_any ? "Set allow_missing if they are to stay as they are."
                             : "No tensor was found in the file, or map_key skips them all.");
  text += fault_line(
      "unexpected", faults.unexpected,
      misnamed ? "Rename in map_key, and skip there only what the results do not depend on."
      : faults.concerns_own_module
          ? "Add them to the model, or skip in map_key those that its results do not depend on."
          : "If the model's results do not depend on them, skip them in map_key, or set "
            "allow_unexpected.");
  const std::vector<Renaming> renamings =
      find_renamings(faults.unexpected_shapes, faults.missing_shapes);
  for (const Renaming& renaming : renamings)
    text += renaming_line(renaming, faults.extensible_prefix);
  const auto is_square = [](const ShapesByKey::value_type& entry) {
    return entry.second.size() == 2 && entry.second[0] == entry.second[1] && entry.second[0] > 1;
  };
  if (!renamings.empty() && std::ranges::any_of(faults.unexpected_shapes, is_square))
    text += "\n  A square matrix also fits if it is stored transposed, so check those.";
  return text;
}

}  // namespace

std::string describe_faults(const KeyFaults& faults) {
  return fault_line("that cannot be read", faults.unreadable, "Save the file again in Python.") +
         shape_lines(faults) +
         fault_line("in float8 with a scale that the model has no tensor for", faults.unscaled,
                    "Load a checkpoint that is not quantized, or register the scales and apply "
                    "them in forward.") +
         fault_line(
             "from which Python computes a weight, by a function that the file does not tell",
             faults.uncomputed,
             "None of them is the weight itself. In Python, call remove_parametrizations, "
             "prune.remove, remove_weight_norm or remove_spectral_norm, and save again.") +
         name_lines(faults) +
         (faults.hidden_weights.empty() ? "" : "\n  No key fits, but " + faults.hidden_weights);
}

}  // namespace blockgraph::detail
