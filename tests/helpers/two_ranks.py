"""One rank of a real job on two. Rank 1 changes a bias by itself after step 4, and meets a NaN in step 8."""

import os
import sys
from pathlib import Path

import torch
from recorded_training import Net, batch

import tfdebug

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
torch.set_num_threads(1)
net = Net()
model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.AdamW(net.parameters(), lr=0.01)
torch.manual_seed(rank)
with tfdebug.record(model, folder / "debug", optimizer=optimizer, dumps={"weights": tfdebug.Trigger(every=3)}):
    for step in range(1, 9):
        net.blocks[1][2].armed = "forward" if rank and step == 8 else None
        x, y = batch(1000 * rank + step)
        (model(x) - y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank and step == 4:
            net.head.bias.data += 1e-3
        if step in (3, 6):
            (folder / f"step{step}").mkdir(exist_ok=True)
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
            torch.save(state | {"step": step}, folder / f"step{step}" / f"rank_{rank}.pt")
torch.distributed.destroy_process_group()
