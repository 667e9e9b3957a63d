"""Long calls: the GIL, progress, Ctrl-C and callbacks, in a script and in a notebook."""

import json
import os
import pty
import signal
import traceback
from pathlib import Path

import pytest
from package import backspool, python, start_python
from program import PROGRAM, metrics, run, stand_in_cards, wait_for, weights

ENDLESS = {"max_iters": 10**9, "lr_decay_iters": 100, "warmup_iters": 2, "eval_interval": 10**9}


def saved_step():
    return json.loads(Path("out/last/trainer.json").read_text())["step"]


def check_it_resumes(tiny):
    keys = ENDLESS | {"max_iters": saved_step() + 3}
    run("train", tiny, out_dir="whole", **keys)
    assert weights(backspool.train(tiny, resume=True, **keys)) == weights("whole")
    assert metrics("out", "loss") == metrics("whole", "loss")


@pytest.mark.parametrize("kind", [LookupError, KeyboardInterrupt, SystemExit])
def test_a_callbacks_exception_comes_through_after_a_save(tiny, kind):
    error, heard = kind("mine"), []

    def fussy(line):
        heard.append(line["iter"])
        if line["iter"] == 5:
            raise error from ZeroDivisionError()

    with pytest.raises(kind) as caught:
        backspool.train(tiny, on_step=fussy, **ENDLESS)
    assert caught.value is error and isinstance(error.__cause__, ZeroDivisionError)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fussy"
    assert heard == list(range(6))
    check_it_resumes(tiny)


def test_a_callback_may_use_the_package(tiny, chat_model):
    model, texts = backspool.load(chat_model, seed=1, max_new_tokens=4, device="cpu"), []
    run("train", tiny, out_dir="alone")
    done = backspool.train(tiny, on_step=lambda _: texts.append(model.generate("a").text))
    assert texts == [model.generate("a").text] * 20
    assert weights(done) == weights("alone")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run(tiny, number):
    process = start_python(
        "import backspool, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\n"
        f"backspool.train('tiny.yaml', **{ENDLESS})"
    )
    wait_for(process, Path("out/log.txt"), "iter 3:")
    process.send_signal(number)
    _, err = process.communicate(timeout=120)
    assert process.returncode == (-number if number == signal.SIGINT else 7), err
    assert f"after step {saved_step()}, which is saved" in err
    check_it_resumes(tiny)


def test_an_exit_saves_a_daemon_threads_run(tiny, chat_model):
    process = start_python(
        "import backspool, threading\n"
        f"model, begun = backspool.load({str(chat_model)!r}), threading.Event()\n"
        "def talk():\n"
        "    while True: list(model.stream('a', max_new_tokens=10**6, ignore_eos=True))\n"
        "def learn():\n"
        f"    backspool.train('tiny.yaml', on_step=lambda _: begun.set(), **{ENDLESS})\n"
        "for work in (talk, learn): threading.Thread(target=work, daemon=True).start()\n"
        "begun.wait()"
    )
    _, err = process.communicate(timeout=120)
    assert process.returncode == 0 and "Traceback" not in err, err
    check_it_resumes(tiny)


def test_a_programs_own_handler_decides(tiny):
    heard = []
    earlier = signal.signal(signal.SIGINT, lambda *_: heard.append(1))
    try:
        done = backspool.train(tiny, on_step=lambda _: signal.raise_signal(signal.SIGINT))
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (done.step, len(heard)) == (20, 20)


def test_ctrl_c_ends_generation_and_the_model_goes_on(chat_model):
    """The timer's thread can run only if the call has released the GIL."""
    out = python(
        "import backspool, os, signal, sys, threading\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"model = backspool.load('{chat_model}', ignore_eos=True)\n"
        "for work in (model.generate, lambda *a, **k: list(model.stream(*a, **k))):\n"
        "    try:\n"
        "        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "        work('a', max_new_tokens=10**7)\n"
        "    except KeyboardInterrupt:\n"
        "        print(len(model.generate('a', max_new_tokens=5).ids))\n"
    )
    assert out.split() == ["5", "5"]


def test_dropping_a_model_does_not_block_a_run_on_its_card(tiny, chat_model, monkeypatch):
    if not (PROGRAM.parent / "stand_ins").exists():
        pytest.skip("this build has no stand-in cards")
    for name, value in stand_in_cards("n").items():
        monkeypatch.setenv(name, value)
    out = python(
        "import backspool, threading\n"
        "card = {'device': 'cuda', 'dtype': 'float32'}\n"
        f"model = backspool.load('{chat_model}', seed=1, max_new_tokens=20, **card)\n"
        "whole, stream, started = model.generate('a').text, model.stream('a'), threading.Event()\n"
        "first = next(stream)\n"
        f"dropped = [backspool.load('{chat_model}', **card).stream('a')]\n"
        "keys = {'config': 'tiny.yaml', 'on_step': lambda _: started.set(), 'max_iters': 100}\n"
        "threading.Thread(target=backspool.train, kwargs=keys | card).start()\n"
        "started.wait()\n"
        "dropped.clear()\n"
        "print(first + ''.join(stream) == whole)\n"
    )
    assert out == "True\n"


def test_a_terminal_gets_a_bar(tiny):
    ours, theirs = pty.openpty()
    code = f"import backspool; backspool.train('tiny.yaml', **{ENDLESS})"
    with start_python(code, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b" updates, " not in shown:
            shown += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    assert b"\rtraining [" in shown and b"/1000000000 updates" in shown


def test_a_notebook_gets_a_bar_an_interrupt_and_a_plot(tiny):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(120)
        outputs = []

        def execute(code, interrupts=False):
            def hear(message):
                outputs.append(message["content"].get("data", {}))
                if interrupts and message["msg_type"] == "display_data":
                    manager.interrupt_kernel()

            keys = {"output_hook": hear, "stop_on_error": False, "timeout": 300}
            return client.execute_interactive(code, **keys)["content"]

        reply = execute(f"import backspool; backspool.train('tiny.yaml', **{ENDLESS})", True)
        assert reply["ename"] == "KeyboardInterrupt"
        assert any("<progress" in output.get("text/html", "") for output in outputs)
        assert execute("backspool.train('tiny.yaml', out_dir='b')")["status"] == "ok"
        assert Path("b/loss.svg").read_text() in [output.get("image/svg+xml") for output in outputs]
        assert saved_step() > 0
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
