"""Jobs in subprocesses: killed and resumed, concurrent on one cache, and distributed."""

import errno
import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import jobs
import ppap_framework as ppap
import toys

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def start_job(directory, argument, target=jobs.train_and_sample):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["ppap_framework.api", "peft", "torch._dynamo", "diffusers.pipelines.ddpm.pipeline_ddpm"]
    )
    started = context.Event()
    process = context.Process(target=target, args=(directory, argument, started))
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # a forked process cannot initialize CUDA
        process.start()
    assert started.wait(300)
    return process


def wait_for_success(process):
    process.join(300)
    assert process.exitcode == 0


def read_outputs(directory):
    return [
        path.read_bytes()
        for path in (directory / "experts/experts.safetensors", *sorted(directory.glob("run/images/*.png")))
    ]


def find_duplicate_writes(directory):
    """Return the shards and expert states that were written more than once."""
    write_counts = Counter((directory / "written").read_text().splitlines())
    cached_files = [
        name
        for name in write_counts
        if name.startswith("cache") and name.endswith((".safetensors", ".expert"))
    ]
    return [name for name in cached_files if write_counts[name] > 1 and "experts.safetensors" not in name]


@pytest.fixture(scope="module", params=["readout", "lora"])
def reference_job(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_job")
    process, start_time = start_job(directory, request.param), time.monotonic()
    wait_for_success(process)
    return request.param, directory, time.monotonic() - start_time


def test_job_killed_at_random_times_matches_an_uninterrupted_job(reference_job, tmp_path):
    kind, reference_directory, seconds = reference_job
    rng, kill_count, attempt = random.Random(kind), 0, 0
    while kill_count < 20:
        directory, attempt = tmp_path / str(attempt), attempt + 1
        for _ in range(5):
            process = start_job(directory, kind)
            process.join(rng.uniform(0, seconds / 2))
            if process.exitcode is not None:
                break
            os.kill(process.pid, signal.SIGINT if kill_count % 5 == 4 else signal.SIGKILL)
            process.join()
            kill_count += 1
        wait_for_success(start_job(directory, kind))
        assert (
            read_outputs(directory) == read_outputs(reference_directory)
            and find_duplicate_writes(directory) == []
        )


def test_killed_sampling_resumes_with_identical_images(readout, tmp_path):
    experts, rng = readout.save(tmp_path / "experts"), random.Random(0)
    process, start_time = (
        start_job(tmp_path / "reference", experts, jobs.sample_saved_experts),
        time.monotonic(),
    )
    wait_for_success(process)
    seconds, kill_count, attempt = time.monotonic() - start_time, 0, 0

    def read_images(directory):
        return {path.name: path.read_bytes() for path in directory.glob("run/images/*.png")}

    while kill_count < 20:
        directory, attempt = tmp_path / str(attempt), attempt + 1
        for _ in range(5):
            process = start_job(directory, experts, jobs.sample_saved_experts)
            process.join(rng.uniform(0, seconds / 5))
            kill_count += process.exitcode is None
            process.kill()
            process.join()
        wait_for_success(start_job(directory, experts, jobs.sample_saved_experts))
        assert read_images(directory) == read_images(tmp_path / "reference")
        assert (directory / "run/.ppap-ledger-0").read_text().count("images/0") <= 60 + 5 * 2


def test_concurrent_jobs_on_one_cache_compute_each_file_once(reference_job, tmp_path):
    kind, reference_directory, _ = reference_job
    for process in [start_job(tmp_path, kind), start_job(tmp_path, kind)]:
        wait_for_success(process)
    assert (
        read_outputs(tmp_path) == read_outputs(reference_directory) and find_duplicate_writes(tmp_path) == []
    )


def test_distributed_job_gives_the_same_dataset_and_similar_scores(reference_job, tmp_path):
    kind, reference_directory, _ = reference_job
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    torchrun_arguments = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, *torchrun_arguments, jobs.__file__, tmp_path, kind],
        env=os.environ | loopback,
        check=True,
        timeout=600,
    )

    single_process, distributed = (
        [load_file(path) for path in sorted(root.glob("cache/sets/*/*/*.safetensors"))]
        for root in (reference_directory, tmp_path)
    )
    assert len(single_process) == 24 and find_duplicate_writes(tmp_path) == []
    torch.testing.assert_close(single_process, distributed, atol=0, rtol=0)
    single_process, distributed = (
        json.loads((root / "experts/experts.json").read_text())["scores"]
        for root in (reference_directory, tmp_path)
    )
    # The training batches differ, and each score is a mean over only 24 images.
    differences = torch.tensor(
        [new["agreement"] - old["agreement"] for old, new in zip(single_process, distributed, strict=True)]
    )
    assert differences.min() > -0.15 and differences.mean().abs() < 0.1
    images_per_rank = [
        path.read_text().count("images/0") for path in sorted(tmp_path.glob("run/.ppap-ledger-*"))
    ]
    assert images_per_rank == [4, 2]  # each process wrote its own images
    assert len(read_outputs(tmp_path)) == 7


@pytest.mark.parametrize("write_count", range(0, 16, 2))
def test_job_resumes_exactly_after_a_full_disk_error(tmp_path, monkeypatch, write_count):
    expected, fsync, remaining_writes = toys.train_minimal().states, os.fsync, iter(range(write_count))

    def fsync_until_full(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setenv("PPAP_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.raises(ppap.ResourceError, match="No space left"):
        patch.setattr(os, "fsync", fsync_until_full)
        toys.train_minimal(out=tmp_path / "out")
    torch.testing.assert_close(toys.train_minimal(out=tmp_path / "out").states, expected, atol=0, rtol=0)
    assert not list(tmp_path.rglob("*partial"))
