"""Traces and snapshots: real ones from torch's profiler on the CPU, and made-up ones for what needs a GPU."""

import json
import pickle
import time
import warnings
from pathlib import Path

import torch

MIB = 2**20


class _Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(1e-4)
        return torch.randn(16), index % 4


def profile_training(on_ready, steps=6, after_step=lambda: None, **settings):
    """Returns the profiler, which has handed its one cycle to `on_ready`."""
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    optimizer, batches = torch.optim.AdamW(model.parameters()), iter(torch.utils.data.DataLoader(_Rows(), 4))
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(schedule=schedule, on_trace_ready=on_ready, **settings) as profiler:
            for _ in range(steps + 1):
                inputs, labels = next(batches)
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                after_step()
                profiler.step()
    return profiler


def export_to(path):
    return lambda profiler: profiler.export_chrome_trace(str(path))


def span(name, start, stop, cat="cpu_op", pid=100, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": stop - start, "args": args}


def kernel(name, start, stop, cat="kernel", device=0, stream=7, **args):
    return span(name, start, stop, cat, device, stream, **args)


def steps_of(*lengths):
    """Each step holds one operator, which takes half of it."""
    events, start = [], 0
    for number, length in enumerate(lengths, 1):
        events.append(span(f"ProfilerStep#{number}", start, start + length, "user_annotation"))
        events.append(span("aten::mm", start, start + length / 2))
        start += length
    return events


def write_trace(path, events):
    Path(path).write_text(json.dumps({"schemaVersion": 1, "traceEvents": events, "traceName": "made up"}))
    return path


def frames(*places):
    return [{"filename": filename, "line": line, "name": name} for filename, line, name in places]


class Allocator:
    """Writes a snapshot in torch's layout. Each allocation takes a segment of whole MiB, which is kept for reuse."""

    def __init__(self):
        self.segments, self.live, self.entries, self.annotations = {}, {}, [], []

    def note(self, action, size, stack=(), **more):
        entry = {"action": action, "size": size, "stream": 0, "frames": list(stack), "time_us": len(self.entries)}
        self.entries.append(entry | more)

    def allocate(self, size, line=1, room=None):
        stack = frames(("/lib/torch/nn/modules/linear.py", 9, "forward"), ("/job/train.py", line, "step"))
        room = room or -(-size // MIB) * MIB
        address = next((at for at, has in self.segments.items() if has == room and at not in self.live), None)
        if address is None:
            address = 2**40 + sum(self.segments.values())
            self.segments[address] = room
            self.note("segment_alloc", room, addr=address)
        self.live[address] = size, stack
        self.note("alloc", size, stack, addr=address)
        return address

    def free(self, address):
        size, stack = self.live.pop(address)
        for action in ("free_requested", "free_completed"):
            self.note(action, size, stack, addr=address)

    def end_step(self):
        mark = {"name": "Optimizer.step#AdamW.step", "device": 0, "time_us": len(self.entries) - 1}
        self.annotations += [mark | {"stage": "START"}, mark | {"stage": "END"}]

    def snapshot(self):
        segments = []
        for address, room in self.segments.items():
            size, stack = self.live.get(address, (0, []))
            rounded = -(-size // 512) * 512
            blocks = [
                {"size": rounded, "requested_size": size, "state": "active_allocated", "frames": stack},
                {"size": room - rounded, "requested_size": 0, "state": "inactive", "frames": []},
            ]
            blocks = [block for block in blocks if block["size"]]
            segments.append({"device": 0, "address": address, "total_size": room, "stream": 0, "blocks": blocks})
        return {"segments": segments, "device_traces": [self.entries, []], "external_annotations": self.annotations}

    def save(self, path="snapshot.pickle"):
        Path(path).write_bytes(pickle.dumps(self.snapshot()))
        return path


def training_allocator(steps=6, leak=0):
    """Weights from line 10, optimizer state from line 30, activations from line 20 and what leaks from line 40."""
    allocator = Allocator()
    allocator.allocate(40_000_001, line=10)
    for step in range(steps):
        activations = [allocator.allocate(size, line=20) for size in (30_000_000, 5_000_000)]
        if leak:
            allocator.allocate(leak, line=40)
        for address in activations:
            allocator.free(address)
        if not step:
            allocator.allocate(80_000_000, line=30)
        allocator.end_step()
    return allocator
