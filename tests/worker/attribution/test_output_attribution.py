"""Each call receives its own output and no other. The rest goes to the log."""

import asyncio
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolrun import ToolError, WorkerCrashed

PRELUDE = """
import asyncio, concurrent.futures, io, logging, multiprocessing.pool, os, queue, subprocess, sys, threading
logging.basicConfig(format="%(message)s", stream=sys.stdout)
STATE = {}
POOL = concurrent.futures.ThreadPoolExecutor(2)

def consume_items(work_queue):
    while True:
        text, future = work_queue.get()
        print(text)
        future.set_result(None)

def start_consumer(work_queue):
    threading.Thread(target=consume_items, args=(work_queue,), daemon=True).start()
    return work_queue

async def consume_async_items(work_queue):
    while True:
        text, future = await work_queue.get()
        print(text)
        future.set_result(None)

def submit_item(name, text):
    future = concurrent.futures.Future()
    STATE[name].put_nowait((text, future))
    return asyncio.wrap_future(future)

def run_in_thread(target, *args):
    thread = threading.Thread(target=target, args=args)
    thread.start()
    thread.join()

async def set_up():
    POOL.submit(int).result()
    STATE.update(queue=start_consumer(queue.Queue()), simple=start_consumer(queue.SimpleQueue()))
    STATE.update(thread_pool=multiprocessing.pool.ThreadPool(1), tasks=asyncio.Queue(), resources=asyncio.Queue())
    STATE["consumer"] = asyncio.create_task(consume_async_items(STATE["tasks"]))
    STATE["resources"].put_nowait(object())

async def print_with_resource(text):
    resource = await STATE["resources"].get()
    await asyncio.sleep(0)
    print(text)
    STATE["resources"].put_nowait(resource)

async def write_overlapping(source: str, text: str, call_count: int):
    barrier = STATE.setdefault(source, asyncio.Barrier(call_count))
    await barrier.wait()
    result = eval(source)
    if hasattr(result, "__await__"):
        await result
    await barrier.wait()

def evaluate(source: str, text: str = ""):
    exec(source, globals() | {"text": text})
"""
ATTRIBUTED_WRITES = [
    "print(text)",
    "sys.stdout.buffer.write(bytearray(text.encode() + b'\\n'))",
    "print(text, file=sys.__stdout__)",
    "logging.warning(text)",
    "asyncio.to_thread(print, text)",
    "asyncio.get_running_loop().run_in_executor(POOL, print, text)",
    "STATE['thread_pool'].apply(print, [text])",
    "run_in_thread(print, text)",
    "submit_item('queue', text)",
    "submit_item('simple', text)",
    "submit_item('tasks', text)",
    "asyncio.create_task(print_with_resource(text))",
    "subprocess.run(['echo', text])",
    "asyncio.to_thread(subprocess.run, ['echo', text], stdout=sys.stdout)",
    "os.waitpid(os.fork() or os._exit(print(text) or 0), 0)",
]


@pytest.fixture
def executor(create_executor):
    return create_executor(PRELUDE, workers=1)


def call_overlapping(executor, source, texts):
    async def gather_calls():
        arguments = [{"source": source, "text": text, "call_count": len(texts)} for text in texts]
        return await asyncio.gather(*(executor.acall("write_overlapping", item) for item in arguments))

    return asyncio.run(gather_calls())


def evaluate_source(executor, source):
    return executor.call("evaluate", {"source": textwrap.dedent(source)})


def test_overlapping_calls_receive_only_their_own_output(executor):
    executor.run("set_up")
    texts = [f"call {index} " + "é" * 3000 * index for index in range(4)]
    for source in ATTRIBUTED_WRITES:
        results = call_overlapping(executor, source, texts)
        assert [result.stdout for result in results] == [f"{text}\n" for text in texts], source


def test_descriptor_output_of_overlapping_calls_is_logged(executor, caplog):
    results = call_overlapping(executor, "os.write(1, text.encode())", ["first\n", "second\n"])
    assert [result.stdout for result in results] == ["", ""]
    assert evaluate_source(executor, "os.write(1, b'third')").stdout == "third"
    executor.close()
    assert "| first" in caplog.text and "| second" in caplog.text and "third" not in caplog.text


