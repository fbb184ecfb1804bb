#pragma once

#include <span>

#include "blockgraph/blocks/gathered.h"
#include "blockgraph/blocks/invocation.h"
#include "blockgraph/blocks/part.h"
#include "blockgraph/blocks/training_state.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/lazy/pipeline/timeline.h"

// The part of a pipeline that does not depend on the types of its function.
namespace blockgraph::detail {

/// One call of a pipeline, with its C++ types erased.
struct PipelineCall {
  enum class Kind : uint8_t { kPrepare, kStep, kForward };

  Kind kind;
  /// Whether the function returns a `Loss`.
  bool returns_loss;
  /// The call on the whole batch.
  Invocation whole;
  /// For each argument that is a std::vector, its length.
  std::vector<std::optional<size_t>> lengths;
  /// Returns the call with only the items from `begin` up to `end` in each list that is `cut`.
  std::function<Invocation(const std::vector<bool>& cut, size_t begin, size_t end)> with_items;
};

template <class T>
inline constexpr bool kIsList = false;
template <class T>
inline constexpr bool kIsList<std::vector<T>> = true;

/// Erases the types of a call. `function` and `arguments` must outlive the result.
template <class Result, class... Args>
PipelineCall make_pipeline_call(PipelineCall::Kind kind, bool returns_loss,
                                const std::function<Result(Args&...)>* function,
                                std::tuple<Args...>& arguments) {
  PipelineCall call{
      kind, returns_loss, make_invocation<Result, Args...>(function, arguments), {}, {}};
  const auto note_length = [&]<class T>(const T& argument) {
    auto& length = call.lengths.emplace_back();
    if constexpr (kIsList<T>) length = argument.size();
  };
  std::apply([&](const auto&... each) { (note_length(each), ...); }, arguments);
  if constexpr ((kIsList<Args> || ...)) {
    call.with_items = [function, &arguments](const std::vector<bool>& cut, size_t begin,
                                             size_t end) {
      const auto part = std::make_shared<std::tuple<Args...>>(arguments);
      auto is_cut = cut.begin();
      const auto keep_items = [&]<class T>(T& argument) {
        if constexpr (kIsList<T>) {
          if (*is_cut) argument = T(argument.begin() + begin, argument.begin() + end);
        }
        ++is_cut;
      };
      std::apply([&](auto&... each) { (keep_items(each), ...); }, *part);
      Invocation shorter = make_invocation<Result, Args...>(function, *part);
      shorter.run = [part, run = std::move(shorter.run)](std::vector<at::Tensor> tensors) {
        return run(std::move(tensors));
      };
      return shorter;
    };
  }
  return call;
}

/// Implements the methods of `Pipeline` that have the same names, while `run` implements `prepare`,
/// `step` and `forward`. A null `subset` stands for all parameters.
class BLOCKGRAPH_API PipelineRunner {
 public:
  PipelineRunner(const Block& root, PipelineOptions options);
  PipelineRunner(const PipelineRunner&) = delete;
  PipelineRunner& operator=(const PipelineRunner&) = delete;
  ~PipelineRunner();

  Outcome run(const PipelineCall& call);
  Part part() const;
  torch::OrderedDict<std::string, at::Tensor> named_parameters() const;
  Timeline timeline() const;
  std::map<std::string, at::Tensor> metrics() const;
  double clip_grad_norm(double max_norm, const std::vector<at::Tensor>* subset);
  bool has_finite_gradients();
  double loss_scale() const;
  Gathered gather(const std::function<bool(const Block&)>& filter);
  void save(const std::filesystem::path& folder, const TrainingState& state,
            const SavedValues& values);
  SavedValues load(const std::filesystem::path& folder, const TrainingState& state);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace blockgraph::detail
