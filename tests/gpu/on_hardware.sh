#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the benchmark, the GPU's tests, and its kernels under compute-sanitizer.
# It needs PyTorch for CUDA, Triton, transformers, pytest-xdist and hypothesis, and no network.
set -uo pipefail
cd "$(dirname "$0")/../.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
"$python" -c 'import torch; print(torch.cuda.get_device_name())' || exit
failed=0

step() {
    echo "== $1"
    local start=$SECONDS
    "${@:2}" || failed=1
    echo "== took $((SECONDS - start)) s"
}

pytest=(env OMP_NUM_THREADS=1 ANYSHAPE_NUM_THREADS=2 "$python" -m pytest -p no:cacheprovider -p no:benchmark --tb=short)

# The sanitizer crashes on pytest-xdist's workers, so each share of the tests has a sanitizer of its own.
# Without PyTorch's cache, each tensor is an allocation of its own, whose bounds it knows.
sanitize() {
    local tests jobs=$(($(nproc) / 2 + 1))
    tests=$("${pytest[@]}" --collect-only tests/gpu/test_kernels.py tests/gpu/test_programs.py \
        -k "(test_kernels or bad_index or (model and half)) and not 2_to_the_31" | grep ::) || return
    for share in $(seq "$jobs"); do
        split --number="r/$share/$jobs" <<<"$tests" | paste --serial --delimiters=' '
    done | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs --no-run-if-empty --max-lines=1 --max-procs="$jobs" \
        timeout 150 compute-sanitizer --report-api-errors no --error-exitcode 1 "${pytest[@]}" -p no:xdist
}

step "benchmark" "$python" benchmarks/gpu_encoder.py
step "tests" "${pytest[@]}" -n "$(nproc)" --dist worksteal tests/gpu
step "compute-sanitizer" sanitize
exit $failed