def test_no_call_loses_output_under_contention(create_executor):
    source = "import os\nasync def say(text: str):\n    print(text)\n    os.write(2, text.encode())"
    executor = create_executor(source, workers=1)
    texts = list(map(str, range(2000)))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda text: executor.call("say", {"text": text}), texts))
    assert [(result.stdout, result.stderr) for result in results] == [(f"{text}\n", text) for text in texts]


def test_single_call_receives_all_kinds_of_output_in_order(executor):
    evaluate_source(
        executor, "STATE['processes'] = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('fork'))"
    )
    evaluate_source(executor, "STATE['processes'].submit(int).result()")
    source = """
    print(1)
    os.write(1, b"2\\n")
    subprocess.run("echo 3; echo 4 >&2", shell=True, stderr=subprocess.STDOUT)
    os.system("echo 5")
    assert __import__("pickle").loads(__import__("pickle").dumps(os.system)) is os.system
    POOL.submit(print, 6).result()
    STATE["processes"].submit(print, 7).result()
    __import__("ctypes").CDLL(None).puts(b"8")
    print(9)
    """
    assert evaluate_source(executor, source).stdout.split() == list("123456789")


@pytest.mark.parametrize(
    ("start_source", "finish_source"),
    [
        (
            "event = STATE['event'] = threading.Event()\n"
            "STATE['thread'] = threading.Thread(target=lambda: event.wait() and print('earlier call'))\n"
            "STATE['thread'].start()",
            "STATE['event'].set(); STATE['thread'].join()",
        ),
        (
            "STATE['child'] = subprocess.Popen('read line; echo earlier call', shell=True, stdin=subprocess.PIPE)",
            "STATE['child'].communicate()",
        ),
        (
            "assert os.system('cd $TMPDIR; mkfifo start end; (cat start; echo earlier call; : >end) & exit 3') == 768",
            "open(os.path.expandvars('$TMPDIR/start'), 'w').close(); open(os.path.expandvars('$TMPDIR/end')).read()",
        ),
    ],
    ids=["thread", "child", "os.system"],
)
def test_background_output_is_logged(executor, caplog, start_source, finish_source):
    evaluate_source(executor, start_source)
    assert evaluate_source(executor, f"{finish_source}; print('own')").stdout == "own\n"
    executor.close()
    assert "| earlier call" in caplog.text


def test_logged_output_is_redacted_escaped_and_bounded(create_executor, caplog):
    source = """
    import atexit, os
    def flood():
        os.write(1, b"\\x1b[2J" + os.environb[b"API_KEY"] + b"\\n")
        for _ in range(2000):
            print(os.environ["API_KEY"] * 50)
    def register():
        atexit.register(flood)
    """
    executor = create_executor(textwrap.dedent(source), env={"API_KEY": "zyxwvutsrq98765"})
    executor.run("register")
    executor.close()
    assert "\\x1b[2J[redacted]" in caplog.text and "zyx" not in caplog.text and "\x1b" not in caplog.text
    assert caplog.text.count("at most 128 KiB") == 1 and len(caplog.text) < 2**18


def test_redirected_descriptor_receives_plain_text(executor):
    source = """
    read_fd, write_fd = os.pipe()
    saved_fd = os.dup(1)
    os.dup2(write_fd, 1)
    print("redirected")
    subprocess.run(["echo", "child"])
    os.dup2(saved_fd, 1)
    print(os.read(read_fd, 100))
    """
    assert evaluate_source(executor, source).stdout == "b'redirected\\nchild\\n'\n"


def test_buffer_of_replaced_stdout_is_flushed_for_its_call(executor):
    assert evaluate_source(executor, "sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print(1)").stdout == "1\n"
    assert [result.stdout for result in call_overlapping(executor, "print(text)", ["a", "b"])] == ["a\n", "b\n"]


