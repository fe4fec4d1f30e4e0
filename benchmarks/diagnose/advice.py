"""Following a finding's advice to the letter, as a user who knows nothing else would."""

import dataclasses
import re

from benchmarks.diagnose.training import Setup


def follow(advice: str, setup: Setup) -> Setup | None:
    """The script after the change that the advice names, or None if it only says where to look.

    A change that does not apply to the script leaves it as it is, and so cures nothing.
    """
    changes: dict[str, object] = {}
    named = []

    def says(pattern: str) -> re.Match[str] | None:
        named.append(re.search(pattern, advice, re.IGNORECASE))
        return named[-1]

    if says("schedule does not rise") and setup.schedule == "growing":
        changes["schedule"] = "constant"
    elif match := says(r"lower the rate about ([\d,.]+)-fold"):
        changes["rate"] = setup.rate / float(match[1].replace(",", ""))
    if says("epsilon is far below") and setup.eps > 1e-8:
        changes["eps"] = 1e-8
    elif match := says(r"raise the rate about ([\d,]+)-fold"):
        changes["rate"] = setup.rate * float(match[1].replace(",", ""))
    if says("an epsilon that is 0") and not setup.eps:
        changes["eps"] = 1e-8
    if says("in float32"):
        changes["dtype"] = "float32"
    if says("hold the schedule at 0") and setup.schedule == "past zero":
        changes["schedule"] = "held at zero"
    if says("as long as the run") and setup.schedule == "in epochs":
        changes["schedule"] = "in steps"
    for pattern, wiring, mended in [
        ("check the sign", "no minus sign", None),
        ("use optax.selective_transform", "masked to freeze", "frozen"),
        ("restore the optimizer's state", "state lost", None),
        ("updates are added", "subtracted", None),
    ]:
        if says(pattern) and setup.wiring == wiring:
            changes["wiring"] = mended
    if match := says("raise (max_norm|max_ratio)"):
        changes["guard"] = {name: x for name, x in setup.guard.items() if name != match[1]}
    if says("without dry_run|with a guard that skips"):
        changes["guard"] = {"max_ratio": None}
    return dataclasses.replace(setup, **changes) if any(named) else None  # type: ignore[arg-type]
