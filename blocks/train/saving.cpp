#include "blockgraph/blocks/train/saving.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/hash.h>

#include <numeric>

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/train/saved_values.h"
#include "blockgraph/blocks/train/scheduler_state.h"
#include "blockgraph/blocks/train/state_tensors.h"
#include "blockgraph/blocks/weights/loading.h"
#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Entry = StateTensors::Entry;

/// Where a rank is among the others.
struct RankPlace {
  explicit RankPlace(const Ranks* ranks) {
    if (ranks == nullptr) return;
    worker = ranks->worker();
    workers = ranks->workers();
    replica = ranks->replica();
    replicas = ranks->replicas();
  }
  int rank() const { return replica * workers + worker; }

  int worker = 0, workers = 1, replica = 0, replicas = 1;
};

bool is_scalar_state(std::string_view name) { return name == "lr" || name == "step"; }

uint64_t next_draw_of(const at::Generator& generator) { return draw_number(clone_of(generator)); }

/// Returns the default generators of the CPU and of this rank's device, by the start of their keys.
std::map<std::string, at::Generator> generators_of(const Holdings& holdings) {
  std::map<std::string, at::Generator> generators{
      {"random/", at::detail::getDefaultCPUGenerator()}};
  for (const Block& block : holdings.part().tensors()) {
    const at::Device device =
        holdings.home_of(block).value_or(held_part_of(block.origin().tensor).device());
    if (device.is_cpu()) continue;
    generators.emplace(fmt::format("random_{}/", c10::DeviceTypeName(device.type(), true)),
                       at::globalContext().defaultGenerator(device));
    break;
  }
  return generators;
}

/// Returns a manifest that says what `state` consists of.
Manifest manifest_of(const TrainingState& state, const RankPlace& place) {
  Manifest manifest{.ranks = place.workers * place.replicas, .replicas = place.replicas};
  for (const OptimizerRef& each : state.optimizers)
    manifest.optimizers.emplace_back(kind_of(*each.optimizer));
  for (const SchedulerRef& each : state.schedulers) manifest.schedulers.emplace_back(kind_of(each));
  for (const auto& [name, tensors] : state.copies) manifest.copies.push_back(name);
  return manifest;
}

/// What one rank contributes to a save.
class Contribution {
 public:
  Contribution(const Holdings& holdings, const BufferMembers& members, const RankPlace& place,
               const TrainingState& given)
      : holdings_(holdings), place_(place) {
    for (const auto& [block, tensor] : weights_to_save(holdings.part(), nullptr)) {
      require_held_data(tensor, block.path());
      add(weights, block.path(), held_part_of(tensor), {"", tensor, block});
    }
    if (!given.schedulers.empty() && given.optimizers.empty())
      fail(
          "pipeline: a scheduler goes on from its optimizer's learning rate. Save that optimizer "
          "too, or keep the rate and the step among the values.");
    const StateTensors tensors(holdings, given, place.worker);
    for (const Entry& copy : tensors.copies) {
      add(state, copy.key, copy.tensor, copy);
      if (place.replicas > 1 && !copy.sharded().defined())
        copies = c10::get_hash(copies, digest_of_values(copy.tensor));
    }
    for (const auto& [path, tensor] : members.others())
      state.push_back({fmt::format("member/{}/{}", place.rank(), path), tensor});
    for (const auto& [entries, states] : tensors.optimizers) {
      for (const Entry& entry : entries) {
        for (const auto& [name, tensor] : states.at(entry.tensor.unsafeGetTensorImpl()))
          add(state, entry.key + name, tensor, entry, is_scalar_state(name));
        if (entry.parameter) continue;
        add(state, fmt::format("{}{}", entry.key, kOwnValue), entry.tensor, entry);
        unregistered = c10::get_hash(unregistered, digest_of_values(entry.tensor));
      }
    }
    for (size_t k = 0; k < given.schedulers.size(); ++k) {
      for (const auto& [name, value] : state_of(given.schedulers[k])) {
        schedulers = c10::get_hash(schedulers, value);
        if (place.rank() == 0)
          state.push_back(
              {fmt::format("scheduler/{}/{}", k, name), at::scalar_tensor(value, at::kDouble)});
      }
    }
    for (const auto& [prefix, generator] : generators_of(holdings))
      state.push_back({prefix + std::to_string(place.rank()), state_of(generator)});
  }

