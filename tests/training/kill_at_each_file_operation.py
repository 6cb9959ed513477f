"""Kill a training run before each of its file operations in turn, and resume it.

Arguments: DATA OPTIONS_AS_JSON. Run number n is left in the directory `killed-n`.
Each run is a forked process, which saves importing torch again.
"""

import itertools
import json
import os
import shutil
import signal
import sys

import torch

import lookthem
from lookthem.training import loop

data, options = sys.argv[1], json.loads(sys.argv[2])


def train_until_killed(out, operation_index):
    operation_counter = itertools.count()

    def kill_at_operation(event, arguments):
        path = str(arguments[0]) if arguments else ""
        is_cleanup = event == "os.remove" and path.endswith(".partial")  # Already renamed.
        is_mutation = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and not is_cleanup
        if is_mutation and "cache" not in path and next(operation_counter) == operation_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_operation)
    lookthem.train(data, out=out, overwrite=True, **options)


torch.set_num_threads(1)  # Thread pools don't survive a fork.
loop.STEP_SAVE_INTERVAL_SECONDS = loop.EPOCH_SAVE_INTERVAL_SECONDS = 0
lookthem.train(data, out="uninterrupted", **options)
lookthem.train(data, out="old", **options | {"width": 8})
for operation_index in itertools.count():
    out = shutil.copytree("old", f"killed-{operation_index}")
    if (child := os.fork()) == 0:
        train_until_killed(out, operation_index)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == 0:
        break
    assert status == -signal.SIGKILL
    shutil.copytree(out, f"snapshot-{operation_index}")
    lookthem.train(data, out=out, overwrite=True, resume=True, **options)
