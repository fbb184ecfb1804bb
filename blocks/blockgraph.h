#pragma once

#include "blockgraph/blocks/deferred.h"
#include "blockgraph/blocks/draw_backward.h"
#include "blockgraph/blocks/net.h"
#include "blockgraph/blocks/weights.h"
#include "blockgraph/lazy/draw/draw.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/lazy/passes/passes.h"
#include "blockgraph/lazy/run/program.h"
#include "blockgraph/lazy/shapes/shape_rule.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/error.h"
#include "blockgraph/scope/log.h"
