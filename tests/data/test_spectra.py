"""The positive control's images are as DiMAE assumes."""

import numpy as np
import pytest

from udg_bench.data.datasets import synthetic


@pytest.mark.parametrize("domain", synthetic.FILTERS)
def test_a_domain_changes_the_amplitudes_of_a_shape_and_keeps_its_phases(domain, monkeypatch):
    shape = next(iter(synthetic.SHAPES))
    drawn = np.fft.rfft2(np.asarray(synthetic.draw_spectra(domain, shape, "a"))[..., 0])
    monkeypatch.setattr(synthetic, "_gain", lambda domain: np.arange(64 * 33).reshape(64, 33) > 0)  # no filter
    plain = np.fft.rfft2(np.asarray(synthetic.draw_spectra(domain, shape, "a"))[..., 0])
    strongest = np.argsort(np.abs(drawn), axis=None)[-41:-1]  # without the mean
    ratios = drawn.flat[strongest] / plain.flat[strongest]
    assert np.median(np.abs(np.angle(ratios))) < 0.05
    assert np.abs(ratios).max() > 1.3 * np.abs(ratios).min()


def test_the_table_says_that_it_is_a_positive_control(cli, monkeypatch):
    monkeypatch.setattr(synthetic, "PER_SPLIT", {"train": 2, "val": 1})
    result = cli("run", "--method=no-pretrain", "--protocol=positive-control", "--preset=smoke", "--fractions=5")
    assert "built to suit DiMAE" in " ".join(result.stdout.split())
