// Prints the sentence embeddings of the public all-MiniLM-L6-v2, one a line.
// usage: embed FOLDER "TOKEN IDS"...

#include <blockgraph/blockgraph.h>

#include <iomanip>
#include <iostream>

#include "models/bert.h"
#include "token_ids.h"

namespace bg = blockgraph;

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: embed FOLDER \"TOKEN IDS\"...");
  const auto model = bg::defer([] { return models::Bert(); });
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  fast.load_weights(argv[1],
                    {.map_key = [](const std::string& key) -> std::optional<bg::KeyMapping> {
                      if (key.starts_with("pooler.") || key.ends_with("position_ids"))
                        return std::nullopt;
                      return bg::KeyMapping{key};
                    }});

  std::vector<torch::Tensor> sentences;
  for (int i = 2; i < argc; ++i) sentences.push_back(token_ids(argv[i]));
  const torch::Tensor embeddings = fast(torch::pad_sequence(sentences, /*batch_first=*/true));
  for (const torch::Tensor& embedding : embeddings.unbind())
    std::cout << std::setprecision(8)
              << c10::Join(" ", at::ArrayRef(embedding.data_ptr<float>(), embedding.numel()))
              << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
