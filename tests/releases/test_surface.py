from pathlib import Path

from tests.releases.surface import surface

RELEASED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
REQUIRED = " is required"


def test_every_released_name_argument_flag_and_key_is_still_there():
    assert sorted(line for line in RELEASED - surface() if not line.endswith(REQUIRED)) == []


def test_nothing_released_has_gained_a_required_argument():
    def owner(line):
        return line.partition("(")[0] if "(" in line else " ".join(line.split()[:2])

    owners = set(map(owner, RELEASED))
    assert [line for line in surface() - RELEASED if line.endswith(REQUIRED) and owner(line) in owners] == []
