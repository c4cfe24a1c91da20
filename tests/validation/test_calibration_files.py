"""Whatever a fit may find can be stored and read again."""

import pytest

import perfmodel as pm
from perfmodel.constants import priors, save_calibration


@pytest.mark.parametrize("end", ["low", "value", "high"])
def test_every_constant_survives_a_file_anywhere_in_its_bounds(end, tmp_path):
    values = {name: getattr(prior, end) for name, prior in priors().items()}
    save_calibration(values, tmp_path / "calibration.json")
    loaded = pm.load_calibration(tmp_path / "calibration.json")
    assert loaded.values == pytest.approx(values, rel=1e-3, abs=0)
