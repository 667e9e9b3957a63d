"""Only what compares is compared: by `eval`, and in a sweep's report."""

import csv
import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from program import metrics, prose, refused, rows, run

SVG = "{http://www.w3.org/2000/svg}"


def sweep(swept, more="", **keys):
    """Returns the report."""
    lines = (
        f"base: tiny.yaml\nsweep: {json.dumps(swept, ensure_ascii=False)}\nsample: {{k: 2{more}}}"
    )
    Path("sweep.yaml").write_text(lines)
    run("sweep", "sweep.yaml", **keys)
    return Path("out/report.md").read_text()


def results():
    with open("out/results.csv", newline="") as file:
        return list(csv.DictReader(file))


def folders():
    return sorted(path.name for path in Path("out").iterdir() if path.is_dir())


def with_losses(swept, losses):
    """The report of a finished sweep, had its runs ended with these validation losses."""
    for name, loss in zip(folders(), losses, strict=True):
        lines = [{"step": s, "train_loss": x, "val_loss": x} for s, x in [(0, 9), (1, loss)]]
        Path("out", name, "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return sweep(swept, max_iters=1)


def test_eval_refuses_to_mix_validation_sets(tiny):
    Path("other.txt").write_text(prose(3000, seed=1))
    variants = {
        "a": {},
        "deep": {"n_layer": 3},
        "b": {"dataset": "other.txt"},
        "c": {"val_fraction": 0.2},
    }
    for name, keys in variants.items():
        run("train", tiny, out_dir=name, max_iters=1, **keys)
    assert len(rows("eval", "-m", "a", "-m", "deep")) == 2
    for other in ("b", "c"):
        refused([f"a and {other}", "--data"], "eval", "-m", "a", "-m", other)
        assert len(rows("eval", "-m", "a", "-m", other, data="other.txt")) == 2


def test_eval_compares_tokenizers_on_one_text(tiny):
    Path("val.txt").write_text(prose(100, seed=1))
    for name in ("char", "byte"):
        run("train", tiny, out_dir=f"by_{name}", max_iters=1, tokenizer=name, val_dataset="val.txt")
    assert "compare bits_per_byte" in run("eval", "-m", "by_char", "-m", "by_byte").err


def test_tokenizers_are_ranked_by_bits_per_byte(tiny):
    for name, seed in [("text.txt", 0), ("val.txt", 1)]:
        Path(name).write_text("".join(chr(0x4E00 + ord(c)) for c in prose(500, seed)))
    tiny.write_text(tiny.read_text() + "val_dataset: val.txt\n")
    swept = {"tokenizer": ["byte", "char"]}
    sweep(swept, ", p: 乡", max_iters=1)
    # Each character is three bytes.
    for name, loss in [("byte", 1.0), ("char", 2.0)]:
        line = {"step": 1, "train_loss": loss, "val_loss": loss}
        Path(f"out/tokenizer{name}/metrics.jsonl").write_text(json.dumps(line))
    report = sweep(swept, ", p: 乡", max_iters=1)
    bits = [float(r["best_bits_per_byte"]) for r in results()]
    assert bits == pytest.approx([1 / math.log(2), 2 / 3 / math.log(2)], abs=1e-5)
    assert "0.962 bits per byte, comes from tokenizer char" in report


def test_losses_on_different_text_have_no_winner(tiny):
    Path("other.txt").write_text(prose(3000, seed=1))
    swept = {"dataset": ["text.txt", "other.txt"]}
    report = sweep(swept, max_iters=1)
    assert "do not compare" in report
    assert "lowest" not in report
    assert "lowest" in sweep(swept, max_iters=1, val_dataset="other.txt", overwrite=True)


def test_each_value_has_a_folder_of_its_own(tiny):
    names = ["中文.txt", "日本.txt", "a b.txt", "a_b.txt", "A_b.txt", "🙂.txt", "🙃.txt"]
    for seed, name in enumerate(names):
        Path(name).write_text(prose(300, seed))
    sweep({"dataset": names}, max_iters=1)
    first, losses = folders(), [r["val_loss"] for r in results()]
    assert len({name.lower() for name in first}) == len(set(losses)) == len(names)
    assert {"dataset中文.txt", "dataset日本.txt", "dataseta_b.txt"} <= set(first)
    sweep({"dataset": names[::-1]}, max_iters=1)
    assert folders() == first
    assert [r["val_loss"] for r in results()] == losses[::-1]
    refused("twice", "sweep", "sweep.yaml", dataset="中文.txt,中文.txt")


def test_a_folder_with_an_ascii_name_is_still_found(tiny):
    for seed, name in enumerate(["中文.txt", "日本.txt"]):
        Path(name).write_text(prose(300, seed))
    sweep({"dataset": ["中文.txt"]}, max_iters=1)
    Path("out/dataset中文.txt").rename("out/dataset______.txt")
    assert "skipped" in run("sweep", "sweep.yaml", max_iters=1, dataset="日本.txt,中文.txt").err
    assert folders() == ["dataset______.txt", "dataset日本.txt"]


def test_any_character_leaves_the_files_valid(tiny):
    odd = "\uffff\ufffe\ufdd0\U0010ffff\x1b\x7f\x9b"
    Path(f"a{odd}.txt").write_text(prose(300))
    Path("sweep.yaml").write_text(
        "base: tiny.yaml\nsweep: {dataset: [x]}\nsample: {k: 99, temp: 9}"
    )
    printed = run("sweep", "sweep.yaml", dataset=f"a{odd}.txt", tokenizer="byte", max_iters=1).out
    assert not set(odd) & set(printed)
    for file in Path("out").glob("*.*"):
        if file.is_file():
            assert not set(odd) & set(file.read_text(encoding="utf-8")), file
        if file.suffix == ".svg":
            ElementTree.parse(file)
    assert results()[0]["dataset"] == "a\ufffd\ufffd\ufffd\ufffd␛␡\ufffd.txt"


def test_the_report_says_what_the_grid_cannot_tell(tiny):
    swept = {"n_layer": [1, 2, 3], "seed": [1, 2]}
    report = sweep(swept, max_iters=1)
    assert re.search(r"tokenizer char \(\d+ tokens\). Each saw 64 tokens", report)
    clear = with_losses(swept, [3.0, 3.1, 2.0, 2.1, 3.0, 3.1])
    assert re.search(
        r"from n_layer 2\. That is [\d.]+ bits per byte. Its lead .* 1 is 1.000", clear
    )
    assert "within the seeds' spread" not in clear
    assert "edge" not in clear
    close = with_losses(swept, [3.0, 3.1, 2.05, 2.15, 2.0, 2.1])
    assert "within the seeds' spread of n_layer 2," in close
    assert "n_layer, 3, is at the edge of the grid, so a larger" in close


def test_a_value_at_its_keys_limit_is_no_edge(tiny):
    swept = {"dropout": [0.0, 0.1]}
    sweep(swept, max_iters=1)
    assert "edge" not in with_losses(swept, [2, 3])
    assert "edge" in with_losses(swept, [3, 2])


def test_plots_cover_each_key_and_hold_every_point(tiny):
    sweep({"n_layer": [1, 2, 3], "learning_rate": [1e-5, 1e-2, 0.5]}, max_iters=6, eval_interval=2)
    names = ["value", "learning_rate", "parameters", "tokens", "compute", "seconds"]
    for name in ["curves", *(f"loss_by_{name}" for name in names)]:
        root = ElementTree.parse(f"out/{name}.svg").getroot()
        paths = [path.get("d") for path in root.iter(f"{SVG}path")]
        (frame,) = filter(None, (re.fullmatch(r"M(\d+) (\d+)V(\d+)H(\d+)", d) for d in paths))
        left, top, bottom, right = map(int, frame.groups())
        points = [p for d in paths if "L" in d for p in re.findall(r"[ML](\S+) ([^L]+)", d)]
        points += [(dot.get("cx"), dot.get("cy")) for dot in root.iter(f"{SVG}circle")]
        assert len(points) >= 9
        assert all(left < float(x) < right and top < float(y) < bottom for x, y in points), name


def test_a_finished_sweep_takes_more_values_and_more_steps(tiny):
    run("train", tiny, out_dir="alone", n_layer=1)
    run("train", tiny, "--resume", out_dir="alone", n_layer=1, max_iters=40)
    sweep({"n_layer": [1]})
    sweep({"n_layer": [1, 2]})
    assert "All runs were extended after a schedule for 20" in sweep(
        {"n_layer": [1, 2]}, max_iters=40
    )
    assert metrics("out/n_layer1", "loss") == metrics("alone", "loss")
    assert float(results()[0]["val_loss"]) == pytest.approx(
        metrics("alone", "val_loss")[-1], abs=1e-6
    )
    assert run("sweep", "sweep.yaml", max_iters=40).err.count("skipped") == 2
    assert "schedules therefore differ" in sweep({"n_layer": [1, 2, 3]}, max_iters=40)
    refused("max_iters", "sweep", "sweep.yaml", max_iters=30)
    refused("warmup_iters", "sweep", "sweep.yaml", max_iters=40, warmup_iters=9)
    refused("beta1", "sweep", "sweep.yaml", max_iters=50, beta1=0.5)


def test_shapes_are_compared_at_equal_time(tiny):
    swept, keys = {"n_embd": [16, 128]}, {"max_minutes": 0.01, "eval_interval": 10**6}
    assert "0.01 minutes each" in sweep(swept, **keys)
    steps = [len(metrics(f"out/n_embd{width}", "loss")) for width in swept["n_embd"]]
    for width, count in zip(swept["n_embd"], steps, strict=True):
        assert f"lr_decay_iters: {count}\n" in Path(f"out/n_embd{width}/config.yaml").read_text()
    if steps[0] != steps[1]:
        assert [(int(r["steps"]), int(r["tokens"])) for r in results()] == [
            (count, 64 * count) for count in steps
        ]
    assert run("sweep", "sweep.yaml", **keys).err.count("skipped") == 2
    refused("max_minutes", "sweep", "sweep.yaml", **keys | {"max_minutes": 0.005})
    assert "All runs were extended" in sweep(swept, **keys | {"max_minutes": 0.02})
    assert run("sweep", "sweep.yaml", **keys | {"max_minutes": 0.02}).err.count("skipped") == 2


def test_batch_sizes_are_compared_at_equal_tokens(tiny):
    swept = {"batch_size": [2, 4]}
    assert "Each saw 640 tokens" in sweep(swept, max_tokens=640)
    assert [r["steps"] for r in results()] == ["20", "10"]
    assert "schedules therefore differ" not in sweep(swept, max_tokens=1280)
    assert [r["steps"] for r in results()] == ["40", "20"]


def test_a_schedule_that_ended_at_zero_is_stretched(tiny):
    for length in (20, 40):
        sweep({"seed": [1]}, min_lr=0, lr_schedule="wsd", max_iters=length)
    run("train", tiny, out_dir="alone", min_lr=0, lr_schedule="wsd", max_iters=40)
    assert metrics("out/seed1", "lr")[20:] == metrics("alone", "lr")[20:]
    assert "skipped" in run("sweep", "sweep.yaml", min_lr=0, lr_schedule="wsd", max_iters=40).err


def test_the_final_samples_follow_those_of_the_steps(tiny):
    def headings(**keys):
        sweep({"seed": [1]}, sample_interval=10, **keys)
        return re.findall(r"^=== (.*) ===$", Path("out/seed1/samples.txt").read_text(), re.M)

    assert headings() == headings(more=", temp: 2") == ["step 10", "step 20", "final"]
    assert headings(max_iters=30) == ["step 10", "step 20", "step 30", "final"]
