#!/usr/bin/env bash
# usage: extract.sh ROOT. Prints the manual's C++ as one source. A block that begins with a
# definition stands by itself, and any other becomes the body of a function.
set -euo pipefail

echo '#include "context.h"'
awk '
  /^```cpp$/ { inside = 1; first = 1; next }
  inside && /^```$/ { inside = 0; if (wrapped) print "}"; next }
  inside && first {
    first = 0
    wrapped = $0 !~ /^(#include|template|struct)/
    if (wrapped) print "void block_" ++blocks "() {"
    print "#line " FNR " \"" FILENAME "\""
  }
  inside
' "$1/README.md" "$1"/docs/*.md
