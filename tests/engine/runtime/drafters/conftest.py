import pytest

from engine.runtime.drafting import _Vocabulary
from engine.scheduling.drafts import DeviceDrafts


@pytest.fixture
def draft_logits(monkeypatch):
    """Those of every draft, as they are made."""
    found, logits = [], _Vocabulary.logits

    def keeping(self, hidden):
        result = logits(self, hidden)
        found.append(self._device.download(result))
        return result

    monkeypatch.setattr(_Vocabulary, "logits", keeping)
    return found


@pytest.fixture
def rounds(monkeypatch):
    """How many tokens were drafted in each, and how many of those held."""
    found, report = [], DeviceDrafts.report

    def keeping(self, request, drafted, accepted):
        found.append((drafted, accepted))
        report(self, request, drafted, accepted)

    monkeypatch.setattr(DeviceDrafts, "report", keeping)
    return found


@pytest.fixture
def never_backing_off(monkeypatch):
    monkeypatch.setattr("engine.scheduling.drafts.LEAST_CHANCE", 0)
