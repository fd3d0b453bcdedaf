"""Made-up power logs, spelled as nvidia-smi spells them."""

from datetime import datetime, timedelta

import numpy as np

START = datetime(2025, 3, 1, 12)
FIELDS = "timestamp,index,power.draw"
_UNITS = {"power.draw": "W", "power.limit": "W", "utilization.gpu": "%"}


def draws(count=120, gpus=2, seed=0):
    """Watts, a row for each round."""
    return np.random.default_rng(seed).uniform(60, 400, (count, gpus)).round(2)


def smi_lines(watts, seconds=None, fields=FIELDS, header=True, units=True, start=START, lag=0.004):
    """A string in `watts` is written as it is. Each GPU is read `lag` seconds after the one before."""
    names = fields.split(",")
    lines = [", ".join(f"{n} [{_UNITS[n]}]" if n in _UNITS else n for n in names)] * header
    for second, row in zip(range(len(watts)) if seconds is None else seconds, watts, strict=True):
        for index, value in enumerate(row):
            stamp = start + timedelta(seconds=float(second) + lag * index)
            cells = {
                "timestamp": f"{stamp:%Y/%m/%d %H:%M:%S.%f}"[:-3],
                "index": str(index),
                "uuid": f"GPU-{index:08x}-b3e7-abfc-0555-6f654cee60a5",
                "name": "NVIDIA A100-SXM4-80GB",
                "power.draw": value if isinstance(value, str) else f"{value:.2f}" + " W" * units,
                "power.limit": "400.00" + " W" * units,
                "utilization.gpu": "97" + " %" * units,
            }
            lines.append(", ".join(cells[name] for name in names))
    return lines


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def kwh(watts, seconds=None):
    """NumPy's trapezoid rule, over all the GPUs."""
    return float(np.trapezoid(np.array(watts, np.float64), seconds, axis=0).sum()) / 3.6e6
