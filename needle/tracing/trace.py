"""The form of a recording: kernel calls on numbered buffers."""

from needle.backend.steps import Call

Group = list[Call]  # calls that run as one: a chain of maps, perhaps after a matmul


def touched(calls: Group) -> set[int]:
    return {ref.buffer for call in calls for ref in call.refs}


def written(calls: Group) -> set[int]:
    return {ref.buffer for call in calls for ref in call.outputs}
