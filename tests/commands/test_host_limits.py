"""Limits on memory and CPU time, in imitations of the files that Linux shows a container."""

import json
import os
import shutil
from pathlib import Path

import pytest
from program import MODELS, PROGRAM, refused, rows, run, stand_in_cards, weights
from serving import Server

MIB = 1 << 20
PAGE_BYTES = 64 * 2 * 2 * 32 * 4  # Of the chat model: tokens, keys and values, layers, width, type.
UNLIMITED = 2**63 - 4096
V2 = "30 1 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def v1(top):
    return "".join(
        f"31 1 0:27 {top} /sys/fs/cgroup/{name} rw shared:5 master:1 - cgroup cgroup rw,{name}\n"
        for name in ["cpuset", "cpu,cpuacct", "memory"]
    )


def v1_groups(path):
    return f"5:cpuset:/\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/\n"


# Each allows 512 MiB, and at most one CPU's time.
LAYOUTS = {
    "docker": (V2, "0::/\n", {"memory.max": 512 * MIB, "cpu.max": "50000 100000"}),
    "kubernetes": (
        V2,
        "0::/kubepods/pod/cri:box\n",
        {
            "kubepods/memory.max": 900 * MIB,
            "kubepods/pod/memory.max": 512 * MIB,
            "kubepods/pod/cpu.max": "20000 20000",
            "kubepods/pod/cri:box/memory.max": "max",
            "kubepods/pod/cri:box/cpu.max": "max 100000",
            "kubepods/other/memory.max": MIB,
        },
    ),
    "systemd": (
        V2,
        "0::/a.service\n",
        {"a.service/memory.high": 512 * MIB, "a.service/cpu.max": "100000 100000"},
    ),
    "docker_v1": (
        v1(r"/docker/a\134x2db\040c"),
        v1_groups(r"/docker/a\x2db c"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": f"cache 1\nhierarchical_memory_limit {512 * MIB}\n",
            "cpu,cpuacct/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
    "slurm_v1": (
        v1("/") + V2.replace("/sys/fs/cgroup", "/sys/fs/cgroup/unified"),
        v1_groups("/slurm/job/step"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job/memory.limit_in_bytes": 512 * MIB,
            "memory/slurm/job/step/memory.limit_in_bytes": UNLIMITED,
            "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": 90000,
            "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/slurm/job/step/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/slurm/job/step/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture(autouse=True)
def with_the_default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def imitate(mounts, groups, files):
    shutil.rmtree("root", ignore_errors=True)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}
    files |= {"proc/meminfo": "MemTotal: 4194304 kB\nMemAvailable: 1048576 kB\n"}
    for name, text in files.items():
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", name).write_text(str(text))
    return {"BACKSPOOL_SYSTEM_ROOT": str(Path("root").resolve())}


def memory_in(env):
    (cpu,) = (found for found in rows("info", env=env) if found["backend"] == "cpu")
    return cpu["devices"][0]["memory_bytes"]


def said_by_sample(env, **keys):
    return run("sample", m=MODELS / "gpt2", p="3 1", k=1, device="cpu", env=env, **keys).err


def cache_bytes(model, device="cpu", **keys):
    with Server(model, device=device, **keys) as server:
        server.complete(prompt="a", max_tokens=2)
        return server.metrics()["cache_pages"] * PAGE_BYTES


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_group_sets_memory_and_threads(layout):
    env = imitate(*LAYOUTS[layout])
    assert memory_in(env) == 512 * MIB
    assert ", 1 thread\n" in said_by_sample(env)


@pytest.mark.parametrize(
    "layout",
    [
        (V2, "0::/\n", {"memory.max": "max", "cpu.max": "max 100000"}),
        (v1("/other"), v1_groups("/own"), LAYOUTS["docker_v1"][2]),
        ("", "", {}),
    ],
)
def test_without_a_limit_the_machine_counts(layout):
    env = imitate(*layout)
    assert memory_in(env) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert f", {len(os.sched_getaffinity(0))} thread" in said_by_sample(env)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_quota_is_rounded_up_and_may_be_overruled():
    assert ", 2 threads" in said_by_sample(imitate(V2, "0::/\n", {"cpu.max": "150000 100000"}))
    said = said_by_sample(imitate(*LAYOUTS["docker"]), threads=2)
    assert ", 2 threads" in said and "quota of 1 CPU" in said


def test_a_run_past_the_limit_is_refused_before_it_starts(tiny):
    env = imitate(*LAYOUTS["slurm_v1"])
    refused(["needs", "room for 491"], "train", tiny, n_embd=1024, n_layer=8, env=env)
    refused("with state_dtype: bfloat16", "train", tiny, n_embd=1024, n_layer=4, env=env)


def test_auto_recomputes_the_cheapest_first_and_no_more_than_it_must():
    keys = {"model": "llama", "n_layer": 24, "n_embd": 64, "n_head": 1, "vocab_size": 64}
    keys |= {"block_size": 64, "device": "cpu", "env": imitate(*LAYOUTS["docker"])}
    kinds = ["", "the norms of", "the norms and", "the others' MLPs"]
    seen = []
    for batch in (60, 90, 130, 240):
        result = run("info", "--json", batch_size=batch, **keys)
        seen.append([kind for kind in kinds if kind in result.err][-1])
        assert (0.4 if seen[-1] else 0) < json.loads(result.out)["peak_gib"] < 0.48
    assert seen == kinds


@pytest.mark.parametrize("keys", [{"dropout": 0.1, "bias": True}, {"model": "llama"}])
def test_what_auto_recomputes_changes_no_bit(tiny, keys):
    keys = keys | {"n_layer": 8, "n_embd": 8, "n_head": 1, "n_hidden": 2048, "batch_size": 128}
    keys |= {"max_iters": 2, "eval_interval": 0}
    env = imitate(V2, "0::/\n", {"memory.max": 256 * MIB})
    assert "MLP" in run("train", tiny, env=env, **keys).err
    run("train", tiny, out_dir="kept", recompute=False, **keys)
    assert weights("out") == weights("kept")


@pytest.mark.parametrize(
    ("layout", "group", "usage", "prefix"),
    [
        ("kubernetes", "kubepods/pod", "memory.current", ""),
        ("slurm_v1", "memory/slurm/job", "memory.usage_in_bytes", "total_"),
    ],
)
def test_the_cache_leaves_what_the_group_holds(chat_model, layout, group, usage, prefix):
    mounts, groups, files = LAYOUTS[layout]
    cached = f"{prefix}inactive_file {100 * MIB}\n{prefix}active_file {50 * MIB}\n"
    files = files | {f"{group}/{usage}": 462 * MIB, f"{group}/memory.stat": cached}
    assert cache_bytes(chat_model, env=imitate(mounts, groups, files)) == 200 * MIB / 4


def test_a_card_that_shares_the_hosts_memory_leaves_most_of_it(chat_model):
    env = imitate("", "", {}) | stand_in_cards("s")
    assert cache_bytes(chat_model, device="cuda", env=env) == 1024 * MIB / 4


@pytest.mark.skipif(
    b"__asan_init" in PROGRAM.read_bytes(), reason="the sanitizer reserves terabytes"
)
@pytest.mark.parametrize("limit", ["as", "data"])
def test_the_cache_shrinks_to_a_limit_on_address_space(chat_model, limit):
    prefix = ["prlimit", f"--{limit}={1024 * MIB}"]
    assert 64 * MIB < cache_bytes(chat_model, prefix=prefix) < 256 * MIB


def test_bench_on_a_folder_says_only_what_it_recomputes():
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 4096, "vocab_size": 64}
    config |= {"num_attention_heads": 1, "num_hidden_layers": 16}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    keys = {"device": "cpu", "batch_size": 1, "block_size": 1024, "rounds": 1}
    said = run("bench", "train", "model", env=imitate(*LAYOUTS["docker"]), **keys).err
    assert "chose recompute auto (the norms" in said and "learning_rate" not in said
