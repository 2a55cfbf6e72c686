"""Each of jit's passes alone, on recordings written by hand."""

import numpy as np

from needle.backend.steps import Call, Callback, Chain, Descent, Product, Ref, Tile
from needle.tracing import passes


def ref(buffer, strides=(16, 4)):
    return Ref(buffer, 0, (4, 4), strides, np.dtype("f"))


def tile(number):
    return Tile(number, (4, 4), np.dtype("f"))


def map_(op, *operands):
    return Call("map", (op, *(ref(x) if isinstance(x, int) else x for x in operands)))


def matmul(*buffers):
    return Call("matmul", tuple(map(ref, buffers)))


def names(groups):
    return [passes.as_step(group).name for group in groups]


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
    calls = [matmul(3, 0, 1), matmul(4, 1, 2), map_("descend", 2, 2, 3, 0.1)]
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
    assert fused == [matmul(2, 0, 1), map_("add", tile(1), tile(0), 0), map_("relu", 4, tile(1))]
    assert alone == groups[1]


def test_each_group_becomes_its_kind_of_step():
    exp, total = map_("exp", 1, 0), Call("reduce", ("sum", ref(1), ref(0)))
    assert passes.as_step([exp]) == Chain((exp,))
    assert passes.as_step([total]) is total
    assert passes.as_step([matmul(2, 0, 1)]) == Product(ref(2), ref(0), ref(1))
    callback = passes.as_step([Call("call", (print, ref(1), ref(0)))])
    assert callback == Callback(print, ref(1), (ref(0),)) and callback.name == "call"


def test_a_product_is_stored_unless_its_maps_read_it_from_a_tile():
    assert passes.as_step(
        [matmul(2, 0, 1), map_("exp", tile(1), 2), map_("sin", 3, tile(1))]
    ).stored
    assert not passes.as_step([matmul(2, 0, 1), map_("exp", 3, tile(0))]).stored


def test_only_a_plain_update_in_place_becomes_a_descent():
    rate = Ref(4, 0, (), (), np.dtype("d"))
    update, doubles = map_("descend", 3, 3, tile(0), rate), ref(3)._replace(dtype=np.dtype("d"))
    step = passes.as_step([matmul(2, 0, 1), update])
    assert step == Product(ref(2), ref(0), ref(1), stored=False, descent=Descent(ref(3), rate))
    assert step.name == "matmul+descend"
    for maps in (
        [map_("descend", 5, 3, tile(0), rate)],
        [map_("descend", 3, 3, 2, rate)],
        [map_("descend", 3, 3, tile(0), 4)],
        [map_("descend", 3, 3, tile(0), 0.5)],
        [map_("descend", doubles, doubles, tile(0), rate)],
        [update, map_("exp", 5, tile(0))],
    ):
        step = passes.as_step([matmul(2, 0, 1), *maps])
        assert step.descent is None and step.maps == tuple(maps)


def test_buffers_share_room_only_when_their_lives_do_not_overlap():
    groups = [[map_("exp", i + 1, i)] for i in range(5)] + [[map_("add", 6, 5, 1)]]
    offsets, size = passes.plan_buffers(groups, dict.fromkeys(range(1, 6), 60))
    assert offsets == {1: 0, 2: 64, 3: 128, 4: 64, 5: 128} and size == 192
