#include "blockgraph/lazy/distributed/agreement.h"

#include <sstream>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns the lowest rank among those with which `rank` has to agree.
size_t first_among(const Ranks& ranks, size_t rank, Statement::Among among) {
  const size_t worker = rank % ranks.workers();
  switch (among) {
    case Statement::Among::kAll:
      return 0;
    case Statement::Among::kReplica:
      return rank - worker;
    case Statement::Among::kWorker:
      return worker;
    default:
      return rank;
  }
}

}  // namespace

std::vector<std::vector<uint64_t>> agree(Ranks* ranks, std::string_view call,
                                         c10::function_ref<Statements()> work) {
  Statements statements;
  try {
    statements = work();
  } catch (const LinkError&) {
    throw;
  } catch (const std::exception& error) {
    if (ranks != nullptr) ranks->gather("!" + message_of(error));
    throw;
  }
  std::vector<uint64_t> own;
  for (const Statement& statement : statements) own.push_back(statement.value);
  if (ranks == nullptr) return {own};

  const std::vector<std::string> texts =
      ranks->gather(fmt::format("{} {}", call, fmt::join(own, " ")));
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].starts_with('!')) fail("{} (on rank {})", texts[rank].substr(1), rank);
  }
  std::vector<std::vector<uint64_t>> values(texts.size(), own);
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    const auto refuse = [&](size_t other, std::string_view topic) {
      fail(
          "pipeline: rank {} and rank {} disagree on {}. Give every rank the same model, config, "
          "options, seeds and calls.",
          rank, other, topic);
    };
    std::istringstream words(texts[rank]);
    words.imbue(std::locale::classic());
    std::string word;
    words >> word;
    if (!texts[0].starts_with(word + ' '))
      refuse(0,
             fmt::format("whether this is {} or {}", word, texts[0].substr(0, texts[0].find(' '))));
    for (uint64_t& value : values[rank]) words >> value;
    for (size_t c = 0; c < statements.size() && word == call; ++c) {
      const size_t first = first_among(*ranks, rank, statements[c].among);
      if (values[rank][c] != values[first][c]) refuse(first, statements[c].topic);
    }
  }
  return values;
}

void on_all_ranks(Ranks* ranks, std::string_view call, c10::function_ref<void()> work) {
  agree(ranks, call, [&] {
    work();
    return Statements();
  });
}

}  // namespace blockgraph::detail
