#!/bin/bash
# Fuzzes one parser. An input that fails is saved in target/fuzz, and is printed.
# Usage: run.sh archive|edits|heat|yaml SECONDS
set -euo pipefail
cd "$(dirname "$0")"
target=$1 seconds=$2 out=$(realpath -m ../../target/fuzz)
host=$(rustc --print host-tuple)

# The project's versions of the crates.
cp --update ../../Cargo.lock .
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
  cargo build --quiet --bins --target "$host" --target-dir "$out"

mkdir -p "$out/corpus/$target"
case $target in
yaml) cp ../../examples/*/stack.yaml --backup=numbered "$out/corpus/yaml" ;;
heat) cp seeds/functions.yaml ../../examples/heat/{master,worker}.yaml "$out/corpus/heat" ;;
esac
exec "$out/$host/debug/$target" "$out/corpus/$target" -max_total_time="$seconds" -timeout=20 -artifact_prefix="$out/"
