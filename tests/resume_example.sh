#!/usr/bin/env bash
# usage: resume_example.sh TRAIN TEXT
# Runs the training example on two stages times two replicas, kills it, and resumes it under two other
# layouts. The example itself fails if a loss is not that of one eager process.
set -euo pipefail
train=$1 text=$2
folder=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null; rm -rf "$folder"' EXIT
export MASTER_ADDR=127.0.0.1 OMP_NUM_THREADS=1

# start RANKS ARG...
start() {
  local port=$((20000 + RANDOM % 9000)) rank
  ranks=()
  for ((rank = 0; rank < $1; ++rank)); do
    RANK=$rank WORLD_SIZE=$1 MASTER_PORT=$port \
      "$train" --compare --checkpoint "$folder/run" "${@:2}" "$text" >>"$folder/log" &
    ranks+=($!)
  done
}

start 4 --steps 1000
until [[ -f $folder/run/model.safetensors.index.json ]]; do
  kill -0 "${ranks[0]}"
  sleep 0.1
done
kill -KILL "${ranks[3]}"
for rank in "${ranks[@]}"; do
  if wait "$rank"; then echo "A rank went on after another was killed." && exit 1; fi
done

start 3 --steps 25 --stages 1 --sharded
for rank in "${ranks[@]}"; do wait "$rank"; done
start 3 --steps 30 --stages 3 --zero-bubble
for rank in "${ranks[@]}"; do wait "$rank"; done

grep -o "Resuming.*\|The losses.*" "$folder/log"
grep -q "Resuming after step [12]0" "$folder/log"
grep -q "Resuming after step 25" "$folder/log"
