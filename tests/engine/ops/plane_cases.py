"""A head in two planes: the same weights as in one, and only the likeliest tokens refined."""

import pytest
import torch

from engine.memory.packing import GREEDY_SETS, REFINED_IN_A_SET, REFINED_SETS, plane_buffers
from engine.ops.interface import Norm
from engine.ops.packed import packed_in
from engine.ops.reference.loading import empty_packed
from tests.engine.ops.loading_and_logits_cases import REFERENCE, assert_same_bytes, normal


def empty_planes(rows, columns, dtype, device):
    buffers = plane_buffers(rows, columns, 64, str(dtype).removeprefix("torch."))
    parts = {name: torch.empty(each.shape, dtype=getattr(torch, each.dtype)) for name, each in buffers.items()}
    return packed_in({name: part.to(device) for name, part in parts.items()}, 8, rows)


def stored(compare, values, out):
    compare.ops.store(values.to(compare.device), out)
    return out


def refined(compare, logits, columns, sets):
    """By the back end and by the reference. The rows lie in wider ones, as a drafter's do."""
    rows, vocabulary = logits.shape
    low = empty_packed(vocabulary, columns, 4, 64, compare.dtype, compare.device)
    REFERENCE.store(normal(vocabulary, columns).mul_(columns**-0.5).to(compare.device), low)
    x, weight = (
        each.to(compare.device, compare.dtype) for each in (3 * normal(rows, columns), 1 + normal(columns) / 4)
    )
    results = []
    for ops in (compare.ops, REFERENCE):
        wide = torch.nn.functional.pad(logits, (0, 3)).to(compare.device)
        ops.refine(x, Norm(weight, 1e-2), low, wide[:, :vocabulary], sets)
        assert not wide[:, vocabulary:].any()
        results.append(wide[:, :vocabulary].cpu())
    return results


class PlaneCases:
    def test_planes_are_stored_as_the_reference_stores_them(self, compare):
        values = normal(37, 640).bfloat16()
        found = stored(compare, values, empty_planes(37, 640, compare.dtype, compare.device))
        REFERENCE.store(values, expected := empty_planes(37, 640, compare.dtype, "cpu"))
        assert_same_bytes(found, expected)
        assert_same_bytes(found.low, expected.low)

    def test_planes_embed_to_the_same_bits_as_a_whole_table(self, compare):
        values, shape = normal(37, 2112), (37, 2112, compare.dtype, compare.device)
        tables = empty_planes(*shape), empty_packed(*shape[:2], 8, 64, *shape[2:])
        batch, results = compare._batch([(37, 37)]), []
        batch.tokens[:, 0] = torch.arange(37)
        for table in tables:
            results.append(compare._nans(37, 2112))
            compare.ops.embed(stored(compare, values, table), batch, batch.pages, compare._ints([0] * 48), results[-1])
        assert torch.equal(*results)

    @pytest.mark.parametrize(("rows", "vocabulary", "columns"), [(2, 7013, 64), (1, 1001, 576)])
    @pytest.mark.parametrize("sets", [GREEDY_SETS, REFINED_SETS])
    def test_refining_the_likeliest(self, compare, sets, rows, vocabulary, columns):
        logits = normal(rows, vocabulary).mul_(4).round_()  # with many ties
        found, expected = refined(compare, logits, columns, sets)
        torch.testing.assert_close(found, expected, atol=0.06, rtol=0)
        changed, room = found != logits, sets * REFINED_IN_A_SET
        assert changed.sum(1).tolist() == [min(vocabulary, room)] * rows
        assert changed.gather(1, logits.topk(REFINED_IN_A_SET).indices).all()

    @pytest.mark.parametrize("rows", [1, 19])
    def test_refining_every_token(self, compare, rows):
        torch.testing.assert_close(*refined(compare, normal(rows, 301), 128, sets=None), atol=0.06, rtol=0)

    def test_refining_hides_no_nan(self, compare):
        logits = normal(1, 40)
        logits[0, 7] = torch.nan
        found, _ = refined(compare, logits, 64, REFINED_SETS)
        assert found.isnan().nonzero().tolist() == [[0, 7]]
