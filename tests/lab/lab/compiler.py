"""Builds the lab's C programs."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path


def compile_c(name: str, libraries: Iterable[str] = (), shared: bool = False) -> Path:
    """Once for each version of the file."""
    source = Path(__file__).parents[1] / f"c/{name}.c"
    binary = Path(tempfile.gettempdir()) / f"lab-{name}-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    if not binary.exists():
        draft = binary.with_suffix(f".{os.urandom(4).hex()}")
        flags = ["-shared", "-fPIC"] * shared + [f"-l:{library}" for library in libraries]
        subprocess.run(["cc", "-O2", "-o", draft, source, *flags], check=True)
        draft.rename(binary)
    return binary
