#include "blockgraph/lazy/defer/recipe.h"

#include <list>
#include <map>

#include "blockgraph/lazy/defer/conversion.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The lazy tensors over one storage, and the real one that they are to get.
struct Fill {
  std::vector<at::Tensor> tensors;
  at::Storage storage;
  int64_t shift = 0;
};

void add_aliases(const Recipe& recipe, uint32_t storage, std::vector<at::Tensor>& tensors) {
  for (const WeakTensor& weak : recipe.storages.at(storage).tensors) {
    at::Tensor tensor(weak.lock());
    const LazyState* state = lazy_state(tensor);
    if (state != nullptr && state->recipe.get() == &recipe && state->recipe_storage == storage)
      tensors.push_back(std::move(tensor));
  }
}

at::Tensor over_fill(const at::Tensor& lazy, const Fill& fill) {
  at::Tensor real = over_storage(lazy, fill.storage);
  real.unsafeGetTensorImpl()->set_storage_offset(lazy.storage_offset() + fill.shift);
  return real;
}

void apply(const Fill& fill) {
  for (const at::Tensor& lazy : fill.tensors) {
    if (!is_lazy(lazy)) continue;  // Listed twice.
    const c10::InferenceMode mode(lazy.is_inference());
    lazy.set_data(over_fill(lazy, fill));
  }
}

void compute(const Recipe& recipe, std::span<const std::pair<uint32_t, Fill*>> fills,
             std::optional<at::Device> device) {
  std::list<GeneratorGuard> generators;
  for (const at::Generator& generator : recipe.draws.generators())
    generators.emplace_back(generator);
  std::vector<ValueId> values;
  for (const auto& [storage, fill] : fills) values.push_back(recipe.storages.at(storage).value);
  const auto results = recipe.read ? std::vector{recipe.read()}
                                   : run_construction(recipe.graph, recipe.draws,
                                                      slice(recipe.graph, values), values);
  for (size_t i = 0; i < results.size(); ++i) {
    Fill& fill = *fills[i].second;
    at::Tensor whole = as_bytes(results[i].storage());
    for (const auto& [from, to, where] : recipe.storages.at(fills[i].first).conversions)
      whole = whole.view(from).to(device.value_or(where), to);
    fill.storage = (device ? whole.to(*device) : whole).storage();
    fill.shift = results[i].storage_offset() - recipe.graph[values[i]].storage_offset;
  }
}

}  // namespace

std::vector<at::Tensor> run_construction(const GraphData& graph, const DrawLog& draws,
                                         std::span<const NodeId> nodes,
                                         std::span<const ValueId> outputs) {
  const Plan plan(graph, nodes, outputs);
  std::vector<at::Tensor> sources;
  for (const ValueId source : plan.sources()) sources.push_back(graph[source].source.kept);
  const StreamPosition* last = nullptr;
  const auto seek = [&](const StreamPosition& next) {
    if (last != nullptr && last->draws && last->state.is_same(next.state) &&
        last->generator == next.generator && next.skip >= last->skip + *last->draws) {
      skip_draws(next.generator, next.skip - last->skip - *last->draws);
    } else {
      next.seek();
    }
    last = &next;
  };
  return Sandbox().run(graph, plan, std::move(sources), [&](NodeId node, auto, RunNode run) {
    if (const StreamPosition* next = draws.find(node)) seek(*next);
    run();
  });
}

void note_alias(const at::Tensor& tensor) {
  const LazyState* state = lazy_state(tensor);
  if (state == nullptr || !state->recipe) return;
  std::vector<WeakTensor>& known = state->recipe->storages.at(state->recipe_storage).tensors;
  const WeakTensor weak(tensor.getIntrusivePtr());
  if (std::ranges::count(known, weak) == 0) known.push_back(weak);
}

void fill_deferred(std::span<const at::Tensor> tensors, const void* whole,
                   std::optional<at::Device> device) {
  std::map<std::shared_ptr<Recipe>, std::map<uint32_t, Fill>> fills;
  for (const at::Tensor& tensor : tensors) {
    const LazyState* state = lazy_state(tensor);
    if (state != nullptr && state->recipe)
      fills[state->recipe][state->recipe_storage].tensors.push_back(tensor);
  }
  for (auto& [recipe, wanted] : fills) {
    for (const auto& [storage, entry] : recipe->storages) {
      if (whole != nullptr && whole == recipe->root) wanted[storage];
    }
    std::erase_if(wanted, [&](const auto& entry) {
      return recipe->storages.at(entry.first).loaded_elsewhere;
    });
    std::vector<std::pair<uint32_t, Fill*>> work;
    for (auto& [storage, fill] : wanted) {
      add_aliases(*recipe, storage, fill.tensors);
      if (!fill.tensors.empty()) work.emplace_back(storage, &fill);
    }
    log(LogLevel::kPhases, "materializing {} tensors", work.size());
    // One at a time for another device or dtype, so that the whole model is never held in the
    // first.
    const bool converts = std::ranges::any_of(work, [&](const auto& entry) {
      return !recipe->storages.at(entry.first).conversions.empty();
    });
    const size_t batch = converts || (device && !device->is_cpu()) ? 1 : work.size();
    for (size_t first = 0; first < work.size(); first += batch)
      compute(*recipe, std::span(work).subspan(first, batch), device);
  }
  for (const auto& [recipe, wanted] : fills) {
    for (const auto& [storage, fill] : wanted) apply(fill);
  }
}

