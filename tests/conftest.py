from collections import Counter

import pytest
from agents import make_agent_model
from feedback import make_talkers
from program import DEVICES, ROOT, attempt, prose
from serving import make_chat_model


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def tiny(tmp_path):
    """A config that trains in a moment, into `out`."""
    (tmp_path / "text.txt").write_text(prose(3000))
    config = tmp_path / "tiny.yaml"
    config.write_text(
        "dataset: text.txt\nout_dir: out\ndevice: cpu\n"
        "n_layer: 2\nn_head: 4\nn_embd: 32\nblock_size: 16\nbatch_size: 4\n"
        "learning_rate: 1e-2\nmax_iters: 20\nlog_interval: 1\neval_interval: 10\neval_iters: 2\n"
    )
    return config


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return make_agent_model(tmp_path_factory.mktemp("agent_model"))


@pytest.fixture(scope="session")
def talkers(tmp_path_factory):
    return make_talkers(tmp_path_factory.mktemp("talkers"))


@pytest.fixture(scope="session")
def has_tables(tmp_path_factory):
    keys = {"tokenizer": "byte", "o": tmp_path_factory.mktemp("tokens")}
    if "has no libcsv" in attempt("prepare", ROOT / "tests/fuzz/seeds/csv/plain.csv", **keys).err:
        pytest.skip("this build has no libcsv")


def pytest_addoption(parser):
    parser.addoption("--tasks", type=int, default=12, help="HellaSwag tasks to compare")
    parser.addoption("--calls", type=int, default=2, help="BFCL prompts to compare")
    parser.addoption("--requests", type=int, default=10_000, help="in the server's soak")
    parser.addoption("--thin", action="store_true", help="run a third of the costly tests' cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thin"):
        return
    seen = Counter()

    def is_kept(item):
        seen[item.function] += 1
        return not item.get_closest_marker("costly") or seen[item.function] % 3 == 1

    items[:] = filter(is_kept, items)
