"""llama.cpp's server as a peer, and the table that every benchmark prints."""

import argparse
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.mesh import Server
from embermesh.services.cli.status import print_table
from embermesh.services.quiet import free_port

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}


def add_llama_option(parser: argparse.ArgumentParser) -> None:
    """The option that finds the peer."""
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a llama.cpp tree with a native build/ in it")


def local_copy(model: str) -> Path:
    """A folder, or a hub model's snapshot."""
    patterns = {"allow_patterns": ["*.json", "*.txt", "*.safetensors"], "ignore_patterns": "*/*"}
    return Path(model if Path(model).is_dir() else snapshot_download(model, **patterns))


def gguf_of(llama_cpp: Path, model: str, folder: str = "gguf") -> Path:
    """The model in bf16, converted once by llama.cpp's own script into a folder of its tree."""
    path = llama_cpp / folder / f"{model.split('/')[-1]}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        source = local_copy(model)
        script = llama_cpp / "convert_hf_to_gguf.py"
        subprocess.run(
            [sys.executable, script, source, "--outtype", "bf16", "--outfile", path], check=True, capture_output=True
        )
    return path


def llama_server(llama_cpp: Path, folder: Path, *arguments: object) -> Server:
    """It is spared saving prompts that never come again."""
    port = free_port()
    command = [
        llama_cpp / "build/bin/llama-server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--cache-ram",
        0,
        *arguments,
    ]
    return Server([str(part) for part in command], folder / "llama.log", port)


def report(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    """Print a table, with floats to three or four figures."""

    def cell(value: object) -> object:
        return (
            f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 1000 else 0}f}"
            if isinstance(value, float)
            else value
        )

    print_table(header, [[cell(value) for value in row] for row in rows])
    print(flush=True)
