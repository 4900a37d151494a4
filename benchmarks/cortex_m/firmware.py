"""Links an artifact's C with a program for a Cortex-M, and measures it under QEMU."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")
STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
# The M7 is given the smaller of its two FPUs, which like the M4F's has no double precision.
CORES = {"cortex-m4": ("fpv4-sp-d16", "mps2-an386"), "cortex-m7": ("fpv5-sp-d16", "mps2-an500")}
_BOARD_MEMORY = "4096K"  # of each kind, on both boards

# Under -icount an instruction takes 2 ** shift ns: over three fine ticks, so counts are exact.
_SHIFT = 7
_COARSE_NS, _FINE_NS = 10_000_000, 40
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Run:
    output: bytes  # from probe_write
    instructions: list[int]  # from each probe_start to its probe_stop
    flash: int  # the linker's: code, constants and the initial values of variables
    static: int  # the linker's: all variables, the program's own among them
    stack: int  # its high-water mark

    @property
    def ram(self) -> int:
        return self.static + self.stack

    @property
    def figures(self) -> dict[str, str]:
        """For a table."""
        most = max(self.instructions, default=0)
        sizes = {"RAM": self.ram, "of which stack": self.stack, "flash": self.flash}
        return {name: f"{one:,}" for name, one in {**sizes, "instructions": most}.items()}


class Firmware:
    """`program` is C that includes model.h and probe.h, and defines `int main(void)`."""

    def __init__(
        self,
        artifact: Path,
        program: str,
        folder: Path,
        core: str = "cortex-m4",
        flags: Sequence[str] = ("-O2",),
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.core, self.path = core, folder.resolve() / "firmware.elf"
        script = (artifact / "c/cortex-m/board.ld").read_text()
        (folder / "board.ld").write_text(re.sub(r"(?<=LENGTH = )\w+", _BOARD_MEMORY, script))
        (folder / "main.c").write_text(program)
        model = (path for path in sorted(artifact.glob("c/*.c")) if path.name != "example.c")
        link(
            [folder / "main.c", _HERE / "probe.c", *model],
            folder / "board.ld",
            self.path,
            core,
            [*flags, f"-I{artifact / 'c'}", f"-I{_HERE}", "--specs=nano.specs"],
        )

    def run(self, data: bytes = b"", timeout: float = 120) -> Run:
        """`data` is what probe_read gives. A status other than 0 raises a RuntimeError."""
        folder = self.path.parent
        (folder / "input").write_bytes(data)
        emulate(self.path, self.core, ["-icount", f"shift={_SHIFT},sleep=off"], timeout)
        clocks = np.fromfile(folder / "clocks", "<u4").reshape(-1, 2).tolist()
        idle, *counts = (_instructions(*pair) for pair in clocks)
        sizes = _call("arm-none-eabi-size", self.path).splitlines()[1]
        constant, initialised, zeroed = map(int, sizes.split()[:3])
        return Run(
            output=(folder / "output").read_bytes(),
            instructions=[count - idle for count in counts],
            flash=constant + initialised,
            static=initialised + zeroed,
            stack=int.from_bytes((folder / "stack").read_bytes(), "little"),
        )


def link(
    sources: Sequence[Path], script: Path, image: Path, core: str, flags: Sequence[str]
) -> Path:
    """Functions that nothing calls are left out, as in any firmware."""
    machine = f"-mcpu={core}", f"-mfpu={CORES[core][0]}", "-mfloat-abi=hard"
    pruning = "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"
    options = *STRICT, *machine, *pruning, *flags, "-nostartfiles", "-T", script
    _call("arm-none-eabi-gcc", *options, *sources, "-lm", "-o", image)
    return image


def emulate(image: Path, core: str, options: Sequence[str], timeout: float = 120) -> str:
    """In the image's folder, whose files it may open. Gives what it printed."""
    board = "-M", CORES[core][1], "-nographic", "-nic", "none", "-semihosting"
    command = "qemu-system-arm", *board, *options, "-kernel", image.name
    return _call(*command, folder=image.parent, timeout=timeout)


def _instructions(coarse: int, fine: int) -> int:
    wraps = round((coarse * _COARSE_NS / _FINE_NS - fine) / 2**32)
    return round((fine + wraps * 2**32) * _FINE_NS / 2**_SHIFT)


def _call(*command: str | Path, folder: Path | None = None, timeout: float = 300) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        printed = done.stdout + done.stderr
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}\n{printed}")
    return done.stdout