  std::vector<SavedEntry> weights, state;
  /// These are digests of the sharded entries, of the whole copies, of the unregistered tensors and
  /// of the schedulers.
  uint64_t sharded = 0, copies = 0, unregistered = 0, schedulers = 0;

 private:
  /// Adds a tensor that belongs to `owner`, if it is this rank's to save.
  void add(std::vector<SavedEntry>& entries, std::string key, const at::Tensor& tensor,
           const Entry& owner, bool is_scalar = false) {
    if (owner.parameter && !holdings_.is_first_holder(*owner.parameter)) return;
    const at::Tensor whole = is_scalar ? at::Tensor() : owner.sharded();
    if (whole.defined()) sharded = c10::get_hash(sharded, key, tensor.scalar_type());
    if (whole.defined() || place_.replica == 0)
      entries.push_back(
          {std::move(key), tensor, whole.defined() ? std::optional(whole.size(0)) : std::nullopt});
  }

  const Holdings& holdings_;
  RankPlace place_;
};

/// What one rank needs of the state files.
class StateReader {
 public:
  StateReader(const Holdings& holdings, const TrainingState& state, const RankPlace& place,
              const Manifest& manifest, std::filesystem::path folder)
      : holdings_(holdings),
        state_(state),
        folder_(std::move(folder)),
        tensors_(holdings, state, place.worker),
        states_(state.optimizers.size()),
        schedulers_(state.schedulers.size()) {
    for (const Block& block : holdings.part().tensors()) paths_.insert(block.path());
    for (const Entry& copy : tensors_.copies) copies_.emplace(copy.key, &copy);
    for (size_t k = 0; k < tensors_.optimizers.size(); ++k) {
      for (const Entry& entry : tensors_.optimizers[k].entries)
        trained_.emplace(entry.key, std::pair(k, &entry));
    }
    const int workers = manifest.ranks / manifest.replicas;
    const bool has_own_replica = manifest.replicas == place.replicas;
    const int first = has_own_replica ? place.replica * workers : 0;
    predecessor_ = first + place.worker % workers;
    has_own_workers_ = workers == place.workers;
    worker_ = place.worker;
    std::vector<int> predecessors(has_own_replica ? workers : manifest.ranks);
    std::iota(predecessors.begin(), predecessors.end(), first);
    if (has_own_replica && has_own_workers_) predecessors = {predecessor_};

    ValuesOfRanks of_ranks;
    for (int rank = 0; rank < manifest.ranks; ++rank) {
      const Checkpoint file(state_file(folder_, manifest.save, rank));
      const bool has_values = rank == 0 || std::ranges::binary_search(predecessors, rank);
      for (const StoredTensor& stored : file.tensors()) {
        if (has_values) of_ranks.read(rank, file, stored);
        read(file, stored);
      }
    }
    values = of_ranks.in_place_of(predecessors);
    plan_restoring();
  }

  /// Gives the optimizers, the schedulers, the copies and the generators what was read.
  void apply() const {
    for (const auto& [target, data] : loads_) target.detach().copy_(data);
    for (const std::function<void()>& restore : restores_) restore();
    for (const auto& [usual, loaded] : generators) set_state(usual, state_of(loaded));
  }

  /// Each default generator with a copy in its saved state, the CPU's first.
  GeneratorCopies generators;
  SavedValues values;
  /// The members that forward had given another type than their buffers', by the buffers' paths.
  std::map<std::string, at::Tensor> members;

