#include "blockgraph/blocks/train/shard_writer.h"

#include <c10/util/accumulate.h>

#include "blockgraph/blocks/weights/safetensors_format.h"
#include "blockgraph/lazy/distributed/gathered_weights.h"

namespace blockgraph::detail {
namespace {

StoredTensor whole_type_of(const SavedEntry& entry) {
  StoredTensor stored{entry.key, entry.tensor.scalar_type(), entry.tensor.sizes().vec()};
  if (entry.rows) stored.sizes[0] = *entry.rows;
  stored.bytes = c10::multiply_integers(stored.sizes) * entry.tensor.element_size();
  return stored;
}

/// Gathers `round[r]` for each replica r, and returns the whole of this replica's entry.
at::Tensor gather_round(Ranks& ranks, std::span<const SavedEntry* const> round) {
  at::Tensor own;
  for (int replica = 0; const SavedEntry* entry : round) {
    const bool is_own = replica++ == ranks.replica();
    if (entry == nullptr) continue;
    ranks.connection().attempt(std::nullopt, [&] {
      const at::Tensor whole = gather_whole(ranks.peers(), entry->tensor, *entry->rows);
      if (is_own) own = whole.cpu();
    });
  }
  return own;
}

}  // namespace

std::exception_ptr write_gathered(const std::filesystem::path& path,
                                  std::vector<SavedEntry> entries, Ranks* ranks) {
  // The format allows no padding, so only this order aligns every tensor for readers that map it.
  std::ranges::stable_sort(entries, std::greater{},
                           [](const SavedEntry& entry) { return entry.tensor.element_size(); });
  const size_t replicas = ranks != nullptr ? ranks->replicas() : 1;
  const size_t own = ranks != nullptr ? ranks->replica() : 0;
  // In each round every replica gets at most one tensor, and the one with the fewest bytes gets the
  // next.
  std::vector<std::vector<const SavedEntry*>> rounds;
  std::vector<std::pair<int64_t, size_t>> bytes_and_turns(replicas);
  std::vector<const SavedEntry*> written;
  for (const SavedEntry& entry : entries) {
    const size_t writer =
        entry.rows ? std::ranges::min_element(bytes_and_turns) - bytes_and_turns.begin() : own;
    if (writer == own) written.push_back(&entry);
    if (!entry.rows) continue;
    auto& [bytes, turns] = bytes_and_turns[writer];
    if (turns == rounds.size()) rounds.emplace_back(replicas);
    rounds[turns++][writer] = &entry;
    bytes += whole_type_of(entry).bytes;
  }

  std::exception_ptr error;
  const auto attempt = [&](c10::function_ref<void()> action) {
    try {
      if (!error) action();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
  };
  std::optional<File> file;
  attempt([&] {
    std::vector<StoredTensor> header;
    for (const SavedEntry* entry : written)
      safetensors::check_storable(header.emplace_back(whole_type_of(*entry)), path);
    file.emplace(safetensors::kFormatName, path, File::Mode::kCreate)
        .append(safetensors::encode_header(header));
  });
  auto round = rounds.begin();
  for (const SavedEntry* entry : written) {
    const at::Tensor whole = entry->rows ? gather_round(*ranks, *round++) : entry->tensor;
    attempt([&] {
      const at::Tensor plain =
          whole.detach().to_dense().cpu().contiguous().resolve_conj().resolve_neg();
      file->append(plain.const_data_ptr(), static_cast<int64_t>(plain.nbytes()));
    });
  }
  for (; round != rounds.end(); ++round) gather_round(*ranks, *round);
  attempt([&] { file->sync(); });
  return error;
}

}  // namespace blockgraph::detail
