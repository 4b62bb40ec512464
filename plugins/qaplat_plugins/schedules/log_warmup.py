import math
from typing import Annotated

import attrs

from qaplat.api import Range, Schedule, hookimpl


@attrs.frozen(kw_only=True)
class LogWarmup(Schedule):
    """QANet's warm-up, min(1, log(t + 1) / log steps), then a constant rate."""

    steps: Annotated[int, Range(2)] = 1000

    def factor(self, step: int, share_done: float) -> float:
        return min(1.0, math.log(step + 1) / math.log(self.steps))


@hookimpl
def qaplat_schedules() -> dict[str, type]:
    return {"log_warmup": LogWarmup}
