"""Kernels in C for a CPU, compiled at start-up for this processor and this model's shapes."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-trapping-math", "-shared", "-fPIC")


@functools.cache
def compiled(name: str, **constants: int) -> ctypes.CDLL:
    """It shares torch's OpenMP threads, so `torch.set_num_threads` holds for it too."""
    compiler, source = os.environ.get("CC", "gcc"), Path(__file__).with_name(name)
    definitions = [f"-D{key}={value}" for key, value in constants.items()]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        command = [compiler, *FLAGS, *definitions, str(source), "-o", library, "-lm"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{compiler} can't compile {name}: {done.stderr}")
        return ctypes.CDLL(library)


def pointers(*tensors: torch.Tensor) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
