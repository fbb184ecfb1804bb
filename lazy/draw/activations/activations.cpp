#include "blockgraph/lazy/draw/activations/activations.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// More would make a picture too tall to open.
constexpr int64_t kMostSheetRows = 1400;
constexpr std::array<std::string_view, 2> kFaultNames{"NaN", "infinity"};

void require_within(std::string_view option, int64_t value, int64_t least,
                    std::optional<int64_t> most = std::nullopt) {
  if (value >= least && value <= most.value_or(value)) return;
  fail("draw_activations: {} is {}, and must be {}.", option, value,
       most ? fmt::format("from {} to {}", least, *most) : fmt::format("at least {}", least));
}

void require_few_rows(int64_t rows) {
  if (rows <= kMostSheetRows) return;
  fail("draw_activations: {} rows are too many; the limit is {}. Select blocks, or set a depth.",
       with_commas(rows), with_commas(kMostSheetRows));
}

int64_t count_samples(const GraphData& graph, int64_t dim) {
  for (const ValueId input : graph.inputs) {
    if (dim < std::ssize(graph[input].type.sizes)) return graph[input].type.sizes[dim];
  }
  fail("draw_activations: no argument has a dimension {} to hold the batch. Set batch_dim.", dim);
}

at::Tensor dense_values(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach();
  if (plain.is_quantized()) return plain.dequantize();
  return plain.layout() == at::kStrided ? plain : plain.to_dense();
}

bool has_fault(const at::Tensor& tensor, size_t fault) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) return false;
  at::Tensor values = dense_values(tensor);
  if (values.element_size() == 1) values = values.to(at::kFloat);
  return (fault == 0 ? values.isnan() : values.isinf()).any().item<bool>();
}

/// For each node that is selected, the call that is closed around it, or the end of the calls.
std::vector<std::optional<size_t>> closed_calls(const GraphData& graph,
                                                std::span<const BlockCall> calls,
                                                const ActivationOptions& options) {
  std::vector<std::optional<size_t>> closed(graph.nodes.size());
  // Below the nearest selected block; negative outside any.
  std::vector<int> levels;
  for (const BlockCall& call : calls) {
    const bool named = options.blocks.empty()
                           ? call.parent == kNone
                           : std::ranges::count(options.blocks, call.scope->path()) > 0;
    const int outer = call.parent == kNone ? -1 : levels[call.parent];
    const int level = levels.emplace_back(named ? 0 : outer < 0 ? -1 : outer + 1);
    if (level != 0 && level != options.depth) continue;
    std::ranges::fill(std::span(closed).subspan(call.begin, call.end - call.begin),
                      level == options.depth ? levels.size() - 1 : calls.size());
  }
  return closed;
}

}  // namespace

ActivationPictures::ActivationPictures(const Graph& graph, std::filesystem::path file,
                                       const ActivationOptions& options)
    : graph_(graph), data_(GraphAccess::data(graph)), file_(std::move(file)), options_(options) {
  if (const std::string format = format_of("draw_activations", file_, ".png"); format != "png")
    fail("draw_activations: it cannot write .{}. End the name in .png.", format);
  require_within("samples", options.samples, 1);
  require_within("depth", options.depth.value_or(0), 0);
  require_within("batch_dim", options.batch_dim, 0);
  require_within("width", options.width, 640, 16384);
  require_within("row_height", options.row_height.value_or(32), 32, 16384);
  batch_ = count_samples(data_, options.batch_dim);
  if (batch_ == 0) return;
  axes_ = batch_axes(data_, options.batch_dim, batch_);
  choose_rows();
  const int64_t rows = std::ranges::count_if(labels_, [](const auto& label) { return !!label; }) *
                       (options.variance && batch_ > 1 ? 2 : 1);
  require_few_rows(rows);
  // Many viewers open no picture of more than 32,767 pixels a side.
  room_ = {options.width - 2 * kSheetMargin,
           options.row_height.value_or(std::clamp<int64_t>(32000 / rows - 30, 48, 256))};
}