def test_crash_error_has_output_of_thread_and_child(executor):
    with pytest.raises(WorkerCrashed) as caught:
        evaluate_source(executor, "run_in_thread(print, 1); subprocess.run(['echo', '2']); os._exit(1)")
    assert caught.value.stdout == "1\n2\n"


def test_map_error_has_only_the_output_of_its_item(executor):
    items = [{"source": f"print({index}); assert {index} % 7"} for index in range(1, 60)]
    errors = [result for result in executor.map("evaluate", items, return_exceptions=True) if result]
    assert [error.stdout for error in errors] == [f"{index}\n" for index in range(7, 60, 7)]


def test_thread_of_stream_works_for_each_of_its_items(create_executor):
    source = """
    import threading
    def generate():
        event = threading.Event()
        thread = threading.Thread(target=lambda: event.wait() and print("from thread"))
        thread.start()
        yield 1
        event.set()
        thread.join()
        raise ValueError
    """
    with pytest.raises(ToolError) as caught:
        list(create_executor(textwrap.dedent(source)).stream("generate"))
    assert caught.value.stdout == "from thread\n"


def test_scope_call_receives_output_until_its_process_ends(create_executor):
    source = "import atexit, os\ndef say(text: str):\n    atexit.register(print, text)\n    os.write(1, b'raw ')"
    executor = create_executor(source, scope="call")
    assert [executor.call("say", {"text": text}).stdout for text in "ab"] == ["raw a\n", "raw b\n"]


def test_overlapping_calls_receive_only_their_own_denials(executor, tmp_path):
    paths = [str(tmp_path / name) for name in ("first", "second")]
    results = call_overlapping(executor, "POOL.submit(open, text, 'w').exception()", paths)
    assert [[denial.target for denial in result.denied] for result in results] == [[path] for path in paths]


NETWORK_SOURCE = """
import asyncio, contextlib, socket, threading
STATE = {}

def connect(host, port):
    with contextlib.suppress(OSError):
        socket.create_connection((host, port))

def create_file(path):
    with contextlib.suppress(OSError):
        open(path, "w")

def resolve_without_hook(host, is_printed):
    with contextlib.suppress(OSError):
        socket.gethostbyname(host)
    print(f"cannot reach {host}." if is_printed else "")

async def evaluate_overlapping(source: str):
    barrier = STATE.setdefault("barrier", asyncio.Barrier(4))
    await barrier.wait()
    eval(source)
    await barrier.wait()

def start_thread(source: str):
    event = threading.Event()
    STATE.update(event=event, thread=threading.Thread(target=lambda: event.wait() and eval(source)))
    STATE["thread"].start()

def join_thread():
    STATE["event"].set()
    STATE["thread"].join()
"""


def test_denied_host_is_not_reported_to_overlapping_calls(create_executor, caplog):
    executor = create_executor(NETWORK_SOURCE, workers=1, network=["127.0.0.1:1"])
    sources = [
        "connect('first.invalid', 80)",
        "connect('127.0.0.1', 2)",
        "resolve_without_hook('third.invalid', True)",
        "resolve_without_hook('fourth.invalid', False)",
    ]

    async def gather_calls():
        return await asyncio.gather(*(executor.acall("evaluate_overlapping", {"source": item}) for item in sources))

    targets = [[denial.target for denial in result.denied] for result in asyncio.run(gather_calls())]
    assert targets == [["first.invalid"], ["127.0.0.1:2"], ["third.invalid"], []]
    assert "--allow-net fourth.invalid" in caplog.text


def test_denial_of_background_code_is_logged_and_reaches_no_call(create_executor, caplog, tmp_path):
    executor = create_executor(NETWORK_SOURCE, workers=1, network=["127.0.0.1:1"])
    path = str(tmp_path / "background")
    for source, target in [
        ("connect('background.invalid', 80)", "background.invalid"),
        (f"create_file({path!r})", path),
    ]:
        executor.run("start_thread", {"source": source})
        assert executor.call("join_thread").denied == ()
        executor.remove("join_thread")
        assert any("no identifiable call" in message and target in message for message in caplog.messages)
