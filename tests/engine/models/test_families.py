import re
from pathlib import Path

from engine.models.spec import FAMILIES
from engine.models.vision import VISION_FAMILIES
from tests import vision


def test_the_docs_list_every_family_and_its_inputs():
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \| [^|]+ \| native \| ([^|]+) \|", page, re.MULTILINE))
    assert listed == dict.fromkeys(FAMILIES, "text") | dict.fromkeys(VISION_FAMILIES, "text, pictures, video")
    assert set(vision.FAMILIES) == set(VISION_FAMILIES)  # so each has its parity tests