at::Tensor values_of_deferred(const at::Tensor& lazy) {
  const LazyState& state = *lazy_state(lazy);
  Fill fill;
  compute(*state.recipe, std::array{std::pair(state.recipe_storage, &fill)}, std::nullopt);
  return over_fill(lazy, fill);
}

at::Tensor defer_reading(const TensorType& type, std::function<at::Tensor()> read) {
  at::Tensor lazy = make_lazy(type.sizes, type.strides, type.dtype, type.device);
  LazyState& state = *lazy_state(lazy);
  state.session = 0;
  state.recipe = std::make_shared<Recipe>();
  state.recipe->graph.values.push_back({.type = type});
  state.recipe->storages[0] = {ValueId{0}, {WeakTensor(lazy.getIntrusivePtr())}};
  state.recipe->read = std::move(read);
  poison(lazy.storage(), kDeferred);
  let_convert(lazy);
  return lazy;
}

void withhold(const at::Tensor& tensor, std::string_view name) {
  const auto recipe = std::make_shared<Recipe>();
  recipe->graph.values.push_back({.type = TensorType::of(tensor),
                                  .storage_offset = tensor.storage_offset(),
                                  .role = Role::kConstant,
                                  .source = {.kept = tensor.tensor_data()}});
  recipe->graph.writers.emplace_back();
  recipe->storages[0] = {ValueId{0}, {WeakTensor(tensor.getIntrusivePtr())}};
  const at::Tensor lazy = lazy_like(tensor, tensor.device());
  lazy_state(lazy)->recipe = recipe;
  poison(lazy.storage(),
         fmt::format("a lazy run of forward was to write to {} and could not compute that, so it "
                     "has a shape and no data. blockgraph::materialize on the wrapped model gives "
                     "it back its earlier values.",
                     name));
  tensor.unsafeGetTensorImpl()->shallow_copy_from(lazy.getIntrusivePtr());
}

void leave_to_other_rank(std::span<const at::Tensor> tied) {
  constexpr std::string_view kAbsence = "another rank's stage holds";
  if (is_lazy(tied.front()) && lazy_state(tied.front())->absence == kAbsence) return;
  const at::Tensor lazy = lazy_like(tied.front(), tied.front().device());
  LazyState& state = *lazy_state(lazy);
  state.absence = kAbsence;
  state.recipe = std::make_shared<Recipe>();
  Recipe::Entry& entry = state.recipe->storages[0] = {.loaded_elsewhere = true};
  poison(lazy.storage(),
         "another rank's stage has the trained values of this tensor, so here it has a shape and "
         "no data. To use the whole model, keep the result of pipeline.gather() while you do.");
  for (const at::Tensor& tensor : tied) {
    entry.tensors.emplace_back(tensor.getIntrusivePtr());
    tensor.unsafeGetTensorImpl()->shallow_copy_from(lazy.getIntrusivePtr());
  }
}

void note_loaded_elsewhere(const at::Tensor& lazy) {
  const LazyState& state = *lazy_state(lazy);
  state.recipe->storages.at(state.recipe_storage).loaded_elsewhere = true;
  poison(lazy.storage(),
         "this tensor was loaded into an optimized model, which stores it smaller. Here it has a "
         "shape and no data. Call that model, or blockgraph::load_weights on the wrapped one.");
}

bool can_adopt_data(const at::Tensor& lazy) {
  const LazyState* state = lazy_state(lazy);
  return state != nullptr && state->recipe && lazy.is_non_overlapping_and_dense() &&
         lazy.nbytes() == lazy.storage().nbytes();
}

void adopt_data(const at::Tensor& lazy, const at::Tensor& data) {
  Fill fill{{lazy}, data.storage()};
  const LazyState* state = lazy_state(lazy);
  add_aliases(*state->recipe, state->recipe_storage, fill.tensors);
  apply(fill);
}

}  // namespace blockgraph::detail
