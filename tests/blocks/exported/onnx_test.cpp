#include "blocks/exported/files.h"
#include "support/onnx_files.h"

#include <torch/csrc/jit/serialization/import.h>

namespace {

TEST(OnnxFromPython, AnExportedProgramKeepsItsRanges) {
  for (const char* name : {"conv_eval", "language"}) {
    const auto model = support::exported::load(name);
    const support::OnnxFile file(bg::wrap(model).trace(model->lazy_inputs()),
                                 {.input_names = model->input_names(), .samples = 8});
    EXPECT_THAT(file.inputs()[0], testing::AnyOf("image[image_0, 3, 6, 6]", "ids[ids_0, ids_1]"));
    const support::exported::Expected expected(name);
    for (const int call : {0, 1})
      EXPECT_TRUE(support::close_to(expected.list(call, "output"), file(expected.inputs(call))));
  }
  const auto training = support::exported::load("conv_train");
  EXPECT_TRUE(support::refuses(
      [&] { const support::OnnxFile file(bg::wrap(training).trace(training->sample_inputs())); },
      {"train mode"}));
}

TEST(OnnxFromPython, ATracedModuleGetsNamedDimensions) {
  const auto net = bg::wrap(torch::jit::load(support::exported::file("traced.pt")));
  const Tensor ids =
      bg::lazy_tensor({bg::Dim("batch", 1, 3), bg::Dim("length", 1, 12)}, torch::kLong);
  const support::OnnxFile file(net.trace(ids), {.samples = 8});
  const support::exported::Expected expected("traced");
  for (const int call : {0, 1, 2})
    EXPECT_TRUE(support::close_to(expected.list(call, "output"), file(expected.inputs(call))));
}

}  // namespace
