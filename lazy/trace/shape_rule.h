#pragma once

// Programs may include the header under this path too.
#include "blockgraph/lazy/shapes/shape_rule.h"
