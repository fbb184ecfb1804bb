#include "blockgraph/blocks/draw_backward.h"

#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/draw/backward/backward_picture.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

void draw_backward_of(const Leaves& outputs, const std::filesystem::path& file,
                      const BackwardOptions& options) {
  constexpr int kShortest = 4;
  if (options.max_text < kShortest)
    fail("draw_backward: max_text is {}, and must be at least {}.", options.max_text, kShortest);
  if (outputs.tensors.empty()) fail("draw_backward: there is no defined tensor to draw.");
  BackwardPicture picture{.names = options.names,
                          .saved = options.saved,
                          .attributes = options.attributes,
                          .max_text = static_cast<size_t>(options.max_text)};
  for (size_t i = 0; i < outputs.tensors.size(); ++i)
    picture.outputs.emplace_back(outputs.names[i], outputs.tensors[i]);
  for (const Block& block : options.model ? Part(*options.model).tensors() : std::vector<Block>()) {
    const at::Tensor tensor = block.origin().tensor;
    if (!tensor.defined()) continue;
    picture.names.emplace_back(block.path(), tensor);
    if (block.type() == BlockType::kParameter) picture.parameters.push_back(picture.names.back());
  }
  write_backward_picture(picture, file);
}

}  // namespace blockgraph::detail