void ActivationPictures::choose_rows() {
  const std::vector<BlockCall> calls = block_calls(data_);
  const auto closed = closed_calls(data_, calls, options_);
  std::vector<bool> escapes(data_.values.size());
  for (const ValueId output : data_.outputs) escapes[index(output)] = true;
  for (size_t n = 0; n < data_.nodes.size(); ++n) {
    for (const ValueId input : data_.nodes[n].inputs) {
      const auto producer = data_[input].producer;
      if (producer && closed[index(*producer)] != closed[n]) escapes[index(input)] = true;
    }
  }

  labels_.resize(data_.values.size());
  // Whether the elements are in a row, the value's own or that of what it was rearranged from.
  std::vector<bool> seen(data_.values.size());
  for (const ValueId input : data_.inputs) {
    if (!axes_[index(input)]) continue;
    labels_[index(input)] = {data_[input].name, "input"};
    seen[index(input)] = true;
  }
  std::vector<size_t> last_write(data_.writers.size()), seen_at(data_.values.size());
  for (size_t n = 0; n < data_.nodes.size(); ++n) {
    const NodeData& node = data_.nodes[n];
    const bool rearranges = only_rearranges(data_, node);
    for (const ValueId written : node.writes) {
      if (!rearranges) last_write[data_[written].storage] = n + 1;
    }
    for (const ValueId output : node.outputs) {
      const auto is_source_seen = [&](ValueId input) {
        const uint32_t storage = data_[input].storage;
        return seen[index(input)] && seen_at[index(input)] >= last_write[storage] &&
               (data_[output].view_of ? storage == data_[output].storage : input == node.inputs[0]);
      };
      seen_at[index(output)] = n + 1;
      seen[index(output)] = rearranges && std::ranges::any_of(node.inputs, is_source_seen);
      if (seen[index(output)] || !axes_[index(output)] || !closed[n]) continue;
      if (*closed[n] == calls.size()) {
        labels_[index(output)] = {call_title(*node.site.scope), std::string(short_op(node.name()))};
      } else if (escapes[index(output)]) {
        const Scope& scope = *calls[*closed[n]].scope;
        labels_[index(output)] = {call_title(scope), scope.class_name()};
        const std::vector<NodeId>& writers = data_.writers[data_[output].storage];
        const auto outside = std::ranges::lower_bound(writers, NodeId(calls[*closed[n]].end));
        if (outside != writers.begin() && index(outside[-1]) > n) {
          filled_by_[output] = outside[-1];
          seen_at[index(output)] = index(outside[-1]) + 1;
        }
      }
      seen[index(output)] = labels_[index(output)].has_value();
    }
  }
}

void ActivationPictures::add_row(const Label& label, const at::Tensor& batch, Shading shading) {
  TensorType type = TensorType::of(batch);
  type.sizes.erase(type.sizes.begin());
  const at::Tensor values = (batch.is_complex() ? batch.abs() : batch).cpu().to(at::kDouble);
  rows_.push_back({label.title,
                   fmt::format("{} · {}{}", shorten(label.kind), type_text(type),
                               batch.is_complex() ? " · magnitude" : ""),
                   Tiles(values, std::min(batch_, options_.samples), shading, room_)});
  if (options_.variance && batch_ > 1 && values.numel() > 0) {
    // Infinity minus infinity would show as a NaN that the model never made.
    const at::Tensor variance =
        values.var(0, /*unbiased=*/false, /*keepdim=*/true)
            .masked_fill_(values.isinf().any(0, true), std::numeric_limits<double>::infinity());
    rows_.push_back({"its variance", "", Tiles(variance, 1, Shading::kVariance, room_), true});
  }
  require_few_rows(std::ssize(rows_));
}

