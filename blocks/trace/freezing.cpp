#include "blockgraph/blocks/trace/freezing.h"

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

class Origin final : public GraphOrigin {
 public:
  Origin(const Block& root, const TraceFamily& family)
      : module_(root.origin().module),
        tree_(Tree::share(root)),
        trace_(family.shared_largest()),
        named_(family.shared_dims()),
        kept_(family.named().captures() ? nullptr : family.shared_dims()) {}

  void require_steady(const Freezing& freezing) const override {
    // Without the model there is no eager call from which the graph could differ.
    const std::shared_ptr<torch::nn::Module> module = module_.lock();
    if (!module || trace_->recording().data().refusal) return;
    const std::shared_ptr<const NamedDims> named = named_.lock();
    if (!named) {
      fail(
          "{}: this graph is of a function that captures variables, and its trace has been "
          "destroyed, so forward cannot run again to confirm it. Keep the trace until this call "
          "has returned.",
          freezing.operation);
    }
    const std::shared_ptr<Tree> tree = tree_.lock();
    TraceFamily(Tree::root_of(tree ? tree : std::make_shared<Tree>(module)), named, trace_, {})
        .require_steady(freezing);
  }

 private:
  std::weak_ptr<torch::nn::Module> module_;
  std::weak_ptr<Tree> tree_;
  std::shared_ptr<const Trace> trace_;
  std::weak_ptr<const NamedDims> named_;
  std::shared_ptr<const NamedDims> kept_;
};

}  // namespace

Graph with_origin(const Block& root, const TraceFamily& family) {
  GraphData data = family.largest().recording().data();
  data.origins = {std::make_shared<Origin>(root, family)};
  return GraphAccess::make(std::move(data));
}

}  // namespace blockgraph::detail
