#!/usr/bin/env bash
# usage: tutorial_test.sh PROGRAM PAGE. The program has to print just what the page's text blocks show.
set -euo pipefail
program=$(realpath "$1") page=$(realpath "$2")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$program" >printed 2>&1
awk '/^```text$/ { inside = 1; next } /^```$/ { inside = 0 } inside' "$page" | diff -u - printed
[[ -s model.html && -s model.png ]]
