"""Situations that must end. Each runs as a program, so that a hang is a failure and no more."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import replaybank as rb

def buffer_of(steps, **options):
    buffer = rb.Buffer(100, **options)
    for t in range(steps):
        buffer.add(t, 0, 1, t + 1, False, False)
    return buffer

def on_call(name, action):
    '''Runs the action once, as this thread next enters a function of that name.'''
    def profile(frame, event, function):
        called = {"call": frame.f_code.co_name, "c_call": getattr(function, "__name__", "")}
        if called.get(event) == name:
            sys.setprofile(None)
            action()
    sys.setprofile(profile)

def in_child(function):
    if (pid := os.fork()) == 0:
        signal.alarm(20)
        function()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

saved = []
def save_on_sigterm(target):
    signal.signal(signal.SIGTERM, lambda *_: saved.append(rb.save(target, "folder")))

def terminate():
    signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture
def run(tmp_path):
    def ends(program):
        code = PRELUDE + textwrap.dedent(program) + "\nprint('ended')"
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (0, "ended\n"), done.stderr

    return ends


def test_a_prefetcher_that_waits_on_a_rate_limit_ends_at_close_and_at_exit(run):
    run("""
    from replaybank.integrations.torch import Prefetcher
    sampler = rb.Sampler(rb.Buffer(100, rate_limit=rb.RateLimit(1, min_size=50)))
    for source in (sampler, rb.Mix({"only": sampler})):
        with Prefetcher(source, 4):
            time.sleep(0.1)
        assert threading.active_count() == 1
    left_open = Prefetcher(sampler, 4)

    def is_refused():
        try:
            next(left_open)
        except rb.InputError:
            return
        os._exit(1)
    in_child(is_refused)
    """)


def test_a_mix_that_waits_ends_when_any_of_its_buffers_is_shut_down(run):
    run("""
    buffers = {name: rb.Buffer(9, rate_limit=rb.RateLimit(1, min_size=5)) for name in "ab"}
    threading.Timer(0.2, buffers["b"].shutdown).start()
    try:
        rb.Mix({name: rb.Sampler(buffer) for name, buffer in buffers.items()}).sample(1)
    except rb.ShutdownError:
        pass
    else:
        sys.exit("it drew")
    """)


@pytest.mark.parametrize(
    ("call", "inside"),
    [("mix.sample(3)", "counts"), ("pickle.loads(handle)", "get")],
    ids=["mix", "attaching"],
)
def test_a_child_that_is_forked_while_a_thread_holds_a_lock_goes_on(run, call, inside):
    run(f"""
    import pickle
    mix = rb.Mix({{name: rb.Sampler(buffer_of(5)) for name in "ab"}})
    handle = pickle.dumps(shared := buffer_of(5, shared=sys.platform == "linux"))
    held, forked = threading.Event(), threading.Event()

    def work():
        on_call({inside!r}, lambda: held.set() or forked.wait())
        {call}
    threading.Thread(target=work, daemon=True).start()
    held.wait()
    in_child(lambda: {call})
    forked.set()
    """)


def test_a_child_that_is_forked_during_a_restore_has_no_steps_and_no_folder_lock(run):
    run("""
    rb.save(buffer := buffer_of(50), "folder")
    held, forked = threading.Event(), threading.Event()

    def work():
        on_call("episode_table", lambda: held.set() or forked.wait())
        rb.restore(buffer, "folder")
    (thread := threading.Thread(target=work, daemon=True)).start()
    held.wait()

    def is_empty():
        files = [os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd")]
        if len(buffer) or os.path.realpath("folder") in files:
            os._exit(1)
    in_child(is_empty)
    forked.set(), thread.join()
    assert len(buffer) == 50
    """)


@pytest.mark.parametrize("inside", ["fsync", "replace", "flock"])
def test_a_handler_saves_during_a_save_to_the_same_folder(run, inside):
    run(f"""
    save_on_sigterm(sampler := rb.Sampler(buffer_of(50), rb.Prioritized(), seed=0))
    on_call({inside!r}, terminate)
    rb.save(sampler, "folder")
    rb.restore(copy := rb.Sampler(rb.Buffer(100), rb.Prioritized()), "folder")
    assert len(saved) == 1 and copy.sample(9) == sampler.sample(9)
    """)


@pytest.mark.parametrize("source", ["folder", "other"])
def test_a_handler_saves_whole_steps_during_a_restore(run, source):
    run(f"""
    rb.save(buffer_of(50), {source!r})
    save_on_sigterm(buffer := buffer_of(20))
    on_call("_replay", terminate)
    rb.restore(buffer, {source!r})
    assert len(saved) == 1 and len(rb.load("folder")) == 50
    """)


def test_a_handler_that_interrupts_a_draw_saves_while_a_thread_is_saving_there(run):
    run("""
    save_on_sigterm(sampler := rb.Sampler(buffer_of(50)))
    thread = threading.Thread(target=rb.save, args=(sampler, "folder"), daemon=True)

    def meanwhile():
        thread.start()
        while not os.path.exists("folder/parts"):  # it has the folder, and waits for the buffer
            time.sleep(0.01)
        terminate()
    on_call("fetch", meanwhile)
    assert sampler.sample(9).size == 9
    thread.join()
    assert len(saved) == 1 and len(rb.load("folder")) == 50
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="shared=True needs Linux")
def test_a_handler_saves_whole_steps_while_another_processs_fields_are_taken_on(run):
    run("""
    save_on_sigterm(buffer := buffer_of(50, shared=True))
    in_child(lambda: buffer.annotate("note", lambda steps: steps.obs))
    on_call("_follow", terminate)
    assert len(buffer) == 50 and len(saved) == 1
    assert rb.load("folder").read().note.tolist() == list(range(50))
    """)


