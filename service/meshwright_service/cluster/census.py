"""How much of a node the cluster's other users hold, from Ray's counts, which lag and include our own."""

import re
from collections.abc import Callable, Mapping

COUNTED = ("CPU", "GPU", "TPU")
# A node lists what it has set aside for a placement group among its own resources, under such a name.
_OF_A_GROUP = re.compile(r"([A-Z]+)_group_([0-9a-f]+)")

Amounts = Mapping[str, float]


def held_by_others(
    total: Amounts,
    available: Amounts,
    gang_of: Callable[[str], str | None],
    reserved: Mapping[str, Amounts],
    before: Amounts,
) -> dict[str, float]:
    """The resources of one node that other users of Ray hold.

    `total` and `available` come from one report. `gang_of` names a placement group's gang, if it is ours.
    `reserved` is what our gangs have lately asked of the node. Ray counts that as used a moment before it
    lists the group. So a change that such a gang could explain is ignored, and the count stays as `before`.
    """
    used = {kind: total.get(kind, 0) - available.get(kind, 0) for kind in COUNTED}
    listed = set()
    for name, amount in total.items():
        match = _OF_A_GROUP.fullmatch(name)
        if match and match[1] in used and (gang := gang_of(match[2])):
            used[match[1]] -= amount
            listed.add(gang)
    unlisted = [amounts for gang, amounts in reserved.items() if gang not in listed]
    held = {}
    for kind, most in used.items():
        least = most - sum(amounts.get(kind, 0) for amounts in unlisted)
        held[kind] = max(min(max(before.get(kind, 0), least), most), 0)
    return held
