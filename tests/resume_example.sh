#!/usr/bin/env bash
# usage: resume_example.sh TRAIN TEXT MOE
# Kills the two examples that train on several processes, and resumes them.
set -euo pipefail
train=$1 text=$2 moe=$3
folder=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null; rm -rf "$folder"' EXIT
export MASTER_ADDR=127.0.0.1 OMP_NUM_THREADS=1

# start RANKS COMMAND...
start() {
  local port=$((20000 + RANDOM % 9000)) rank
  ranks=()
  for ((rank = 0; rank < $1; ++rank)); do
    RANK=$rank WORLD_SIZE=$1 MASTER_PORT=$port "${@:2}" >>"$folder/log" &
    ranks+=($!)
  done
}

finish() {
  for rank in "${ranks[@]}"; do wait "$rank"; done
}

# kill_after_save FOLDER: kills the last rank once there is a checkpoint.
kill_after_save() {
  until [[ -f $1/model.safetensors.index.json ]]; do
    kill -0 "${ranks[0]}"
    sleep 0.05
  done
  kill -KILL "${ranks[-1]}"
  for rank in "${ranks[@]}"; do
    if wait "$rank"; then echo "A rank went on after another was killed." && exit 1; fi
  done
}

# The mixture of experts has to end as a run does that nothing has interrupted.
start 2 "$moe" "$folder/straight"
finish
start 2 "$moe" "$folder/killed"
kill_after_save "$folder/killed/moe_run"
start 2 "$moe" "$folder/killed"
finish
cat "$folder/log"
grep -q Resuming "$folder/log"
cmp "$folder"/{straight,killed}/moe_run/model-save*-rank0.safetensors
rm "$folder/log"

# The GPT resumes under two other layouts, and fails if a loss is not that of one eager process.
gpt=("$train" --compare --checkpoint "$folder/run" "$text")
start 4 "${gpt[@]}" --steps 1000
kill_after_save "$folder/run"
start 3 "${gpt[@]}" --steps 25 --stages 1 --sharded
finish
start 3 "${gpt[@]}" --steps 30 --stages 3 --zero-bubble
finish

grep -o "Resuming.*\|The losses.*" "$folder/log"
grep -q "Resuming after step [12]0" "$folder/log"
grep -q "Resuming after step 25" "$folder/log"
