"""Each of jit's passes alone, on recordings written by hand."""

import numpy as np

from needle.tracing import passes
from needle.tracing.trace import Call, Ref


def ref(buffer, strides=(16, 4)):
    return Ref(buffer, 0, (4, 4), strides, np.dtype("f"))


def map_(op, *buffers):
    return Call("map", (op, *(b if isinstance(b, Ref) else ref(b) for b in buffers)))


def matmul(*buffers):
    return Call("matmul", tuple(map(ref, buffers)))


def names(groups):
    return ["+".join(call.name for call in group) for group in groups]


def test_dead_work_goes_but_checks_and_visible_writes_stay():
    calls = [
        map_("exp", 1, 0),
        map_("log", 2, 1),
        map_("sin", 3, 0),
        map_("cos", 4, 3),
        Call("gather", (ref(5), ref(0))),
    ]
    assert passes.drop_dead_work(calls, private={1, 2, 3, 5}) == calls[2:]


def test_a_product_waits_for_its_update():
    calls = [matmul(3, 0, 1), matmul(4, 1, 2), map_("descend", 2, 2, 3)]
    assert names(passes.fuse(calls)) == ["matmul", "matmul+descend"]


def test_nothing_moves_past_a_use_of_its_buffers_or_a_call():
    for between in matmul(0, 5, 5), matmul(6, 3, 5), Call("call", (print, ref(7))):
        assert len(passes.fuse([matmul(3, 0, 1), between, map_("relu", 4, 3)])) == 3


def test_only_what_works_tile_by_tile_is_fused():
    assert names(passes.fuse([map_("exp", 1, 0), map_("add", 2, 1, 0)])) == ["exp+add"]
    for calls in (
        [map_("exp", 1, 0), map_("add", 2, 1, ref(1, (4, 16)))],
        [map_("exp", 1, ref(0, (4, 16))), map_("copy", 0, 1)],
        [matmul(2, 0, 1), map_("add", 0, 0, 2)],
    ):
        assert len(passes.fuse(calls)) == 2
    chain = [map_("exp", i + 1, i) for i in range(passes.MAX_GROUP + 1)]
    assert list(map(len, passes.fuse(chain))) == [passes.MAX_GROUP, 1]


def test_only_what_one_group_uses_stays_in_tiles():
    groups = [[matmul(2, 0, 1), map_("add", 3, 2, 0), map_("relu", 4, 3)], [map_("exp", 5, 4)]]
    fused, alone = passes.keep_in_tiles(groups, private={2, 3, 4, 5})
    assert fused[0].args[3] is False
    assert fused[1:] == [map_("add", -2, -1, 0), map_("relu", 4, -2)] and alone == groups[1]


def test_buffers_share_room_only_when_their_lives_do_not_overlap():
    groups = [[map_("exp", i + 1, i)] for i in range(5)] + [[map_("add", 6, 5, 1)]]
    offsets, size = passes.plan_buffers(groups, dict.fromkeys(range(1, 6), 60))
    assert offsets == {1: 0, 2: 64, 3: 128, 4: 64, 5: 128} and size == 192
