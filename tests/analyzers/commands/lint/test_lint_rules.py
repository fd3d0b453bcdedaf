"""A line that ends in `#!` must get the rule's finding, and no other line any."""

from textwrap import dedent

import pytest

from tfdebug import lint

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"

CASES = {
    "missing-zero-grad": {
        "none in the loop": """
            adam = torch.optim.Adam(model.parameters())
            for epoch in epochs:
                adam.zero_grad()
                for x in data:
                    model(x).backward()
                    adam.step()  #!
        """,
        "accumulation": """
            for x in data:
                for part in x:
                    scaler.scale(model(part)).backward()
                scaler.step(optimizer)
                model.zero_grad(set_to_none=True)
        """,
        "only the other optimizer's": """
            for x in data:
                opt_d.zero_grad()
                d_loss.backward()
                opt_d.step()
                g_loss.backward()
                opt_g.step()  #!
        """,
        "by hand, in a helper": """
            def clear(model):
                for p in model.parameters():
                    p.grad = None
            for x in data:
                clear(model)
                loss.backward()
                optimizer.step()
        """,
        "a function that is called from a loop": """
            def train_step(x):
                accelerator.backward(model(x))
                optimizer.step()  #!
            def once(x):
                model(x).backward()
                optimizer.step()
            for x in data:
                train_step(x)
        """,
        "engines that reset by themselves": """
            import torch.distributed.autograd as dist_autograd
            for x in data:
                engine.backward(engine(x))
                engine.step()
            for x in data:
                dist_autograd.backward(context, [loss])
                opt.step(context)
            for x in data:
                opt = torch.optim.SGD([x])
                model(x).backward()
                opt.step()
        """,
        "only the other model's": """
            optimizerD = torch.optim.Adam(netD.parameters())
            optimizerG = torch.optim.Adam(netG.parameters())
            for x in data:
                netD.zero_grad()
                errD.backward()
                optimizerD.step()
                label.fill_(1)
                errG.backward()
                optimizerG.step()  #!
        """,
        "a model within the other": """
            opt_body = torch.optim.Adam(model.parameters())
            opt_head = torch.optim.Adam(head.parameters())
            for x in data:
                model.zero_grad()
                loss.backward()
                opt_body.step()
                opt_head.step()
        """,
        "Lightning by hand, with two optimizers": """
            class M(L.LightningModule):
                def training_step(self, b, i):
                    g_opt, d_opt = self.optimizers()
                    d_opt.zero_grad()
                    self.manual_backward(errD)
                    d_opt.step()
                    self.manual_backward(errG)
                    g_opt.step()  #!
        """,
        "closures": """
            lbfgs = torch.optim.LBFGS(model.parameters())
            def forgets():
                model(x).backward()
            def resets():
                lbfgs.zero_grad()
                model(x).backward()
            for x in data:
                lbfgs.step(forgets)  #!
            for x in data:
                lbfgs.step(resets)
            for x in data:
                model(x).backward()
                optimizer.step(resets)
        """,
        "other ways to reset": """
            for x in data:
                loss = model(x)
                loss.backward()
                optimizer.first_step(zero_grad=True)
                model(x).backward()
                optimizer.step(zero_grad=True)
            for x in data:
                w.grad.fill_(0)
                loss.backward()
                optimizer.step()
            for x in data:
                for opt in optimizers:
                    opt.zero_grad()
                loss.backward()
                for opt in optimizers:
                    opt.step()
                opt_head.step()
            base = torch.optim.Adam(p)
            opt = Lookahead(base)
            for x in data:
                opt.zero_grad()
                loss.backward()
                if warm:
                    base.step()
                else:
                    opt.step()
        """,
    },
    "clip-before-unscale": {
        "too late": """
            from torch.nn.utils import clip_grad_norm_ as clip
            scaler.scale(loss).backward()
            clip(model.parameters(), 1)  #!
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
        """,
        "in order": """
            scaler.scale(loss).backward()
            if limit:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), limit)
            scaler.step(optimizer)
        """,
        "the branch without a scaler": """
            if amp:
                scaler.scale(loss).backward()
            else:
                loss.backward()
            if amp:
                scaler.step(optimizer)
            else:
                nn.utils.clip_grad_value_(model.parameters(), 1)
        """,
        "a scaled limit": """
            scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale())
            scaler.step(optimizer)
        """,
        "a scaled loss with a name": """
            for x in data:
                optimizer.zero_grad()
                scaled = scaler.scale(loss)
                scaled.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)  #!
                scaler.step(optimizer)
        """,
        "a scaler that is off": """
            scaler = torch.amp.GradScaler(enabled=False)
            scaler.scale(l).backward()
            nn.utils.clip_grad_norm_(G.parameters(), 1)
            scaler.step(opt)
        """,
        "only to get the norm": """
            scaler.scale(l).backward()
            norm = nn.utils.clip_grad_norm_(G.parameters(), float("inf"))
            scaler.step(opt)
        """,
    },
    "softmax-before-loss": {
        "in the loop": """
            out = model(x)
            F.cross_entropy(out, y)
            out = out.softmax(-1)
            F.cross_entropy(out.view(-1, 10), y)  #!
            F.cross_entropy(F.log_softmax(model(x)), y)
        """,
        "in the model, through parameters": """
            class Net(nn.Module):
                def __init__(self):
                    self.head = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1))
                def forward(self, x):
                    return self.head(x)
            def train(model, criterion):
                return criterion(model(x), y)  #!
            train(Net().to("cuda"), nn.CrossEntropyLoss())
        """,
        "only when evaluating, in attention, or as the target": """
            class Net(nn.Module):
                def forward(self, x):
                    x = F.softmax(x, -1) @ x
                    return x if self.training else F.softmax(x, -1)
            F.cross_entropy(Net()(x), teacher.softmax(-1))
        """,
        "in a module that has its own loss": """
            class Net(L.LightningModule):
                def forward(self, x):
                    return F.softmax(self.l(x), dim=1)
                def training_step(self, b, i):
                    return F.cross_entropy(self(x), y)  #!
                def validation_step(self, b, i):
                    return F.cross_entropy(self.forward(x), y)  #!
        """,
        "in one of a wrapped model's results": """
            class Critic(nn.Module):
                def forward(self, x):
                    return self.score(x), self.label(x).softmax(1)
            score, label = nn.DataParallel(Critic())(x)
            F.cross_entropy(score, y)
            F.cross_entropy(label, y)  #!
        """,
        "in a function": """
            def predict(x):
                return F.softmax(model(x), 1)
            F.cross_entropy(predict(x), y)  #!
        """,
    },
    "loss-keeps-graph": {
        "summed and collected": """
            total = 0
            for x in data:
                loss = model(x)
                (loss / steps).backward()
                total += loss * len(x)  #!
                history["train"].append(loss)  #!
                mean = 0.9 * mean + 0.1 * loss  #!
                count += steps
                safe += loss.item() + loss.detach() + float(loss)
                with torch.no_grad():
                    safe += loss
                loss = loss.item()
                safe += loss
        """,
        "a sum that is trained on": """
            for x in data:
                loss = model(x)
                loss.backward(retain_graph=True)
                total += loss
            total.backward()
        """,
        "a total of one batch": """
            for x in data:
                parts = []
                loss = model(x)
                parts.append(loss)
                loss.backward()
        """,
        "within a record, until it is detached": """
            for x in data:
                loss = model(x)
                loss.backward()
                history.append({"step": step, "loss": loss})  #!
                history += [loss]  #!
                loss.detach_()
                history += [loss]
        """,
        "started anew at each step, or less often": """
            for index, x in enumerate(data):
                loss = model(x)
                of_step += loss
                of_many += loss  #!
                loss.backward()
                if index % 4 == 3:
                    if is_finite:
                        optimizer.step()
                    optimizer.zero_grad()
                    of_step = 0
                if index % 1000 == 0:
                    of_many = 0
        """,
        "the parts of one batch": """
            for x in data:
                parts = []
                for m in x:
                    loss = model(m)
                    loss.backward()
                    parts.append(loss)
                log(sum(parts).item())
                optimizer.step()
                optimizer.zero_grad()
        """,
    },
    "scheduler-before-optimizer": {
        "at the start of the epoch": """
            def train():
                optimizer.step()
            decay = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            for epoch in epochs:
                model.train()
                decay.step()  #!
                train()
        """,
        "if there is one": """
            for x in data:
                if scheduler is not None:
                    scheduler.step()  #!
                optimizer.step()
        """,
        "after it, on purpose, or of noise": """
            for epoch in epochs:
                if epoch > 0:
                    scheduler.step()
                scheduler.step(epoch)
                for x in data:
                    noise_scheduler.step(noise, t, x)
                    optimizer.step()
                    scheduler.step()
                    other_optimizer.step()
        """,
        "after only the other optimizer": """
            sched_g = torch.optim.lr_scheduler.StepLR(opt_g, 1)
            for x in data:
                opt_d.step()
                sched_d.step()
                sched_g.step()  #!
                opt_g.step()
        """,
        "of something other than the rate": """
            for x in data:
                temperature_scheduler.step()
                noise_scheduler.step()
                optimizer.step()
        """,
    },
    "saved-wrapper": {
        "each way to unwrap": """
            from torch.nn.parallel import DistributedDataParallel as DDP
            plain = model = Net()
            model = DDP(torch.compile(model))
            torch.save(model.state_dict(), path)  #!
            state = {"model": model.module.state_dict()}  #!
            torch.save(state, path)
            torch.save(model.module._orig_mod.state_dict(), path)
            torch.save(plain.state_dict(), path)
            print(model.state_dict())
        """,
        "only if distributed": """
            model = Net()
            if distributed:
                model = nn.DataParallel(model)
            raw = model.module if distributed else model
            torch.save(raw.state_dict(), path)
            if distributed:
                torch.save(model.module.state_dict(), path)
            else:
                torch.save(model.state_dict(), path)
        """,
        "loaded before it is wrapped": """
            class Trainer:
                def __init__(self, model):
                    self.model = model
                    self.load()
                    self.model = nn.DataParallel(self.model)
                def load(self):
                    self.model.load_state_dict(state)
                def save(self):
                    torch.save(self.model.state_dict(), path)  #!
        """,
        "on purpose": """
            model = torch.compile(Net())
            torch.save(model.state_dict(), path)
            state = {name.removeprefix("_orig_mod."): value for name, value in torch.load(path).items()}
            other = nn.DataParallel(Net())
            other.load_state_dict(state)
            torch.save(other.state_dict(), path)
        """,
        "options that the script refuses together": """
            if args.export and args.distributed:
                raise ValueError
            if args.distributed:
                model = nn.DataParallel(model)
            if args.export:
                torch.save(model.state_dict(), path)
        """,
        "resumed by a helper from another file": """
            model = nn.DataParallel(Net())
            utils.restart_from_checkpoint(path, student=model)
            torch.save(model.state_dict(), path)
        """,
        "resumed before it is wrapped": """
            model = Net()
            utils.load_checkpoint(path, model)
            model = nn.DataParallel(model)
            torch.save(model.state_dict(), path)  #!
        """,
    },
    "unsafe-load": {
        "under any name": """
            import torch as th, other
            from torch import load as read
            fetch = th.load
            th.load(path, weights_only=False)  #!
            read(path, weights_only=False)  #!
            fetch(path, weights_only=False)  #!
            other.load(path, weights_only=False)
            torch.load(path, weights_only=True), torch.load(path), torch.load(path, weights_only=args.safe)
        """,
        "by a star": """
            from torch import *
            load(path, weights_only=False)  #!
        """,
    },
}


@pytest.mark.parametrize(("rule", "case"), [(rule, case) for rule, cases in CASES.items() for case in cases])
def test_the_marked_lines_are_found_and_no_others(tmp_path, rule, case):
    text = IMPORTS + dedent(CASES[rule][case])
    (tmp_path / "train.py").write_text(text)
    marked = [(rule, number) for number, line in enumerate(text.splitlines(), 1) if line.endswith("#!")]
    report = lint(tmp_path)
    assert ([(finding.rule, finding.line) for finding in report.findings], report.complete) == (marked, True)
