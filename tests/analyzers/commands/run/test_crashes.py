import gzip
import time
from itertools import chain

import numpy as np
import pytest
from job_outputs import (
    BAD_INDEX,
    GPU_MEMORY,
    backdate,
    bar,
    nccl_timeout,
    slurm_stop,
    steps,
    torchrun_summary,
    traceback,
    write,
)
from training_logs import falling
from training_runs import from_step, healthy_rows, trainer_run, trajectory, write_jsonl

import tfdebug
from tfdebug.loaders.training.output import tail

from support import cli, save

CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
WORKER = "RuntimeError: DataLoader worker (pid 12674) is killed by signal: Killed."
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:6341."
OOM_KILL = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=4711.0. Some of the step tasks have been OOM Killed.\n"
)
CALL_STACK = 'Call stack:\n  File "train.py", line 9, in <module>\n    log.info("%d", None)\nMessage: "%d"\n'
SPAWNED = "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 2 terminated with the following error:"
RAY = (
    "Error executing job with overrides: ['trainer.total_epochs=1']\n"
    + traceback("ray.exceptions.RayTaskError(ValueError): \x1b[36mray::TaskRunner.run()\x1b[39m (pid=7)", "main")
    + '  File "/home/me/reward.py", line 9, in score\n    return float(answer)\nValueError: no number\n'
)


def ending_of(folder, files, **options):
    return tfdebug.run(write(folder, files), **options).summary.ending


def ranked(rank, error=BAD_INDEX):
    return traceback(error, prefix=f"[rank{rank}]: ")


