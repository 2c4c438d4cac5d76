"""MTP layers and EAGLE-3 heads draft what `speculators` does, whose logits record.py has stored."""

import numpy as np
import pytest

from tests.drafters import drafting
from tests.engine.runtime.drafters.record import DRAFTS, EAGLE, MTP, PROMPT, RECORDED, write_eagle_case, write_mtp_case
from tests.engine.runtime.driving import Job, prompts, run, running


def write_case(folder, case):
    """Returns the engine's settings."""
    if case in MTP:
        write_mtp_case(folder, case)
        return drafting("NEXTN")
    write_eagle_case(folder, case)
    return drafting("EAGLE3", folder / "head")


@pytest.mark.parametrize("case", [*MTP, *EAGLE])
def test_chunked_from_a_cached_prefix_and_beside_another_request(case, tmp_path, draft_logits):
    expected = np.load(RECORDED)[case]
    with running(tmp_path, **write_case(tmp_path, case), chunked_prefill_size=24) as core:
        for beside in ([], [Job(*prompts(5, seed=1), max_new_tokens=DRAFTS + 2)]):
            draft_logits.clear()
            job, *_ = run(core, Job(PROMPT, max_new_tokens=DRAFTS + 2), *beside)
            # The other request may draft first, and in either row.
            rows = np.concatenate(draft_logits)
            for each in expected:
                assert np.isclose(rows, each, atol=1e-4).all(1).any()
    assert job.request.cached_tokens >= 16


def test_a_reduced_vocabulary_leaves_the_first_tokens_logits(tmp_path, draft_logits):
    expected = np.load(RECORDED)["qwen3_5_text"][0]
    with running(tmp_path, **write_case(tmp_path, "qwen3_5_text"), speculative_draft_vocab_size=100) as core:
        run(core, Job(PROMPT))
    np.testing.assert_allclose(draft_logits[0][0, :100], expected[:100], atol=1e-4)
    assert all(np.isneginf(each[:, 100:]).all() for each in draft_logits)
