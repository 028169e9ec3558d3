import itertools

import pytest

from tests.engine.rig import Rig


@pytest.fixture
def make_rig(tmp_path):
    rigs, numbers = [], itertools.count()

    def make(*arguments, **options):
        rigs.append(Rig(tmp_path / f"home-{next(numbers)}", *arguments, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()
