"""Each cycle is twice as long as the one before. The re-warmups and the plots follow.

python examples/growing_cycles.py [the flags of train_relora.py]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

import train_relora
from relora.schedule import Schedule


def restart_steps(schedule: Schedule) -> list[int]:
    if schedule.relora_steps is None:  # a method without restarts
        return []
    ends = (schedule.warm_start_steps + schedule.relora_steps * (2**n - 1) for n in range(1, 41))
    return [step for step in ends if step < schedule.max_steps]


if __name__ == "__main__":
    Schedule.restart_steps = property(restart_steps)  # type: ignore[assignment, method-assign]
    train_relora.main()
