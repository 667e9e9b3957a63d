import csv
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from program import ROOT, metrics, prose, refused, run, start, wait_for


@pytest.fixture
def sweep(tiny):
    Path("sweep.yaml").write_text(
        "base: tiny.yaml\nsweep:\n  n_layer: [1, 2, 3]\nsample: {num_samples: 2, k: 60}\n"
    )
    return "sweep.yaml"


def results(out_dir):
    with open(Path(out_dir) / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_a_killed_sweep_goes_on_to_the_same_losses(sweep):
    keys = {"max_iters": 300, "eval_interval": 20, "dropout": 0.1}
    run("sweep", sweep, out_dir="whole", **keys)
    process = start("sweep", sweep, **keys)
    wait_for(process, Path("out/n_layer2/log.txt"), "iter 50:")
    process.kill()
    process.wait()
    assert not Path("out/report.html").exists()
    again = run("sweep", sweep, **keys).err
    assert "skipped" in again
    assert "from step" in again
    for name in ("n_layer1", "n_layer2", "n_layer3"):
        assert metrics(f"out/{name}", "loss") == metrics(f"whole/{name}", "loss")
        assert Path(f"out/{name}/samples.txt").read_text().count("---------------") == 1
    assert [r["val_loss"] for r in results("out")] == [r["val_loss"] for r in results("whole")]
    refused(["learning_rate"], "sweep", sweep, learning_rate=0.5, **keys)


def test_a_rerun_notices_other_samples_and_other_data(sweep):
    run("sweep", sweep)
    samples = Path("out/n_layer1/samples.txt")
    longer = samples.read_text()
    Path(sweep).write_text(Path(sweep).read_text().replace("k: 60", "k: 5"))
    assert run("sweep", sweep).err.count("skipped") == 3
    assert len(samples.read_text()) == len(longer) - 2 * 55
    Path("text.txt").write_text(prose(3000, seed=1))
    refused(["text.txt", "changed"], "sweep", sweep)


def test_a_rerun_notices_other_first_weights(tiny):
    run("train", tiny, out_dir="base", max_iters=5)
    Path("sweep.yaml").write_text("base: tiny.yaml\ninit_from: base\nsweep:\n  seed: [1]\n")
    run("sweep", "sweep.yaml")
    assert "skipped" in run("sweep", "sweep.yaml").err
    run("train", tiny, "--resume", out_dir="base", max_iters=40)
    refused("the model base has changed", "sweep", "sweep.yaml", seed="1,2")


@pytest.mark.parametrize("swept", ["seed: [1]", "dataset: [text.txt]"])
def test_a_sweep_goes_on_after_its_project_has_moved(tiny, monkeypatch, swept):
    Path("old").mkdir()
    for name in ("tiny.yaml", "text.txt"):
        Path(name).rename(f"old/{name}")
    Path("old/sweep.yaml").write_text(f"base: tiny.yaml\nsweep:\n  {swept}\n")
    monkeypatch.chdir("old")
    run("sweep", "sweep.yaml")
    Path.cwd().rename(Path.cwd().with_name("new"))
    assert "skipped" in run("sweep", "sweep.yaml").err
    assert "from step 20" in run("sweep", "sweep.yaml", max_iters=30).err


def test_a_length_that_the_sweep_would_override_is_refused(tiny):
    Path("sweep.yaml").write_text("base: tiny.yaml\nsweep:\n  epochs: [0.1]\n")
    refused(["max_iters", "epochs"], "sweep", "sweep.yaml", max_iters=5)


def test_samples_of_the_users_own_are_kept(sweep, tiny):
    own = Path("out/n_layer2/samples.txt")
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    refused(["samples.txt", "not written by"], "sweep", sweep)
    run("train", tiny, out_dir=own.parent)
    refused("samples.txt", "train", tiny, "--resume", out_dir=own.parent, sample_interval=1)
    assert own.read_text() == "mine"


def test_a_value_spelled_another_way_keeps_its_run(tiny):
    Path("sweep.yaml").write_text("base: tiny.yaml\nsweep:\n  learning_rate: [1e-3]\n")
    run("sweep", "sweep.yaml")
    assert run("sweep", "sweep.yaml", learning_rate="0.001,0.002").err.count("skipped") == 1
    assert {folder.name for folder in Path("out").glob("learning_rate*")} == {
        "learning_rate1e-3",
        "learning_rate0.002",
    }


@pytest.mark.parametrize("name", ["results.csv", "report.md"])
def test_a_report_of_the_users_own_is_kept(sweep, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    refused([name, "not written by"], "sweep", sweep, "--overwrite")
    assert [file.read_text() for file in Path("out").iterdir()] == ["mine"]


def test_every_combination_is_checked_first(sweep):
    Path(sweep).write_text("base: tiny.yaml\nsweep:\n  n_head: [4, 5]\n")
    refused("n_head", "sweep", sweep)
    assert not Path("out").exists()


def test_a_list_for_a_key_that_is_not_swept_says_how_to_sweep_it(sweep):
    for key, values in {"seed": "1,2", "bias": "true,false", "model": "gpt2,llama"}.items():
        refused([key, "`sweep:`"], "sweep", sweep, **{key: values})
    run("sweep", sweep, n_layer=1, out_dir="a,b", dataset="text.txt,text.txt")
    assert [r["status"] for r in results("a,b")] == ["ok"]


def test_a_diverged_run_does_not_stop_the_others(sweep):
    Path(sweep).write_text("base: tiny.yaml\nsweep:\n  learning_rate: [1e12, 0.1]\n")
    run("sweep", sweep, optimizer="sgd", grad_clip=0)
    assert [r["status"] for r in results("out")] == ["diverged", "ok"]


def test_seeds_give_a_mean_and_a_spread(sweep):
    Path(sweep).write_text("base: tiny.yaml\nsweep:\n  model: [gpt2, llama]\n  seed: [7]\n")
    run("sweep", sweep, seed="1,2")
    table = results("out")
    assert list(table[0]) == [
        *("model", "seed", "parameters", "val_loss", "best_val_loss"),
        *("tokens_per_s", "seconds", "status"),
    ]
    assert Path("out/modelllama,seed2/log.txt").exists()
    mean = (float(table[0]["val_loss"]) + float(table[1]["val_loss"])) / 2
    shown = re.findall(r"([\d.]+) ± ", Path("out/report.md").read_text())
    assert any(abs(float(number) - mean) < 1e-3 for number in shown)


def test_markup_in_samples_stays_text(sweep):
    markup = "<script>alert(1)</script>```|<img src=x>"
    Path("text.txt").write_text(prose(1000) + markup * 50)
    Path(sweep).write_text(
        f"base: tiny.yaml\nblock_size: 64\nsweep: {{seed: [1]}}\nsample: {{prompt: '{markup}'}}"
    )
    run("sweep", sweep)
    tags, text = set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)

        def handle_data(self, data):
            text.append(data)

    Reader().feed(Path("out/report.html").read_text())
    assert not tags & {"script", "img", "link"}
    assert markup in "".join(text)
    assert "````" in Path("out/report.md").read_text()


@pytest.mark.parametrize("name", ["exp1_depth", "exp2_width", "exp3_heads", "exp_quick"])
@pytest.mark.costly
def test_shipped_sweeps_run(tiny, name):
    small = {"max_iters": 1, "eval_iters": 1, "batch_size": 1, "block_size": 8}
    Path("short.yaml").write_text(f"base: {ROOT}/configs/{name}.yaml\nsample: {{k: 2}}")
    run("sweep", "short.yaml", dataset="text.txt", out_dir="out", checkpoint_interval=0, **small)
    assert [r["status"] for r in results("out")] == ["ok"] * 4


def test_the_sweep_of_experts_runs(tiny):
    data = {"dataset": "text.txt", "val_dataset": "text.txt", "tokenizer": "char"}
    small = {"max_iters": 1, "eval_iters": 1, "batch_size": 1, "block_size": 8, "n_layer": 1}
    run("sweep", ROOT / "configs/exp4_experts.yaml", out_dir="out", n_embd=32, **data, **small)
    dense, sparse = results("out")
    assert dense["parameters"] == dense["active_parameters"]
    assert int(sparse["active_parameters"]) < int(sparse["parameters"])
