"""Entry points for tests that train or sample in a subprocess."""

import gc
import os
import sys
import time
from pathlib import Path

import torch

import ppap_framework as ppap
import toys
from ppap_framework.files import storage
from ppap_framework.testing import MixturePrior
from ppap_framework.training import trainer

gc.freeze()  # garbage collection in a forked process would copy every page of the parent's objects


def train_and_sample(directory, kind, started_event=None):
    """Run a whole job, and append the path of each completed file to `directory / "written"`."""
    directory, write_atomically = Path(directory), storage.write_atomically
    os.environ.update(PPAP_CACHE=str(directory / "cache"), PPAP_QUIET="1")
    torch.set_num_threads(1)
    trainer.CHECKPOINT_INTERVAL_SECONDS, trainer.LOG_INTERVAL_STEPS = 0, 10

    def write_slowly(path, content):
        time.sleep(0.005)
        write_atomically(path, content)
        with (directory / "written").open("a") as log:
            print(path.relative_to(directory), file=log)

    storage.write_atomically = write_slowly
    directory.mkdir(exist_ok=True)
    training = {"steps": 40}
    arguments = toys.create_arguments(kind=kind, data={"shard": 16}, training=training)
    if started_event:
        started_event.set()
    ppap.sample(
        ppap.train(out=directory / "experts", **arguments), 2, n=6, batch_size=2, out=directory / "run"
    )


def sample_saved_experts(directory, experts, started_event):
    os.environ.update(PPAP_CACHE=str(Path(directory) / "cache"), PPAP_QUIET="1")
    torch.set_num_threads(1)
    loaded = ppap.load(experts, backbone=toys.create_classifier(), prior=MixturePrior(8), precision="fp32")
    ppap.sample(loaded, 2, n=1)  # completes the lazy imports before the test starts its timer
    started_event.set()
    ppap.sample(loaded, 2, n=60, batch_size=2, out=Path(directory) / "run")


if __name__ == "__main__":
    train_and_sample(*sys.argv[1:])
