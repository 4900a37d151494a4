"""The training loop. A `Run` is deterministic; the `Supervisor` adds all that depends on time."""

from runtime.training.interrupts import Interrupts
from runtime.training.logs import logs
from runtime.training.plan import Plan
from runtime.training.progress import Progress
from runtime.training.run import Run
from runtime.training.supervisor import Callback, Supervisor

__all__ = ["Callback", "Interrupts", "Plan", "Progress", "Run", "Supervisor", "logs"]