void ActivationPictures::add_value(ValueId id, const at::Tensor& tensor, Shading shading) {
  const std::optional<Label> label = std::exchange(labels_[index(id)], std::nullopt);
  if (!label) return;
  const at::NoGradGuard no_grad;
  const at::Tensor batch = batch_first(dense_values(tensor), *axes_[index(id)], batch_);
  add_row(*label, batch, shading);
  if (!options_.more_rows) return;
  ActivationOptions::Rows more;
  try {
    more = options_.more_rows(graph_.value(id), batch.clone());
  } catch (const c10::Error& error) {  // Or the run would blame its own op.
    fail("draw_activations: more_rows failed on {}: {}", label->title, message_of(error));
  }
  for (const auto& [title, added] : more) {
    if (!added.defined() || added.dim() == 0 || added.size(0) != batch_) {
      fail(
          "draw_activations: the row \"{}\" of more_rows is {}. Put the {} samples along its first "
          "dimension.",
          title, added.defined() ? TensorType::of(added).to_string() : "undefined", batch_);
    }
    add_row({title, "added"}, dense_values(added), Shading::kNormalised);
  }
}

void ActivationPictures::look_for_faults(const at::Tensor& tensor,
                                         c10::function_ref<std::string(size_t)> blame) {
  for (size_t fault = 0; fault < faulted_.size(); ++fault) {
    if (faulted_[fault] || !has_fault(tensor, fault)) continue;
    faulted_[fault] = true;
    warnings_.push_back(fmt::format("The first {} is {}.", kFaultNames[fault], blame(fault)));
  }
}

void ActivationPictures::see_inputs(std::span<const at::Tensor> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    look_for_faults(inputs[i], [&](size_t) { return "in " + data_[data_.inputs[i]].name; });
    add_value(data_.inputs[i], inputs[i], Shading::kOwnRange);
  }
}

void ActivationPictures::see(NodeId id, std::span<const at::Tensor> inputs,
                             std::span<const at::Tensor> outputs) {
  const NodeData& node = data_[id];
  const auto blame = [&](size_t fault) {
    std::string made = fmt::format("made by {} in {}", short_op(node.name()), where(node.site));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const ValueData& base = data_.base_of(node.inputs[i]);
      if (base.role != Role::kInput && !base.name.empty() && has_fault(inputs[i], fault))
        return fmt::format("{}, from one in {}", made, base.name);
    }
    return made;
  };
  // Fresh memory may hold any bits.
  const bool computes = !only_rearranges(data_, node) && !node.has(Fact::kUninitialised);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (computes) look_for_faults(outputs[i], blame);
    const auto filler = filled_by_.find(node.outputs[i]);
    waiting_.emplace(filler != filled_by_.end() ? filler->second : id,
                     std::pair(node.outputs[i], outputs[i]));
  }
  while (!waiting_.empty() && waiting_.begin()->first <= id) {
    const auto [value, tensor] = waiting_.extract(waiting_.begin()).mapped();
    add_value(value, tensor, Shading::kNormalised);
  }
}

std::vector<std::filesystem::path> ActivationPictures::write() const {
  for (const std::string& warning : warnings_)
    log(LogLevel::kWarnings, "draw_activations: {}", warning);
  std::vector<std::filesystem::path> paths;
  for (int64_t sample = 0; sample < std::min(batch_, options_.samples); ++sample) {
    const std::string title =
        fmt::format("Activations of {}: sample {} in a batch of {}{}", display_path(*data_.root),
                    sample, batch_, options_.variance && batch_ == 1 ? ", so no variance" : "");
    paths.push_back(file_.parent_path() / fmt::format("{}-{}{}", file_.stem().string(), sample,
                                                      file_.extension().string()));
    write_file("draw_activations", paths.back(),
               activation_sheet(title, warnings_, rows_, sample, options_.width));
  }
  return paths;
}

}  // namespace blockgraph::detail
