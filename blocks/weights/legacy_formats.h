#pragma once

// The two formats that torch.save wrote before PyTorch 1.6. Neither has a checksum.

#include "blockgraph/blocks/weights/pickled_tensor.h"

namespace blockgraph::detail {

/// Opens a file of five pickles in a row: a magic number, a version, facts about the machine, the
/// saved object and the keys of its storages. Each storage follows as a count and its elements.
PickledFile open_legacy_stream(const File& file);

/// Opens a tar archive with the members "storages", "tensors" and "pickle".
PickledFile open_legacy_tar(const File& file);

}  // namespace blockgraph::detail
