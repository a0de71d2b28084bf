"""Write the Python stubs of every .proto file under the folder given as the argument."""

import subprocess
import sys
from pathlib import Path

PROTO = Path(__file__).parent
SCRIPTS = Path(sys.executable).parent


def protoc(files: list[Path], *options: str) -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTO}"]
    subprocess.run([*command, *options, *map(str, files)], check=True)


def generate(out: str) -> None:
    files = sorted(PROTO.rglob("*.proto"))
    protoc(
        files,
        f"--plugin={SCRIPTS / 'protoc-gen-mypy'}",
        f"--python_out={out}",
        f"--mypy_out=quiet:{out}",
    )
    protoc(
        [file for file in files if "\nservice " in file.read_text()],
        f"--plugin={SCRIPTS / 'protoc-gen-mypy_grpc'}",
        f"--grpc_python_out={out}",
        f"--mypy_grpc_out=quiet:{out}",
    )


if __name__ == "__main__":
    generate(sys.argv[1])