 private:
  void read(const Checkpoint& file, const StoredTensor& stored) {
    const std::string& key = stored.key;
    const std::string prefix = key.substr(0, key.rfind('/') + 1);
    const std::string name = key.substr(prefix.size());
    const std::string owner = prefix.substr(prefix.find('/') + 1);
    if (key.starts_with("random")) {
      if (name == std::to_string(predecessor_)) generator_states_[prefix] = file.read(stored);
    } else if (key.starts_with("member/")) {
      const std::string own = fmt::format("member/{}/", predecessor_);
      if (key.starts_with(own)) members[key.substr(own.size())] = file.read(stored);
    } else if (key.starts_with("scheduler/")) {
      for (size_t k = 0; k < schedulers_.size(); ++k) {
        if (owner == fmt::format("{}/", k)) schedulers_[k][name] = file.read(stored).item<double>();
      }
    } else if (const auto copy = copies_.find(key); copy != copies_.end()) {
      loads_.emplace_back(copy->second->tensor, read_like(*copy->second, name, file, stored));
      copies_.erase(copy);
    } else if (key.starts_with("unregistered") && !has_own_workers_) {
      fail(
          "pipeline: {} holds tensors that no module registers, and so loads only with as many "
          "ranks in a replica as it was saved with. Register them in the model, or list master "
          "weights among the copies of the bg::TrainingState.",
          folder_.string());
    } else if (const auto found = trained_.find(prefix); found != trained_.end()) {
      const auto [k, entry] = found->second;
      at::Tensor tensor =
          is_scalar_state(name) ? file.read(stored) : read_like(*entry, name, file, stored);
      if (name == kOwnValue) return void(loads_.emplace_back(entry->tensor, std::move(tensor)));
      states_[k][entry->tensor.unsafeGetTensorImpl()][name] = std::move(tensor);
    } else if (key.starts_with("optimizer") && paths_.contains(owner.substr(0, owner.size() - 1))) {
      refuse_parameter(owner.substr(0, owner.size() - 1), /*was_trained=*/true);
    } else if (key.starts_with("unregistered") && owner.starts_with(fmt::format("{}/", worker_))) {
      refuse_parameter("an unregistered tensor", /*was_trained=*/true);
    }
  }

  /// Reads a tensor with the sizes of `owner`, in its dtype and for its device.
  at::Tensor read_like(const Entry& owner, std::string_view name, const Checkpoint& file,
                       const StoredTensor& stored) const {
    const at::Tensor whole = owner.sharded();
    if (stored.sizes != (whole.defined() ? whole : owner.tensor).sizes())
      fail("pipeline: the saved {} of {} has the sizes [{}], which are not that tensor's.", name,
           owner.name(), fmt::join(stored.sizes, ", "));
    const bool is_parameter =
        owner.parameter && held_part_of(owner.parameter->origin().tensor).is_same(owner.tensor);
    const at::Device device = (is_parameter ? holdings_.home_of(*owner.parameter) : std::nullopt)
                                  .value_or(owner.tensor.device());
    return whole.defined() ? read_own_rows(whole, file, stored, device, owner.tensor.scalar_type())
                           : file.read(stored).to(device, owner.tensor.scalar_type());
  }

  [[noreturn]] void refuse_parameter(std::string_view name, bool was_trained) const {
    fail(
        "pipeline: the optimizer {} {}, and the one that was saved in {} {}. Give it the same "
        "parameters, or read the weights alone with load_weights. Nothing has changed.",
        was_trained ? "lacks" : "has", name, folder_.string(), was_trained ? "had it" : "did not");
  }

