"""What can be known about the GPU kernels without a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from embermesh.engine.kernels.gpu.kernels import TritonKernels
from embermesh.engine.kernels.gpu.tiling import H100
from tests.engine.kernels import sm90


@pytest.fixture(scope="module")
def builds(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", sm90.__name__, "llama-8b", "windowed", "gpt2"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {(build["model"], build["kernel"]): build for build in map(json.loads, result.stdout.splitlines())}


def test_every_kernel_fits_an_h100_without_spilling(builds):
    for build in builds.values():
        assert build["shared_bytes"] <= H100.shared_bytes, build
        assert build["registers"] * build["threads"] <= 65536, build
        # An accurate cosine keeps a few words on the stack, for arguments above 100,000.
        assert build["stack_bytes"] <= (32 if build["kernel"] == "angles" else 0), build


@pytest.mark.parametrize("model", ["llama-8b", "windowed"])
def test_half_precision_attention_uses_tensor_cores_and_pipelined_loads(builds, model):
    assert {"wgmma.mma_async", "cp.async.cg"} <= set(builds[model, "prefill"]["uses"])
    assert {"mma.sync", "cp.async.cg"} <= set(builds[model, "decode"]["uses"])


def test_no_kernel_trades_accuracy_for_speed(builds):
    assert {("gpt2", "prefill"), ("llama-8b", "angles")} <= set(builds)
    assert not [build for build in builds.values() if {"tf32", "cos.approx"} & set(build["uses"])]


@pytest.mark.parametrize("model", sm90.MODELS)
@pytest.mark.parametrize(
    "step",
    [
        {"rows": 1, "decodes": 1, "tiles": 0, "k": 1},
        {"rows": 256, "decodes": 256, "tiles": 0, "k": 16, "filtered": True},
        {"rows": 4096, "decodes": 0, "tiles": 128, "layer": 31},
    ],
    ids=["one", "full", "prefill"],
)
def test_every_step_uses_the_same_compiled_kernels(model, step):
    assert sm90.variants(sm90.MODELS[model], **step) == sm90.variants(sm90.MODELS[model])


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter checks")
@pytest.mark.parametrize(("rows", "name"), [(torch.ones(2, 20), "x_stride"), (torch.ones(2, 32)[:, 1:21], "x")])
def test_the_interpreter_refuses_alignments_that_a_gpu_cannot_load(rows, name):
    with pytest.raises(ValueError, match=f"{name} is not a multiple of 16"):
        TritonKernels().activate(rows, "relu", torch.ones(2, 32)[:, :20])
