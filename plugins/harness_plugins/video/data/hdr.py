"""HDR and wide-gamut pictures, which phones record by default, on an SDR screen. The constants are BT.2100's."""

import numpy as np
from numpy.typing import NDArray

PQ, HLG = 16, 18
"""FFmpeg's numbers for the two HDR transfer functions."""
WHITE = 203
"""The nits of a sheet of white paper in HDR (BT.2408)."""
KNEE = 0.75
"""The share of white above which highlights are compressed."""

LUMINANCE = (0.2627, 0.6780, 0.0593)
BT2020_TO_BT709 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
P3_TO_BT709 = ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983))
WIDE_GAMUTS = {9: BT2020_TO_BT709, 12: P3_TO_BT709}
"""By FFmpeg's number for their primaries."""


def narrow_gamut(pixels: NDArray[np.uint8], primaries: int) -> NDArray[np.uint8]:
    """SDR RGB in one of the `WIDE_GAMUTS`, `[H, W, 3]`, as BT.709."""
    light = (pixels.astype(np.float32) / 255) ** 2.4 @ np.array(WIDE_GAMUTS[primaries], np.float32).T
    return np.asarray(np.rint(light.clip(0, 1) ** (1 / 2.4) * 255), np.uint8)


def tone_map(pixels: NDArray[np.uint16], transfer: int) -> NDArray[np.uint8]:
    """BT.2020 RGB, `[H, W, 3]`, as BT.709."""
    signal = pixels.astype(np.float32) / 65535
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = np.maximum(nits @ np.array(BT2020_TO_BT709, np.float32).T / WHITE, 0)
    light = np.where(light > KNEE, KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)), light)
    return np.asarray(np.rint(light ** (1 / 2.4) * 255), np.uint8)


def _pq_nits(signal: NDArray[np.floating]) -> NDArray[np.floating]:
    power = signal ** (1 / 78.84375)
    return 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: NDArray[np.floating]) -> NDArray[np.floating]:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    luminance = scene @ np.array(LUMINANCE, np.float32)
    return np.asarray(1000 * luminance[..., None] ** 0.2 * scene)
