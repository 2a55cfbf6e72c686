"""Moves work forward, to where its operands are still in cache."""

from needle.fusion.layouts import size
from needle.fusion.simplify import ALWAYS, new_checks
from needle.fusion.trace import Group, touched, written


def hasten(groups: list[Group]) -> list[Group]:
    """Run each product that has maps on it as soon as all that it needs is there.

    A layer is then updated when its gradient is known, and the activations that this took can go.
    To make way, so does work on single numbers, such as a learning rate. Nothing passes a call
    that may raise, so an error leaves the weights as it would have.
    """
    last_use: dict[int, int] = {}  # by buffer, a time
    last_write: dict[int, int] = {}
    checks = new_checks([call for group in groups for call in group])
    barrier, times = 0, []
    for time, group in enumerate(groups):
        head, changed, used = group[0], written(group), touched(group)
        if head.kernel in ALWAYS:
            barrier = time if id(head) in checks else barrier
        elif (head.kernel == "matmul" and len(group) > 1) or size(head.outputs[0]) == 1:
            before = [last_use.get(b, 0) for b in changed] + [last_write.get(b, 0) for b in used]
            time = max(barrier, *before)
        last_use.update({b: max(time, last_use.get(b, 0)) for b in used})
        last_write.update(dict.fromkeys(changed, time))
        times.append(time)
    return [groups[i] for i in sorted(range(len(groups)), key=times.__getitem__)]
