"""Each of the passes alone, on calls written by hand."""

from itertools import pairwise

import numpy as np
import pytest

from needle.backend.steps import Call, Callback, FusedElementwise, Product, Ref, SgdUpdate, Tile
from needle.fusion import fuse, loops, memory_planning, simplify, unroll
from needle.fusion.unroll import Run


def ref(buffer, strides=(16, 4)):
    return Ref(buffer, 0, (4, 4), strides, np.dtype("f"))


def tile(number):
    return Tile(number, (4, 4), np.dtype("f"))


def map_(op, *operands):
    return Call("map", (op, *(ref(x) if isinstance(x, int) else x for x in operands)))


def matmul(*buffers):
    return Call("matmul", (*map(ref, buffers), False))


def names(groups):
    return [fuse.as_step(group).name for group in groups]


def test_dead_code_is_eliminated_but_checks_and_visible_writes_stay():
    calls = [
        map_("exp", 1, 0),
        map_("log", 2, 1),
        map_("sin", 3, 0),
        map_("cos", 4, 3),
        Call("gather", (ref(5), ref(0))),
    ]
    assert simplify.eliminate_dead_code(calls, private={1, 2, 3, 5}) == calls[2:]


def test_a_product_waits_for_its_update():
    calls = [matmul(3, 0, 1), matmul(4, 1, 2), map_("descend", 2, 2, 3, 0.1)]
    assert names(fuse.fuse(calls)) == ["matmul", "matmul+descend"]


def test_nothing_moves_past_a_use_of_its_buffers_or_a_check():
    python, check = Call("call", (print, 1, ref(7))), Call("gather", (ref(6), ref(7)))
    for between in matmul(0, 5, 5), matmul(6, 3, 5), python, check:
        assert len(fuse.fuse([matmul(3, 0, 1), between, map_("relu", 4, 3)])) == 3


def test_only_what_works_tile_by_tile_is_fused():
    assert names(fuse.fuse([map_("exp", 1, 0), map_("add", 2, 1, 0)])) == ["exp+add"]
    for calls in (
        [map_("exp", 1, 0), map_("add", 2, 1, ref(1, (4, 16)))],
        [map_("exp", 1, ref(0, (4, 16))), map_("copy", 0, 1)],
        [matmul(2, 0, 1), map_("add", 0, 0, 2)],
    ):
        assert len(fuse.fuse(calls)) == 2
    tall = [ref(i)._replace(shape=(40, 4)) for i in range(fuse.MAX_GROUP + 2)]
    chain = [map_("exp", y, x) for x, y in pairwise(tall)]
    assert list(map(len, fuse.fuse(chain))) == [fuse.MAX_GROUP, 1]


def test_a_run_of_small_maps_is_set_apart():
    run = [map_("exp", i + 3, i + 2) for i in range(unroll.MAX_RUN + 2)]
    groups = fuse.fuse([matmul(2, 0, 1), *run])
    assert [(type(x), len(x)) for x in groups[1:]] == [(Run, unroll.MAX_RUN), (Run, 2)]
    assert len(fuse.fuse([matmul(2, 0, 1), *run[: unroll.MIN_RUN - 1]])) == 1


def test_only_what_one_group_uses_stays_in_tiles():
    groups = [[matmul(2, 0, 1), map_("add", 3, 2, 0), map_("relu", 4, 3)], [map_("exp", 5, 4)]]
    fused, alone = fuse.keep_in_tiles(groups, private={2, 3, 4, 5})
    assert fused == [matmul(2, 0, 1), map_("add", tile(1), tile(0), 0), map_("relu", 4, tile(1))]
    assert alone == groups[1]


def test_each_group_becomes_its_kind_of_step():
    exp, total = map_("exp", 1, 0), Call("reduce", ("sum", ref(1), ref(0)))
    assert fuse.as_step([exp]) == FusedElementwise((exp,))
    assert fuse.as_step([total]) is total
    assert fuse.as_step([matmul(2, 0, 1)]) == Product(ref(2), ref(0), ref(1))
    callback = fuse.as_step([Call("call", (print, 1, ref(1), ref(0)))])
    assert callback == Callback(print, (ref(1),), (ref(0),)) and callback.name == "call"


def test_a_product_is_stored_unless_its_epilogue_reads_it_from_a_tile():
    assert fuse.as_step([matmul(2, 0, 1), map_("exp", tile(1), 2), map_("sin", 3, tile(1))]).stored
    assert not fuse.as_step([matmul(2, 0, 1), map_("exp", 3, tile(0))]).stored


