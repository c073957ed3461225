"""What every stage of gpu_check is told. It travels to a stage's process as one argument."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "docs" / "gpu-results.json"


@dataclass(frozen=True)
class Settings:
    # The name of the GPU, or None to rehearse on the emulator.
    gpu: str | None
    commit: str = "unknown"
    # A folder that gets a copy of the results.
    copy_to: str | None = None
    # Only benchmarks whose name holds this text.
    only: str = ""

    @property
    def rehearsal(self) -> bool:
        return self.gpu is None

    @property
    def label(self) -> str:
        return self.gpu or "the emulator (a rehearsal: times mean nothing)"

    @property
    def processes(self) -> int:
        """Each holds a CUDA context, so a large machine does not get one for every core."""
        return 1 if self.rehearsal else min(len(os.sched_getaffinity(0)), 16)

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "Settings":
        return Settings(**json.loads(text))
