"""Kernels in C for a CPU, compiled for this processor and this model's shapes, and kept on disk."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-trapping-math", "-shared", "-fPIC")


@functools.cache
def compiled(name: str, **constants: int) -> ctypes.CDLL:
    """It shares torch's OpenMP threads, so `torch.set_num_threads` holds for it too."""
    compiler, source = os.environ.get("CC", "gcc"), Path(__file__).with_name(name)
    definitions = [f"-D{key}={value}" for key, value in constants.items()]
    # The preprocessor's macros name the compiler's version and all that this processor can do.
    macros = _run([compiler, *FLAGS, *definitions, "-dM", "-E", "-x", "c", os.devnull], name)
    sources = (file.read_text() for file in (source, source.with_name("vectors.h")))
    digest = hashlib.sha256(repr((FLAGS, sorted(macros.splitlines()), *sources)).encode())
    library = _folder() / f"{source.stem}-{digest.hexdigest()[:32]}.so"
    # One that is missing or damaged is made anew.
    with suppress(OSError):
        return ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        draft = Path(scratch, library.name)
        _run([compiler, *FLAGS, *definitions, str(source), "-o", str(draft), "-lm"], name)
        return ctypes.CDLL(str(draft.replace(library)))


@functools.cache
def _folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "llm-admission")
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp("-kernels"))


def _run(command: list[str], name: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} can't compile {name}: {done.stderr}")
    return done.stdout


def pointers(*tensors: torch.Tensor | None) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(None if each is None else each.data_ptr()) for each in tensors]
