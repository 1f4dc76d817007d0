#!/bin/sh
# Runs the benchmarks on a release build: tests/bench.sh [NAME…]. docs/figures.md describes them.
set -eu
cd "$(dirname "$0")/.."

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
trap 'exit 130' INT TERM
chmod 755 "$stage"
tests/stage-for-gpu.sh "$stage" >/dev/null

host="bench_init endurance::a_ runtime::bench bench_scale"
# Those that fault the GPU run only when named, and with MPS_SHIM_TEST_MAY_FAULT=1.
gpu="bench_cost bench_gate witness::a_stop bench_recovery soak::witnessed bench_holds bench_servers::idle bench_servers::beside"
if [ "${MPS_SHIM_TEST_GPU:-}" = real ]; then
    all="$host $gpu"
else
    all=$host
    # Any scenario builds and stages the simulator.
    cargo test --quiet --package mps-shim-tests --test scenarios endurance::orphans >/dev/null
    simulator=${CARGO_TARGET_DIR:-target}/debug/stage
    cp -R "$simulator/bin" "$simulator/lib" "$stage"
    # Unoptimized, the simulated NVML would take most of the time that `ps` is measured by.
    cargo build --release --package mps-shim-sim-nvml
    cp "${CARGO_TARGET_DIR:-target}/release/libmps_shim_sim_nvml.so" "$stage/lib/libnvidia-ml.so.1"
fi

status=0
names=${*:-$all}
for name in $names; do
    MPS_SHIM_TEST_STAGE=$stage "$stage/scenarios" --ignored --test-threads=1 "$name" || status=1
done
exit "$status"