  /// Throws unless all that is needed has been read.
  void plan_restoring() {
    const auto refuse_lack = [&](std::string_view key) {
      fail("pipeline: {} lacks {}. Nothing has changed.", folder_.string(), key);
    };
    if (!copies_.empty()) refuse_lack(copies_.begin()->first);
    if (!generator_states_.contains("random/")) refuse_lack(fmt::format("random/{}", predecessor_));
    for (const auto& [prefix, usual] : generators_of(holdings_)) {
      if (const auto saved = generator_states_.find(prefix); saved != generator_states_.end())
        generators.emplace_back(usual, clone_of(usual)).second.set_state(saved->second);
    }
    // The optimizers come last, since a scheduler may change their rates as it is restored.
    for (size_t k = 0; k < schedulers_.size(); ++k)
      restores_.push_back(prepare_to_restore(state_.schedulers[k], schedulers_[k]));
    for (size_t k = 0; k < states_.size(); ++k) {
      std::unordered_map<const at::TensorImpl*, std::string> names;
      for (const Entry& entry : tensors_.optimizers[k].entries) {
        const auto saved = states_[k].find(entry.tensor.unsafeGetTensorImpl());
        if (saved == states_[k].end()) refuse_parameter(entry.name(), /*was_trained=*/false);
        if (!saved->second.contains("lr")) refuse_lack(entry.key + "lr");
        const auto is_loaded = [&](const auto& load) { return load.first.is_same(entry.tensor); };
        if (!entry.parameter && std::ranges::none_of(loads_, is_loaded))
          refuse_lack(fmt::format("{}{}", entry.key, kOwnValue));
        names[saved->first] = entry.name();
      }
      restores_.push_back(prepare_to_restore(
          *state_.optimizers[k].optimizer, states_[k],
          [&](const at::Tensor& tensor) { return names[tensor.unsafeGetTensorImpl()]; }));
    }
  }

  const Holdings& holdings_;
  const TrainingState& state_;
  std::filesystem::path folder_;
  StateTensors tensors_;
  /// The rank whose generators this one takes, and this one's worker.
  int predecessor_ = 0, worker_ = 0;
  bool has_own_workers_ = false;
  std::unordered_set<std::string> paths_;
  /// The copies that are still to be read, and each optimizer's tensors, by their keys.
  std::map<std::string, const Entry*> copies_;
  std::map<std::string, std::pair<size_t, const Entry*>> trained_;

  std::vector<ParameterStates> states_;
  std::vector<SchedulerState> schedulers_;
  std::map<std::string, at::Tensor> generator_states_;
  std::vector<std::pair<at::Tensor, at::Tensor>> loads_;
  std::vector<std::function<void()>> restores_;
};

void require_same_state(const Manifest& saved, const Manifest& given,
                        const std::filesystem::path& folder) {
  for (const auto& [what, member] :
       {std::pair("optimizers", &Manifest::optimizers),
        std::pair("schedulers", &Manifest::schedulers), std::pair("copies", &Manifest::copies)}) {
    if (saved.*member == given.*member) continue;
    fail(
        "pipeline: {} was saved with the {} [{}], and this call has [{}]. Pass the same, or read "
        "the weights alone with load_weights.",
        folder.string(), what, fmt::join(saved.*member, ", "), fmt::join(given.*member, ", "));
  }
}

/// Returns what this rank loads. Other stages' tensors that training leaves alone stay in step too,
/// since every rank's forward may read their values.
Part part_to_load(const Holdings& holdings) {
  std::vector<Block> others = holdings.held_elsewhere();
  std::erase_if(others, [](const Block& block) {
    return block.origin().tensor.requires_grad() || is_lazy(block.origin().tensor);
  });
  return PartAccess::with(holdings.part(), others);
}

}  // namespace

