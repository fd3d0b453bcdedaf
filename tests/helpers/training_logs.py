"""Made-up training runs, as columns, as rows and as reports."""

import struct

import numpy as np

from tfdebug.analyzers.commands.dynamics.analyze import judge_log
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders.training.logs.log import Log, Series


def falling(count=400, noise=0.03, seed=0):
    """From 6 to 2, where it has settled by half way."""
    level = 2 + 4 * np.exp(-12 * np.linspace(0, 1, count))
    return level * np.exp(np.random.default_rng(seed).normal(0, noise, count))


def norms(count=400, seed=1):
    return np.exp(np.random.default_rng(seed).normal(0, 0.2, count))


def warmed(decay, count=400, warmup=20, peak=1e-3):
    """`decay` maps the progress after the warm-up, from 0 to 1, to a share of the peak."""
    return peak * np.concatenate([np.arange(warmup) / max(warmup, 1), decay(np.linspace(0, 1, count - warmup))])


def cosine(progress):
    return (1 + np.cos(np.pi * progress)) / 2


def series(name, values, every=1):
    return Series(name, every * np.arange(1, len(values) + 1), np.array(values, np.float64))


def log_of(loss, evaluation=None, resumed_at=(), metrics=(), **columns):
    """Index i is step i + 1. The evaluations are spread evenly over the run."""
    named = {name: series(name, values) for name, values in {"loss": loss, **columns}.items()}
    evaluations = [] if evaluation is None else [series("eval_loss", evaluation, len(loss) // len(evaluation))]
    everything = [*named.values(), *evaluations, *metrics]
    return Log(metrics=everything, eval_losses=evaluations, resumed_at=list(resumed_at), **named)


def judged(loss, against=None, gate=None, **columns):
    return judge_log(log_of(loss, **columns), ["log"], gate or Gate(), against)


def rows_of(**columns):
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    return [{"step": step, **dict(zip(columns, row, strict=True))} for step, row in enumerate(rows, 1)]


def scalar_event(tag, step, value):
    """One record of a TensorBoard event file, for a step under 16,384."""

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def checked(data):
        crc = 0xFFFFFFFF
        for byte in data:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        crc ^= 0xFFFFFFFF
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    summary = field(1, field(1, tag.encode()) + struct.pack("<Bf", 0x15, value))
    event = struct.pack("<BdBBB", 0x09, 1.7e9 + step, 0x10, step & 127 | 128, step >> 7) + field(5, summary)
    return checked(struct.pack("<Q", len(event))) + checked(event)
