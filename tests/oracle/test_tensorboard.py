"""Event files, as TensorBoard itself reads them."""

import json
from pathlib import Path

import pytest
from program import run, start, wait_for

reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def logged():
    """metrics.jsonl, as steps and values by tag."""
    tags = {}
    for line in map(json.loads, Path("out/metrics.jsonl").read_text().splitlines()):
        group, step = ("train", line.pop("iter")) if "iter" in line else ("eval", line.pop("step"))
        for key, value in line.items():
            if value is not None:
                tags.setdefault(f"{group}/{key}", []).append((step, pytest.approx(value, rel=1e-6)))
    return tags


def shown(board):
    tags = board.Reload().Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in board.Scalars(tag)] for tag in tags}


def test_events_follow_the_log_through_a_kill(tiny):
    keys = {"tensorboard": True, "max_iters": 300, "checkpoint_interval": 130}
    process = start("train", tiny, **keys)
    wait_for(process, Path("out/log.txt"), "iter 140:")
    process.kill()
    process.wait()
    live = reader.EventAccumulator("out")
    assert len(shown(live)["train/loss"]) > 130
    times = [event.wall_time for event in live.Scalars("train/loss")[:130]]
    run("train", tiny, "--resume", **keys)
    for board in (reader.EventAccumulator("out"), live):
        assert shown(board) == logged()
        events = board.Scalars("train/loss")
        assert [event.step for event in events] == list(range(300))
        assert [event.wall_time for event in events[:130]] == times


def test_events_begin_on_resume_and_end_with_their_run(tiny):
    run("train", tiny, val_fraction=0)
    assert not list(Path("out").glob("*tfevents*"))
    run("train", tiny, "--resume", "--tensorboard", max_iters=30)
    assert shown(reader.EventAccumulator("out")) == logged()
    assert "eval/val_loss" not in logged()
    Path("out/events.out.tfevents.1.mine").touch()
    run("train", tiny, "--overwrite")
    assert [file.suffix for file in Path("out").glob("*tfevents*")] == [".mine"]