void save_training(const Holdings& holdings, const BufferMembers& members, Ranks* ranks,
                   const std::filesystem::path& folder, const TrainingState& state,
                   const SavedValues& values) {
  const at::NoGradGuard no_grad;
  const RankPlace place(ranks);
  Manifest manifest = manifest_of(state, place);
  std::optional<Contribution> own;
  std::vector<SavedEntry> own_values;
  std::optional<PendingSave> pending;
  // The number of the save and the digest of the values come first, since they are read from here.
  const auto all = agree(ranks, "save", [&] {
    using enum Statement::Among;
    own.emplace(holdings, members, place, state);
    own_values = encode_values(values);
    uint64_t digest = 0;
    for (const SavedEntry& value : own_values)
      digest = c10::get_hash(digest, value.key, digest_of_values(value.tensor));
    if (place.rank() == 0) pending.emplace(folder);
    return Statements{
        {static_cast<uint64_t>(pending ? pending->number() : 0)},
        {digest},
        {c10::get_hash(manifest.optimizers, manifest.schedulers, manifest.copies), kAll,
         "the kinds of optimizer, the schedulers or the names of the copies"},
        {own->sharded, kWorker, "the sharded parameters that have a copy or an optimizer's state"},
        {own->copies, kWorker,
         "the values of the copies. Make those after prepare, which gives all replicas the same "
         "weights"},
        {own->schedulers, kAll, "the state of a scheduler"},
        {own->unregistered, kWorker,
         "the values of an optimizer's tensors that are not among pipeline.parameters(). If those "
         "are master weights, list them among the copies of a bg::TrainingState"}};
  });
  manifest.save = static_cast<int64_t>(all[0][0]);
  if (place.rank() == 0 || all[place.rank()][1] != all[0][1])
    std::ranges::move(own_values, std::back_inserter(own->state));
  const std::array files{weights_file(folder, manifest.save, place.rank()),
                         state_file(folder, manifest.save, place.rank())};
  try {
    on_all_ranks(ranks, "save", [&] {
      for (const std::exception_ptr& error : {write_gathered(files[0], own->weights, ranks),
                                              write_gathered(files[1], own->state, ranks)}) {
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
  on_all_ranks(ranks, "save", [&] {
    if (pending) pending->commit(manifest);
    pending.reset();
  });
}

SavedValues load_training(const Holdings& holdings, const BufferMembers& members, Ranks* ranks,
                          const std::filesystem::path& folder, const TrainingState& state) {
  const at::NoGradGuard no_grad;
  const RankPlace place(ranks);
  std::optional<Loading> weights;
  std::optional<StateReader> reader;
  bool has_own_replica = false;
  const auto all = agree(ranks, "load", [&] {
    const FolderLock lock(folder, FolderLock::Mode::kShared);
    const std::optional<Manifest> manifest = read_manifest(folder);
    if (!manifest)
      fail("pipeline: {} holds no checkpoint. Ask bg::has_checkpoint before loading.",
           folder.string());
    require_same_state(*manifest, manifest_of(state, place), folder);
    weights.emplace(part_to_load(holdings), folder, LoadOptions{.device = holdings.only_home()});
    reader.emplace(holdings, state, place, *manifest, folder);
    members.require_same_sizes(reader->members);
    has_own_replica = manifest->replicas == place.replicas;
    return Statements{{next_draw_of(at::detail::getDefaultCPUGenerator())},
                      {static_cast<uint64_t>(manifest->save), Statement::Among::kAll,
                       "which save the folder holds"}};
  });
  // Replicas that the program has given different seeds must not begin to draw the same batches.
  if (!has_own_replica && all[place.rank()][0] != all[place.worker][0]) {
    const uint64_t seed = next_draw_of(reader->generators.front().second) + place.replica;
    for (auto& [usual, loaded] : reader->generators)
      loaded.set_current_seed(c10::twang_mix64(seed));
  }
  on_all_ranks(ranks, "load", [&] {
    std::move(*weights).apply();
    reader->apply();
    members.restore_others(reader->members);
    holdings.drop_stale(
        [](const at::Tensor& tensor) { return tensor.requires_grad() || is_lazy(tensor); });
  });
  return std::move(reader->values);
}

}  // namespace blockgraph::detail
