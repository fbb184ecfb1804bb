// The keys of the state files are "optimizer/PATH/NAME", "random/RANK" and "value/TYPE/NAME".

#include "blockgraph/blocks/training_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/hash.h>

#include "blockgraph/blocks/loading.h"
#include "blockgraph/blocks/optimizer_state.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/shard_writer.h"
#include "blockgraph/blocks/sharding.h"
#include "blockgraph/blocks/training_folder.h"
#include "blockgraph/lazy/pipeline/agreement.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using ParameterStates = std::map<const at::TensorImpl*, ParameterState>;

/// Where a rank is among the others.
struct RankPlace {
  explicit RankPlace(const Link* link) {
    if (link == nullptr) return;
    worker = link->rank();
    workers = link->size();
    replica = link->replica();
    replicas = link->replicas();
  }
  int rank() const { return replica * workers + worker; }

  int worker = 0, workers = 1, replica = 0, replicas = 1;
};

bool is_scalar_state(std::string_view name) { return name == "lr" || name == "step"; }

at::Generator copy_of_generator() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

uint64_t next_draw_of(const at::Generator& generator) {
  return generator.clone().get<at::CPUGeneratorImpl>()->random64();
}

SavedEntry encode_value(const std::string& name, const c10::IValue& value) {
  if (value.isInt()) return {"value/int/" + name, at::scalar_tensor(value.toInt(), at::kLong)};
  if (value.isDouble())
    return {"value/double/" + name, at::scalar_tensor(value.toDouble(), at::kDouble)};
  if (value.isBool()) return {"value/bool/" + name, at::scalar_tensor(value.toBool(), at::kBool)};
  if (value.isString()) {
    const std::string& text = value.toStringRef();
    return {"value/string/" + name, at::tensor(std::vector<uint8_t>(text.begin(), text.end()))};
  }
  if (value.isTensor() && value.toTensor().defined() && !is_lazy(value.toTensor()))
    return {"value/tensor/" + name, value.toTensor()};
  fail(
      "pipeline: the value {:?} is a {}, but only numbers, bools, strings and tensors with data "
      "can be saved.",
      name, value.tagKind());
}