def test_an_update_that_a_handlers_save_interrupts_is_in_the_next_save(run):
    run("""
    save_on_sigterm(buffer := buffer_of(5))
    buffer.annotate("note", [0] * 5)
    on_call("write", terminate)
    buffer.update([1], note=[7])
    rb.save(buffer, "folder")
    assert len(saved) == 1 and rb.load("folder").read().note[1] == 7
    """)


def test_ctrl_c_ends_a_wait_for_a_folder(run):
    run("""
    import fcntl
    os.mkdir("folder")
    fcntl.flock(os.open("folder", os.O_RDONLY), fcntl.LOCK_EX)
    signal.signal(signal.SIGINT, lambda *_: sys.exit(print("ended")))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    rb.save(buffer_of(5), "folder")
    sys.exit("it saved")
    """)


def test_a_save_keeps_a_librarys_handler_that_lies_over_the_programs(run):
    run("""
    import faulthandler
    signal.signal(signal.SIGTERM, lambda *_: saved.append(None))
    faulthandler.register(signal.SIGTERM, dump := open("dump", "w"), chain=True)
    rb.save(buffer_of(5), "folder")
    terminate()
    assert len(saved) == 1 and os.path.getsize("dump") > 0
    """)


def test_a_second_ctrl_c_interrupts_a_save_and_the_programs_handler_then_runs(run):
    run("""
    signal.signal(signal.SIGINT, lambda *_: saved.append(None))
    on_call("fsync", lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    try:
        rb.save(buffer_of(5), "folder")
    except KeyboardInterrupt:
        assert len(saved) == 1
    else:
        sys.exit("it saved")
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="shared=True needs Linux")
def test_a_handler_saves_a_shared_annotation_that_is_being_updated(run):
    run("""
    save_on_sigterm(buffer := buffer_of(5, shared=True))
    buffer.annotate("note", [3] * 5)
    on_call("write", lambda: on_call("map_leaves", terminate))
    buffer.update([1], note=[7])
    assert len(saved) == 1 and rb.load("folder").read().note[1] in (3, 7)
    """)
