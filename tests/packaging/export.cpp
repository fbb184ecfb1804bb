// The smallest program that needs the installed blockgraph-onnx.

#include <blockgraph/blockgraph.h>
#include <blockgraph/onnx.h>
#include <torch/nn/modules/linear.h>

int main() {  // NOLINT(bugprone-exception-escape)
  torch::nn::Linear model(4, 2);
  model->eval();
  const blockgraph::Dim batch("batch", 1, 8);
  blockgraph::export_onnx(blockgraph::wrap(model).trace(blockgraph::lazy_tensor({batch, 4})),
                          "model.onnx");
}
