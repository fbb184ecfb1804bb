#!/usr/bin/env bash
# usage: extract.sh ROOT manual|tutorial. Prints the C++ of those pages as one source. A block that
# begins with a definition stands by itself. In the manual any other block becomes the body of a
# function, and in the tutorial those blocks together are main.
set -euo pipefail
root=$1

pages=("$root/docs/tutorial.md")
if [[ $2 == manual ]]; then
  readarray -t pages < <(printf '%s\n' "$root/README.md" "$root"/docs/*.md | grep -v /tutorial.md)
  echo '#pragma GCC diagnostic ignored "-Wunused-variable"'
  echo '#pragma GCC diagnostic ignored "-Wunused-but-set-variable"'
  echo '#include "docs/context.h"'
fi
awk -v kind="$2" '
  /^```cpp$/ { inside = 1; first = 1; next }
  inside && /^```$/ { inside = 0; if (statements && kind == "manual") print "}"; next }
  inside && first {
    first = 0
    statements = $0 !~ /^(#include|template|struct)/
    if (statements && kind == "manual") print "void block_" ++blocks "() {"
    if (statements && kind == "tutorial" && !blocks++) print "int main() {"
    print "#line " FNR " \"" FILENAME "\""
  }
  inside
  END { if (kind == "tutorial") print "}" }
' "${pages[@]}"
