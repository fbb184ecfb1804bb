#pragma once

// Programs may include the header under this path too.
#include "blockgraph/lazy/tensor/lazy_tensor.h"