c10::IValue decode_value(std::string_view type, const at::Tensor& tensor) {
  if (type == "int") return tensor.item<int64_t>();
  if (type == "double") return tensor.item<double>();
  if (type == "bool") return tensor.item<bool>();
  if (type == "string")
    return std::string(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  return tensor;
}

/// Throws if the optimizer trains a tensor that has no path.
void require_known_parameters(const Holdings& holdings, ParameterStates states) {
  for (const Block& block : PartAccess::block(holdings.part()).parameters())
    states.erase(held_part_of(block.origin().tensor).unsafeGetTensorImpl());
  if (states.empty()) return;
  fail(
      "pipeline: the optimizer has a tensor of sizes [{}] that is not among pipeline.parameters(), "
      "so it has no path to be saved "
      "under. Register it in the model, and make the optimizer after prepare.",
      fmt::join(states.begin()->first->sizes(), ", "));
}

/// What one rank contributes to a save.
struct Contribution {
  Contribution(const Holdings& holdings, const RankPlace& place,
               const torch::optim::Optimizer& optimizer, const SavedValues& values) {
    const auto add = [&](std::vector<SavedEntry>& entries, std::string key,
                         const at::Tensor& tensor, const at::Tensor& shard_of) {
      const bool is_shard = shard_of.defined() && shards_of(shard_of) != nullptr;
      if (is_shard) digest = c10::get_hash(digest, key, tensor.scalar_type());
      if (is_shard || place.replica == 0)
        entries.push_back(
            {std::move(key), tensor, is_shard ? std::optional(shard_of.size(0)) : std::nullopt});
    };
    for (const auto& [block, tensor] : weights_to_save(holdings.part(), nullptr)) {
      if (is_lazy(held_part_of(tensor)))
        fail(
            "pipeline: {} has no data to save. Call blockgraph::materialize or load_weights on the "
            "pipeline's part() first.",
            block.path());
      if (holdings.is_first_holder(block)) add(weights, block.path(), held_part_of(tensor), tensor);
    }
    ParameterStates states = states_of(optimizer);
    require_known_parameters(holdings, states);
    for (const Block& block : holdings.part().tensors()) {
      if (!holdings.is_first_holder(block)) continue;
      const at::Tensor parameter = block.origin().tensor;
      for (const auto& [name, tensor] : states[held_part_of(parameter).unsafeGetTensorImpl()])
        add(state, fmt::format("optimizer/{}/{}", block.path(), name), tensor,
            is_scalar_state(name) ? at::Tensor() : parameter);
    }
    state.push_back({fmt::format("random/{}", place.rank()), copy_of_generator().get_state()});
    for (const auto& [name, value] : values) {
      if (place.rank() == 0) state.push_back(encode_value(name, value));
    }
  }

  std::vector<SavedEntry> weights, state;
  /// It covers the sharded entries, which all replicas must have alike.
  uint64_t digest = 0;
};

/// What one rank needs of the state files.
class StateReader {
 public:
  StateReader(const Holdings& holdings, const torch::optim::Optimizer& optimizer,
              int generator_rank)
      : holdings_(holdings),
        present_(states_of(optimizer)),
        generator_key_(fmt::format("random/{}", generator_rank)) {
    require_known_parameters(holdings, present_);
    for (const Block& block : holdings.part().tensors()) {
      if (block.type() == BlockType::kParameter) blocks_.emplace(block.path(), block);
    }
  }

  void read(const std::filesystem::path& file) {
    const Checkpoint checkpoint(file);
    for (const StoredTensor& stored : checkpoint.tensors()) {
      const std::string& key = stored.key;
      const size_t begin = key.find('/') + 1;
      if (key == generator_key_)
        generator.emplace(at::detail::createCPUGenerator()).set_state(checkpoint.read(stored));
      if (const size_t end = key.find('/', begin); key.starts_with("value/"))
        values[key.substr(end + 1)] =
            decode_value(key.substr(begin, end - begin), checkpoint.read(stored));
      if (!key.starts_with("optimizer/")) continue;
      const auto block = blocks_.find(key.substr(begin, key.rfind('/') - begin));
      if (block != blocks_.end())
        take(block->second, key.substr(key.rfind('/') + 1), checkpoint, stored);
    }
  }

  /// Throws unless the optimizer has the parameters that it had.
  void require_complete(const std::filesystem::path& folder) const {
    if (!generator) fail("pipeline: {} is damaged: it lacks {}.", folder.string(), generator_key_);
    for (const auto& [path, block] : blocks_) {
      const at::TensorImpl* key = held_part_of(block.origin().tensor).unsafeGetTensorImpl();
      const bool was_trained = states.contains(key) && states.at(key).contains("lr");
      if (was_trained == present_.contains(key)) continue;
      fail(
          "pipeline: the optimizer {} {}, and the one that was saved in {} {}. Give it the same "
          "parameters, or read the weights "
          "alone with load_weights. Nothing has changed.",
          was_trained ? "lacks" : "has", path, folder.string(), was_trained ? "had it" : "did not");
    }
  }

  ParameterStates states;
  std::optional<at::Generator> generator;
  SavedValues values;

 private:
  void take(const Block& block, const std::string& name, const Checkpoint& checkpoint,
            const StoredTensor& stored) {
    const at::Tensor parameter = block.origin().tensor;
    at::Tensor& tensor = states[held_part_of(parameter).unsafeGetTensorImpl()][name];
    if (is_scalar_state(name)) return void(tensor = checkpoint.read(stored));
    if (stored.sizes != parameter.sizes())
      fail("pipeline: the saved {} of {} has the sizes [{}], which are not the parameter's.", name,
           block.path(), fmt::join(stored.sizes, ", "));
    const at::Device device = holdings_.home_of(block).value_or(held_part_of(parameter).device());
    tensor = shards_of(parameter) != nullptr
                 ? own_rows(parameter, checkpoint, stored, device)
                 : checkpoint.read(stored).to(device, parameter.scalar_type());
  }

  const Holdings& holdings_;
  ParameterStates present_;
  std::string generator_key_;
  std::map<std::string, Block> blocks_;
};

}  // namespace