def test_only_a_plain_update_in_place_becomes_an_sgd_update():
    lr = Ref(4, 0, (), (), np.dtype("d"))
    update, doubles = map_("descend", 3, 3, tile(0), lr), ref(3)._replace(dtype=np.dtype("d"))
    step = fuse.as_step([matmul(2, 0, 1), update])
    assert step == Product(ref(2), ref(0), ref(1), stored=False, sgd_update=SgdUpdate(ref(3), lr))
    assert step.name == "matmul+descend"
    for maps in (
        [map_("descend", 5, 3, tile(0), lr)],
        [map_("descend", 3, 3, 2, lr)],
        [map_("descend", 3, 3, tile(0), 4)],
        [map_("descend", 3, 3, tile(0), 0.5)],
        [map_("descend", doubles, doubles, tile(0), lr)],
        [update, map_("exp", 5, tile(0))],
    ):
        step = fuse.as_step([matmul(2, 0, 1), *maps])
        assert step.sgd_update is None and step.epilogue == tuple(maps)


def test_buffers_share_room_only_when_their_lives_do_not_overlap():
    uses = [{i + 1, i} for i in range(5)] + [{6, 5, 1}]
    offsets, size = memory_planning.plan_buffers(uses, dict.fromkeys(range(1, 6), 60))
    assert offsets == {1: 0, 2: 64, 3: 128, 4: 64, 5: 128} and size == 192


def test_gaps_join_and_live_buffers_never_meet():
    assert memory_planning.plan_buffers([{0, 1}, {2}], {0: 2048, 1: 2048, 2: 6144})[1] == 6144
    rng = np.random.default_rng(0)
    for _ in range(100):
        lives = np.sort(rng.integers(0, 20, (30, 2)))
        sizes = dict(enumerate((rng.integers(0, 55, 30) ** 2).tolist()))
        uses = [{b for b in sizes if i in lives[b]} for i in range(20)]
        offsets, size = memory_planning.plan_buffers(uses, sizes)
        for i in range(20):
            taken = np.zeros(size, int)
            for b in np.flatnonzero((lives[:, 0] <= i) & (i <= lives[:, 1])):
                assert offsets[b] + sizes[b] <= size
                taken[offsets[b] : offsets[b] + sizes[b]] += 1
            assert taken.max(initial=0) <= 1


def test_costly_work_is_done_once_and_cheap_work_again():
    calls = [map_("add", 1, 0, 1.0), map_("exp", 2, 1), map_("add", 3, 0, 1.0), map_("exp", 4, 3)]
    kept = simplify.eliminate_common_subexpressions(
        [*calls, map_("sin", 5, 4)], private={1, 2, 3, 4}
    )
    assert kept == [*calls[:3], map_("sin", 5, 2)]


@pytest.mark.parametrize(
    "between",
    [map_("sin", 0, 0), map_("sin", 1, 1), Call("call", (print, 1, ref(7))), map_("sin", 2, 0)],
)
def test_work_is_done_again_if_its_input_or_a_result_may_have_changed(between):
    calls = [map_("exp", 1, 0), between, map_("exp", 2, 0)]
    assert simplify.eliminate_common_subexpressions(calls, private={1, 2}) == calls


def test_zeros_of_two_signs_are_two_numbers():
    calls = [map_("power", 1, 0.0, 0), map_("power", 2, -0.0, 0)]
    assert simplify.eliminate_common_subexpressions(calls, private={1, 2}) == calls


def test_maps_fuse_from_two_sides_and_across_a_reshape():
    calls = [map_("exp", 2, 0), matmul(3, 0, 1), map_("add", 4, 2, 3)]
    assert names(fuse.fuse(calls)) == ["matmul+exp+add"]
    flat = [Ref(buffer, 0, (16,), (4,), np.dtype("f")) for buffer in (4, 3)]
    assert fuse.fuse([calls[1], map_("exp", *flat)]) == [[calls[1], map_("exp", 4, 3)]]


def test_many_fused_maps_take_few_tiles():
    (group,) = fuse.keep_in_tiles([[map_("exp", i + 1, i) for i in range(20)]], set(range(1, 20)))
    assert {x for call in group for x in call.args if isinstance(x, Tile)} == {tile(1)}


def test_only_steps_that_keep_to_their_rows_share_a_loop():
    def large(buffer, shape=(256, 256), strides=(1024, 4)):
        return Ref(buffer, 0, shape, strides, np.dtype("f"))

    def iterations(*calls):
        return [stage.iterations for stage in loops.find_loops([[call] for call in calls])]

    exp, totals = map_("exp", large(1), large(0)), large(2, (256, 1), (4, 0))
    divide = map_("divide", large(3), large(1), totals)
    assert iterations(exp, Call("reduce", ("sum", totals, large(1))), divide) == [8]
    assert iterations(exp, Call("reduce", ("sum", large(2, (1, 256), (0, 4)), large(1)))) == [1, 1]
    assert iterations(exp, map_("sin", large(3), large(1, strides=(4, 1024)))) == [1, 1]
    assert iterations(exp, map_("add", large(3), large(1), large(1, (256,), (4,)))) == [1, 1]