@pytest.mark.parametrize(
    ("end", "kind", "says"),
    [
        (traceback(), "exception", "model.py:7 in forward: IndexError"),
        (traceback("my.BadBatch: no labels"), "exception", "my.BadBatch: no labels"),
        (traceback().partition("IndexError")[0], "exception", "cut off"),
        ('  File "train.py", line 3\n    x = (\n        ^\nSyntaxError: never closed\n', "exception", "train.py:3"),
        (traceback(outermost="main"), "exception", "caught and printed"),
        (traceback() + "Training finished\n", "exception", "IndexError"),
        (traceback() + "wandb: Run summary:\nwandb:   aux_loss 0.1\nwandb: train/loss 2.7\n", "exception", "Index"),
        (traceback() + "COMET INFO:     aux_loss : 0.1\nCOMET INFO:     loss : 2.7\n", "exception", "Index"),
        (
            traceback("KeyError: 'a'", "get") + CAUSED + traceback(),
            "exception",
            "KeyError: 'a'. That led to IndexError",
        ),
        (traceback(GPU_MEMORY) + DURING + traceback(), "gpu-memory", "accumulate gradients"),
        (traceback("_queue.Empty", "get") + CAUSED + traceback(WORKER), "worker-killed", "shared memory"),
        (traceback(WORKER) + OOM_KILL, "host-memory", "oom_kill"),
        (traceback("OSError: [Errno 28] No space left on device"), "disk-full", "fewer checkpoints"),
        (traceback("RuntimeError: CUDA error: device-side assert triggered"), "gpu-error", "CUDA_LAUNCH_BLOCKING"),
        (traceback("FloatingPointError: Minimum loss scale reached (0.0001)."), "loss-scale", "learning rate"),
        (RAY, "exception", "reward.py:9 in score: ValueError: no number"),
        (traceback(prefix="\x1b[36m(WorkerDict pid=77)\x1b[0m "), "exception", "IndexError"),
        (traceback(prefix="node-7: "), "exception", "IndexError"),
        (traceback(prefix="2026-05-18 12:04:20,123 - ERROR - "), "exception", "model.py:7 in forward: IndexError"),
        (traceback(prefix="[2026-05-18 12:04:20] ").replace(":20] I", ":21] I"), "exception", "IndexError"),
        (
            traceback("RuntimeError: Caught IndexError in DataLoader worker process 0.")
            + "Original "
            + traceback(outermost="_worker_loop"),
            "exception",
            "forward: IndexError: index",
        ),
        (slurm_stop() + traceback(), "time-limit", "longer time"),
        (traceback() + slurm_stop(), "exception", "IndexError"),
        (slurm_stop(" DUE TO PREEMPTION"), "pre-empted", "Nothing is wrong"),
        (slurm_stop(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "node-failure", "another node"),
        ("job.sh: line 9: 4242 Killed                  python train.py\n", "signal", "dmesg"),
        ("Segmentation fault (core dumped)\n", "signal", "PYTHONFAULTHANDLER"),
        ("srun: error: node3: task 0: Out Of Memory\n", "host-memory", "more memory"),
        ("srun: error: node3: task 0: Exited with exit code 1\n", "exit-code", "code 1"),
        (
            "terminate called after throwing\n  what():  std::bad_alloc\nAborted (core dumped)\n",
            "host-memory",
            "bad_alloc",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_crash_gives_its_step_its_first_real_error_and_advice_for_its_kind(tmp_path, end, kind, says):
    report = tfdebug.run(write(tmp_path, {"slurm-4711.out": steps(1, 131) + end}))
    (finding,) = (each for each in report.findings if each.severity != "info")
    assert (finding.rule, finding.severity, finding.step, finding.evidence["kind"]) == ("crashed", "error", 131, kind)
    assert says in finding.message + finding.advice
    assert report.summary.headline.startswith("The job ")
    assert "at step 131 of 200" in report.summary.headline.split(". ")[0]


@pytest.mark.parametrize(
    ("end", "kind", "rank", "waiting"),
    [
        (ranked(0, PEER) + ranked(1) + torchrun_summary(0, 1), "exception", 1, [0]),
        (ranked(2, GPU_MEMORY) + nccl_timeout(0) + nccl_timeout(1) + torchrun_summary(0, -6), "gpu-memory", 2, [0, 1]),
        (
            nccl_timeout(0) + nccl_timeout(3) + nccl_timeout(1) + torchrun_summary(0, -6),
            "collective-timeout",
            2,
            [0, 1, 3],
        ),
        (ranked(1, GPU_MEMORY) + steps(132, 134) + torchrun_summary(1, 1), "gpu-memory", 1, []),
        (ranked(1) + torchrun_summary(1, 1) + steps(121, 123) + torchrun_summary(1, 1), "exit-code", 1, []),
        (traceback("RuntimeError: NCCL timeout", prefix="12345678: "), "collective-timeout", None, []),
        (nccl_timeout(0) + nccl_timeout(1), "collective-timeout", None, [0, 1]),
        (ranked(0, PEER) + torchrun_summary(1, -9, rank=9), "signal", 9, [0]),
        (traceback() + torchrun_summary(3, 1), "exception", 3, []),
        (traceback(SPAWNED) + traceback(GPU_MEMORY, "_wrap"), "gpu-memory", 2, []),
        (traceback(prefix=" 5: ") + "srun: error: n: task 2: Exited with exit code 1\n", "exception", 5, []),
        (
            "".join(chain(*zip(ranked(0, PEER).splitlines(True), ranked(1).splitlines(True), strict=True))),
            "exception",
            1,
            [0],
        ),
    ],
    ids=range(12),
)
def test_of_many_ranks_the_first_to_fail_is_named(tmp_path, end, kind, rank, waiting):
    cause = ending_of(tmp_path, {"train.log": steps(1, 131) + end}).cause
    assert (cause.kind, cause.rank, cause.waiting_ranks) == (kind, rank, waiting)


@pytest.mark.parametrize("name", ["rank{}.log", "logs/none_x1/attempt_0/{}/stderr.log", "4711_{}_log.err"])
def test_a_rank_is_named_by_its_file(tmp_path, name):
    files = {name.format(rank): steps(1, 131) + (nccl_timeout(rank), traceback())[rank == 2] for rank in range(4)}
    backdate(trainer_run(tmp_path, course=trajectory((100,))), 900)
    backdate(write(tmp_path, files) / name.format(2), 600)
    cause = tfdebug.run(tmp_path).summary.ending.cause
    assert (cause.error, cause.rank, cause.waiting_ranks) == (BAD_INDEX, 2, [0, 1, 3])


@pytest.mark.parametrize(
    "files",
    [
        {"a.out": steps(1, 131, None) + traceback() + steps(132, 140, None)},
        {"a.out": steps(1, 99) + traceback(outermost="load") + steps(100, 131) + traceback(outermost="load")},
        {"a.out": steps(1, 131) + "Exception in thread Thread-3:\n" + traceback(outermost="_bootstrap_inner")},
        {"a.out": steps(1, 131) + "Ran out of memory with exception: CUDA out of memory. Skipping the batch\n"},
        {"a.out": steps(1, 200) + "Exception ignored in: <function __del__>\n" + traceback(outermost="__del__")},
        {"a.out": steps(1, 131) + "--- Logging error ---\n" + traceback(outermost="emit") + CALL_STACK},
        {"a.out": steps(1, 131) + "ValueError: skipped a NaN sample\n"},
        {"a.out": steps(1, 131, None) + "Training finished\n" + nccl_timeout(0) + "Aborted (core dumped)\n"},
        {"a.out": steps(1, 200) + "Segmentation fault (core dumped)\n"},
        {"a.out": steps(1, 131, None), "a.err": traceback(outermost="load")},
        {"a.out": steps(1, 131) + slurm_stop(" DUE TO PREEMPTION") + steps(132, 150)},
        {"a.out": steps(1, 131) + ranked(1) + torchrun_summary(1, 1) + steps(121, 128)},
        {"a.out": steps(1, 131) + steps(121, 180), "a.err": bar(1, 131) + traceback() + bar(121, 180)},
        {"slurm-999.out": steps(1, 131) + traceback(), "slurm-1000.out": steps(121, 128)},
        {"j-998.out": steps(1, 131), "j-998.err": traceback(), "j-999.out": steps(121, 128)},
        {"train.log": steps(1, 131) + traceback(), "resumed.log": steps(121, 180)},
        {"train.log": steps(1, 131), "eval.log": traceback(), "wandb/debug-internal.log": traceback()},
        {
            "wandb/run-20260518_120000-zz/files/output.log": steps(1, 131) + traceback(),
            "wandb/run-20260518_130000-aa/files/output.log": steps(121, 128),
        },
    ],
    ids=range(18),
)
def test_an_error_that_ended_nothing_or_that_a_restart_got_past_is_no_failure(tmp_path, files):
    report = tfdebug.run(write(tmp_path, files))
    assert (report.summary.ending.cause, report.verdict) == (None, "pass")


def test_the_job_that_printed_the_loss_is_of_the_training_whatever_its_name(tmp_path):
    for step, weights in trajectory((100,)):
        save(tmp_path / f"model_{step}.safetensors", weights)
    files = {"lr-test-7.out": steps(1, 131), "lr-test-7.err": traceback(), "eval.log": traceback("KeyError: 1")}
    assert ending_of(tmp_path, files).cause.error == BAD_INDEX


def test_progress_in_an_unknown_form_shows_that_the_job_went_on(tmp_path):
    before, after = ("".join(f"episode {n} won {n % 7}\n" for n in span) for span in (range(50), range(50, 60)))
    trainer_run(tmp_path)
    assert ending_of(tmp_path, {"a.out": before + traceback()}).status == "crashed"
    assert ending_of(tmp_path, {"a.out": before + traceback() + after}).status == "unknown"


def test_a_crash_is_history_if_checkpoints_were_saved_long_after_it(tmp_path):
    write(trainer_run(tmp_path), {"a.err": traceback()})
    assert tfdebug.run(tmp_path).summary.ending.status == "crashed"
    backdate(tmp_path / "a.err", 1000)
    assert tfdebug.run(tmp_path).verdict == "pass"


@pytest.mark.parametrize(
    "text",
    [
        steps(1, 99) + traceback("KeyError: 1") + "Resuming\n" + steps(81, 131) + traceback(),
        steps(1, 131) + traceback("KeyError: 1") + "Resuming from step 120\n" + traceback(),
        steps(1, 90) + traceback(outermost="_run_module_as_main") + steps(91, 131),
        steps(1, 130) + bar(1, 131) + traceback() + bar(131, 131),
    ],
    ids=["second attempt", "second attempt without a step", "late flush", "closing bar"],
)
def test_the_last_attempt_counts_and_what_trails_a_crash_is_no_restart(tmp_path, text):
    ending = ending_of(tmp_path, {"nohup.out": text})
    assert (ending.status, ending.cause.error) == ("crashed", BAD_INDEX)


def test_the_trainers_bar_gives_the_step_before_any_save(tmp_path):
    losses = "".join(f"{{'loss': {3 - n / 10:.2f}, 'learning_rate': 0.001, 'epoch': {n / 20}}}\n" for n in range(1, 14))
    ending = ending_of(tmp_path, {"a.out": losses, "a.err": bar(1, 131) + traceback()})
    assert (ending.status, ending.step, ending.planned_steps) == ("crashed", 131, 200)


def test_a_failed_last_save_is_a_crash(tmp_path):
    report = tfdebug.run(write(tmp_path, {"a.out": steps(1, 200) + traceback("OSError: No space left on device")}))
    assert "training itself was complete" in report.findings[0].advice


@pytest.mark.parametrize("stop", [traceback("KeyboardInterrupt") + traceback(WORKER), slurm_stop("")])
@pytest.mark.parametrize(("total", "severity"), [(200, "warning"), (None, "info")])
def test_ctrl_c_and_scancel_are_no_crash(tmp_path, stop, total, severity):
    report = tfdebug.run(write(tmp_path, {"a.out": steps(1, 131, total) + stop}))
    assert [(f.rule, f.severity) for f in report.findings if f.step == 131] == [("unfinished", severity)]
    assert report.exit_code == 0


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.out", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.out", lambda text: text.encode("utf-16")),
        ("a.OUT", lambda text: text.replace("IndexError", "\x1b[1;35mIndexError\x1b[0m").encode()),
        ("a.log.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_output_is_read_however_it_was_saved(tmp_path, name, encode):
    ending = ending_of(tmp_path, {name: encode("chatter\n" * 20_000 + steps(1, 131) + traceback())})
    assert (ending.step, ending.cause.error) == (131, BAD_INDEX)


def test_only_the_end_of_a_long_output_is_read_and_more_if_errors_fill_it(tmp_path, monkeypatch):
    sizes, original = [], tail.read_bytes
    monkeypatch.setattr(tail, "read_bytes", lambda *where: sizes.append(where[2]) or original(*where))
    waiting = "".join(ranked(rank, PEER) for rank in range(1, 500))
    write(trainer_run(tmp_path), {"a.err": "chatter\n" * 500_000 + steps(1, 400, None) + ranked(0) + waiting})
    cause = tfdebug.run(tmp_path).summary.ending.cause
    assert (cause.rank, len(cause.waiting_ranks), max(sizes) < 2**21) == (0, 499, True)


@pytest.mark.parametrize(
    "end",
    [
        (traceback() + DURING) * 3000 + traceback("RecursionError: too deep"),
        "".join(f"h{n}: Traceback (most recent call last):\n" for n in range(60_000)) + traceback(prefix="h1: "),
    ],
    ids=["a retry that recurses", "many hosts"],
)
def test_the_time_for_tracebacks_does_not_grow_with_their_square(tmp_path, end):
    started = time.process_time()
    assert ending_of(tmp_path, {"a.out": steps(1, 131), "a.err": end}).cause.error == BAD_INDEX
    assert time.process_time() - started < 15


def test_a_job_that_died_before_its_first_step_is_judged(tmp_path):
    write(tmp_path, {"out/slurm-1.out": traceback("OSError: 403 for https://me:pw@hub.example/m?token=abc123")})
    outcome = cli("run", tmp_path / "out")
    assert (outcome.code, "crashed" in outcome.out, "pw" in outcome.out.split(), "abc123" in outcome.out) == (
        (1, True, False, False)
    )


def test_a_crash_spoils_no_checkpoint_and_its_output_may_be_given(tmp_path):
    run = trainer_run(tmp_path / "run", course=trajectory((100, 200)))
    write(tmp_path, {"job-7.out": "starting\n", "job-7.err": traceback(), "job-8.err": slurm_stop()})
    report = tfdebug.run(run, log=tmp_path / "job-7.err")
    assert (report.summary.ending.cause.error, report.summary.dynamics.last_step) == (BAD_INDEX, 200)
    assert report.summary.headline.endswith("Resume from checkpoint-200.")
    assert tfdebug.run(run, log=tmp_path / "job-7.out").summary.ending.status == "crashed"
    outcome = cli("run", run, "--log", tmp_path / "job-7.err", "--print-last-good")
    assert (outcome.code, outcome.out) == (0, f"{run / 'checkpoint-200'}\n")


@pytest.mark.parametrize(
    ("since", "end", "follows"),
    [
        (300, traceback("ValueError: Input contains NaN."), "non-finite"),
        (399, traceback("RuntimeError: CUDA error: device-side assert triggered"), "non-finite"),
        (300, traceback(), None),
        (399, slurm_stop(), None),
    ],
    ids=range(4),
)
def test_a_crash_follows_a_nan_only_if_that_could_have_caused_it(tmp_path, since, end, follows):
    write_jsonl(tmp_path / "log.jsonl", healthy_rows(loss=from_step(since, falling(), np.nan)))
    report = tfdebug.run(write(tmp_path, {"a.err": end}))
    assert next(f.follows for f in report.findings if f.rule == "crashed") == follows
    assert ("Before that, the loss went NaN" in report.summary.headline) == bool(follows)