void save_training(const Holdings& holdings, Link* link, const std::filesystem::path& folder,
                   const torch::optim::Optimizer& optimizer, const SavedValues& values) {
  const at::NoGradGuard no_grad;
  const RankPlace place(link);
  std::optional<Contribution> own;
  std::optional<PendingSave> pending;
  const auto all = agree(link, "save", [&] {
    own.emplace(holdings, place, optimizer, values);
    if (place.rank() == 0) pending.emplace(folder);
    return Statements{
        {static_cast<uint64_t>(pending ? pending->number() : 0)},
        {own->digest, Statement::Among::kWorker,
         "the sharded parameters for which the optimizer has a state"},
        {c10::get_hash(kind_of(optimizer)), Statement::Among::kAll, "the kind of optimizer"}};
  });
  const auto save = static_cast<int64_t>(all[0][0]);
  const std::array files{weights_file(folder, save, place.rank()),
                         state_file(folder, save, place.rank())};
  try {
    on_all_ranks(link, "save", [&] {
      for (const std::exception_ptr& error : {write_gathered(files[0], own->weights, link),
                                              write_gathered(files[1], own->state, link)}) {
        if (error) std::rethrow_exception(error);
      }
    });
  } catch (const LinkError&) {
    throw;  // The first rank may have heard from all, and be about to commit these files.
  } catch (const std::exception&) {
    std::error_code ignored;
    for (const std::filesystem::path& file : files) std::filesystem::remove(file, ignored);
    throw;
  }
  on_all_ranks(link, "save", [&] {
    if (pending)
      pending->commit(
          {save, place.workers * place.replicas, place.replicas, std::string(kind_of(optimizer))});
    pending.reset();
  });
}

SavedValues load_training(const Holdings& holdings, Link* link, const std::filesystem::path& folder,
                          torch::optim::Optimizer& optimizer) {
  const at::NoGradGuard no_grad;
  const RankPlace place(link);
  std::optional<Loading> weights;
  std::optional<StateReader> state;
  std::function<void()> restore_optimizer;
  bool has_own_generator = false;
  const auto all = agree(link, "load", [&] {
    const FolderLock lock(folder, FolderLock::Mode::kShared);
    const std::optional<Manifest> manifest = read_manifest(folder);
    if (!manifest)
      fail("pipeline: {} holds no checkpoint. Ask bg::has_checkpoint before loading.",
           folder.string());
    if (manifest->optimizer != kind_of(optimizer)) {
      fail(
          "pipeline: {} was saved with the optimizer {}, and this one is {}. Use the same, or read "
          "the weights alone with load_weights.",
          folder.string(), manifest->optimizer, kind_of(optimizer));
    }
    weights.emplace(holdings.part(), folder, LoadOptions{.device = holdings.only_home()});
    const int workers = manifest->ranks / manifest->replicas;
    has_own_generator = manifest->replicas == place.replicas;
    state.emplace(holdings, optimizer,
                  (has_own_generator ? place.replica : 0) * workers + place.worker % workers);
    for (int rank = 0; rank < manifest->ranks; ++rank)
      state->read(state_file(folder, manifest->save, rank));
    state->require_complete(folder);
    restore_optimizer = prepare_to_restore(optimizer, state->states);
    return Statements{{next_draw_of(copy_of_generator())},
                      {static_cast<uint64_t>(manifest->save), Statement::Among::kAll,
                       "which save the folder holds"}};
  });
  // Replicas that the program has given different seeds must not begin to draw the same batches.
  if (!has_own_generator && all[place.rank()][0] != all[place.worker][0])
    state->generator->set_current_seed(
        c10::twang_mix64(next_draw_of(*state->generator) + place.replica));
  on_all_ranks(link, "load", [&] {
    std::move(*weights).apply();
    restore_optimizer();
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state->generator->get_state());
  });
  return std::move(state->values);
}

}  // namespace blockgraph::detail
