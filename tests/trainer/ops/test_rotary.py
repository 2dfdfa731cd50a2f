import numpy as np

from meshwright.layers.rotary import rotary_frequencies
from meshwright.spec.model import parse_model


def test_llama_3_keeps_short_waves_slows_long_ones_and_blends_between():
    plain = 500000.0 ** -(np.arange(64) / 64)
    wavelengths = 2 * np.pi / plain
    blend = (8192 / wavelengths - 1) / (4 - 1)
    between = (1 - blend) * plain / 8 + blend * plain

    expected = np.select([wavelengths < 8192 / 4, wavelengths > 8192], [plain, plain / 8], between)

    np.testing.assert_allclose(
        rotary_frequencies(parse_model({"preset": "llama3.1-8b"}).attention().rotary), expected, rtol=1e-12
    )
