#pragma once

#include <torch/torch.h>

#include <sstream>
#include <string>
#include <vector>

/// The token ids in a text such as "101 7592 102", as a vector.
inline torch::Tensor token_ids(const std::string& text) {
  std::istringstream stream(text);
  std::vector<int64_t> ids;
  for (int64_t id = 0; stream >> id;) ids.push_back(id);
  if (ids.empty() || !stream.eof())
    throw std::invalid_argument('"' + text +
                                "\" is no list of token ids, such as \"101 7592 102\".");
  return torch::tensor(ids);
}
