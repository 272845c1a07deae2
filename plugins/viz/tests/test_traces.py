"""Recording, reading and serving traces."""

import http.client
import itertools
import json
import os
import pickle
import re
import subprocess
import sys

import pytest
from loomgrad.uop.ops import graph_rewrite

from loomgrad import Context, Tensor, Variable, cli, dtypes
from loomgrad.backend import Ops, PatternMatcher, UPat, hookimpl
from loomgrad.extend import LoomError, SpecError
from loomgrad.plugin.host import backend
from loomgrad_viz import recorder
from loomgrad_viz.answers import Answers
from loomgrad_viz.files import TraceFile, newest_trace
from loomgrad_viz.places import Places
from loomgrad_viz.trace import read_trace


def small_program():
    return (Tensor([1.0, 2.0, 3.0]) * 5).tolist()


def kernels_in(path):
    answers = Answers(read_trace(path))
    units = answers.overview()["units"]
    return answers, [answers.unit(unit["id"]) for unit in units if unit["name"] == "build"]


def test_kernels_know_their_lines_and_gradients_those_of_the_forward_pass(mnist_trace):
    usages = [kernel["usage"] for kernel in kernels_in(mnist_trace)[1]]
    lines = {(line.number, line.gradient) for usage in usages for line, _ in usage["lines"]}
    assert {(12, False), (13, False), (12, True), (13, True), (15, False)} <= lines
    reasons = {value["reason"] for usage in usages for value in usage["stores"]}
    assert any("reduction" in reason for reason in reasons)


def test_every_part_of_a_trace_can_be_shown(mnist_trace):
    answers, kernels = kernels_in(mnist_trace)
    for kernel in kernels:
        assert all(each["assembly"] and each["instructions"] for each in answers.code(kernel["id"]))
        for place in kernel["usage"]["places"]:
            nodes = answers.fused(kernel["id"], place["id"], 60)["nodes"]
            assert "stored" in [node["mark"] for node in nodes]
        for stage, each in enumerate(kernel["stages"]):
            assert 0 < len(answers.graph(kernel["id"], stage, 20)["nodes"]) <= 20
            for step in range(0, len(each["rules"]), 25):
                shown = answers.step(kernel["id"], stage, step, 12)
                assert shown["before"]["focus"] != shown["after"]["focus"]
    assert all(rule["tried"] >= rule["fired"] >= bool(rule["first"]) for rule in answers.rules())


def test_a_node_that_breaks_the_spec_is_blamed_on_its_rule(record):
    def mix_dtypes(node):
        return node.src[0] * node.src[1].cast(dtypes.int32) if node.src else None

    class Plugin:
        @hookimpl
        def loomgrad_rewrites(self, stage):
            return PatternMatcher([(UPat(Ops.MUL, dtypes.float32, name="node"), mix_dtypes)])

    def program():
        with Context(SPEC=1), pytest.raises(SpecError):
            small_program()

    backend("CPU").register(plugin := Plugin())
    try:
        answers, (kernel,) = kernels_in(record(program))
    finally:
        backend("CPU").unregister(plugin)
    assert "one fitting dtype" in kernel["error"]
    shown = answers.step(kernel["id"], 1, 0, 12)
    assert (shown["rule"].name, shown["error"]) == ("mix_dtypes", kernel["error"])
    assert [node["op"] for node in shown["before"]["nodes"] if node["mark"] == "error"] == ["MUL"]


def test_a_cycle_of_rules_is_shown_up_to_its_last_step(record):
    def swap(node):
        return node.replace(op=Ops.MIN if node.op is Ops.MAX else Ops.MAX)

    def program():
        rules = PatternMatcher([(UPat((Ops.MAX, Ops.MIN), name="node"), swap)])
        with pytest.raises(LoomError, match="never ends"):
            graph_rewrite(Variable("n", 0, 9).maximum(3), rules)

    answers = Answers(read_trace(record(program)))
    (stage,) = answers.unit(0)["stages"]
    first, last = (answers.step(0, 0, step, 12) for step in range(len(stage["rules"])))
    assert (first["before"]["text"], first["after"]["text"]) == ("max(n, 3)", "min(n, 3)")
    assert first["error"] is None
    assert "keeps applying swap" in last["error"]


def test_a_killed_program_and_its_forked_child_each_leave_a_trace(tmp_path):
    code = """if True:
        import os, signal
        from loomgrad import Context, Tensor
        with Context(VIZ=1, VIZ_FILE="{pid}.trace"):
            (Tensor([1.0] * 3) * 2).tolist()
            if os.fork():
                os.wait()
            else:
                (Tensor([1.0] * 5) + 2).tolist()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False)
    launches = [[each.name for each in read_trace(path).launches] for path in tmp_path.iterdir()]
    assert sorted(launches) == [["map_3"], ["map_5"]]


def test_each_copy_has_the_line_that_ran_it(record):
    def program():
        x, y = Tensor([1.0] * 3), Tensor([2.0] * 3)
        first = (x + 1).to("CPU:1")
        second = (y * 2).to("CPU:2")
        Tensor.realize(first, second)
        x.to("CPU:1").realize()
        y.to("CPU:1").realize()

    trace = read_trace(record(program))
    places = Places(trace)
    copies = [each for each in trace.launches if each.name == "copy"]
    assert sorted((places.main_line(each.place).text, each.device) for each in copies) == [
        ('first = (x + 1).to("CPU:1")', "CPU:1"),
        ('second = (y * 2).to("CPU:2")', "CPU:2"),
        ('x.to("CPU:1").realize()', "CPU:1"),
        ('y.to("CPU:1").realize()', "CPU:1"),
    ]


def traces_left_by(code, folder):
    (folder / "train.py").write_text(code)
    variables = os.environ | {"VIZ": "1", "LOOM_CACHE_DIR": str(folder)}
    subprocess.run([sys.executable, "train.py"], cwd=folder, env=variables, check=False)
    return [read_trace(path) for path in sorted((folder / "traces").iterdir())]


@pytest.mark.parametrize("start", ["from loomgrad import Tensor", "import loomgrad.tensor"])
def test_a_program_that_is_killed_before_its_first_kernel_has_the_newest_trace(tmp_path, start):
    traces_left_by("from loomgrad import Tensor; (Tensor([1.0]) + 1).realize()", tmp_path)
    earlier, killed = traces_left_by(f"import os; {start}; os.kill(os.getpid(), 9)", tmp_path)
    assert (len(earlier.launches), killed.launches, killed.program) == (1, [], "train.py")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_compiles_nothing_leaves_no_trace(tmp_path, method):
    code = f"""if True:
        import multiprocessing
        from loomgrad import Tensor
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                (Tensor(pool.map(abs, [-1.0])) + 1).realize()
    """
    assert [len(each.launches) for each in traces_left_by(code, tmp_path)] == [1]


def test_a_tool_that_the_program_imports_first_still_hears(tmp_path):
    (info := tmp_path / "tool-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tool\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[loomgrad.tools]\ntool = tool\n")
    (tmp_path / "tool.py").write_text("""if True:
        from loomgrad import Tensor
        from loomgrad.extend import hookimpl
        API_VERSION, heard = 2, []
        @hookimpl
        def loomgrad_trace(event):
            heard.append(type(event).__name__)
    """)
    code = "import tool; (tool.Tensor([1.0]) + 1).realize(); assert 'Launched' in tool.heard"
    assert [each.crash for each in traces_left_by(code, tmp_path)] == [None]


def test_a_command_under_viz_leaves_no_trace(tmp_path):
    variables = os.environ | {"VIZ": "1", "LOOM_CACHE_DIR": str(tmp_path)}
    code = "from loomgrad import cli; cli.main(['viz'])"
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert b"no trace has been recorded" in done.stderr
    assert not (tmp_path / "traces").exists()


def test_a_long_run_stops_recording_launches(record, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_LAUNCHES", 2)
    trace = read_trace(record(lambda: [small_program() for _ in range(5)]))
    assert (len(trace.launches), trace.is_full) == (2, True)


def test_the_cache_keeps_the_newest_traces(tmp_path):
    with Context(CACHE_DIR=tmp_path):
        with pytest.raises(LoomError, match="run a program with VIZ=1"):
            newest_trace()
        for _ in range(25):
            (file := TraceFile("")).close()
            assert newest_trace() == file.path
    assert len(list((tmp_path / "traces").iterdir())) == 20
    with pytest.raises(LoomError, match=r"cannot record a trace in .*missing"):
        TraceFile(str(tmp_path / "missing" / "run.trace"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "is empty"),
        (lambda text: pickle.dumps({"version": 1}), "is not a loomgrad trace"),
        (lambda text: text.replace(b'"version":2', b'"version":3'), "has trace format 3"),
        (lambda text: text[:-20] + b"\n", r"is damaged at line \d+"),
        (lambda text: text.replace(b"map_3", b"\xff"), r"is damaged at line \d+"),
        (lambda text: text.replace(b'"start":', b'"start":-'), r"is damaged at line \d+.*start"),
        (lambda text: re.sub(rb'"graph":\d+', b'"graph":9999', text), "there is no node 9999"),
        (lambda text: text.replace(b'"nodes":[[0,[]', b'"nodes":[[0,[0]'), "there is no node 0"),
        (lambda text: text.replace(b'"place":0', b'"place":7'), "there is no place 7"),
        (lambda text: text.replace(b'"use":0', b'"use":7'), "there is no use 7"),
    ],
)
def test_a_damaged_trace_gets_a_clear_error(damage, message, record, capsys):
    path = record(small_program)
    path.write_bytes(damage(path.read_bytes()))
    assert cli.main(["viz", str(path), "--perfetto", str(path.with_suffix(".json"))]) == 1
    assert re.search(f"loomgrad: {re.escape(str(path))} .*{message}", capsys.readouterr().err)


def test_the_timeline_exports_to_perfetto(mnist_trace, tmp_path, capsys):
    with Context(CACHE_DIR=mnist_trace.parents[1]):
        assert cli.main(["viz", "--perfetto", str(tmp_path / "out.json")]) == 0
        assert cli.main(["viz", "--perfetto", str(mnist_trace)]) == 1
    assert "is the trace itself" in capsys.readouterr().err
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    threads = {
        each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"
    }
    spans = [each for each in events if each["ph"] == "X" and each["tid"] == threads["CPU"]]
    assert [each["name"] for each in spans] == [e.name for e in read_trace(mnist_trace).launches]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
    replays = [each for each in events if each["ph"] == "X" and each["tid"] == threads["TinyJit"]]
    assert [each["name"] for each in replays] == ["step", "step"]
    assert max(each["args"]["bytes"] for each in events if each["ph"] == "C") > 32 * 28 * 28 * 4


def test_the_server_gives_only_its_page_and_its_trace_to_this_machine(record, serve):
    server = serve(path := record(small_program))

    def status(target, host=f"localhost:{server.server_port}", method="GET"):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request(method, target, headers={"Host": host})
        with connection.getresponse() as response:
            response.read()
            return response.status

    assert server.server_address[0] == "127.0.0.1"
    assert {status(each) for each in ("/", "/main.js", "/api/overview", "/perfetto.json")} == {200}
    outside = [
        "/../server.py",
        "/%2e%2e/server.py",
        "/vendor/../../server.py",
        "/vendor/",
        str(path),
    ]
    assert {status(each) for each in [*outside, "/api/_stages?unit=0", "/api/unit?unit=99"]} == {
        404
    }
    assert {status(each) for each in ("/api/unit", "/api/unit?unit=x", "/api/rules?a=1")} == {400}
    assert {status("/api/overview", host) for host in ("a.test", "localhost.a.test", "")} == {403}
    assert status("/", method="POST") == 501


def test_a_port_in_use_is_an_error(record, serve, capsys):
    port = serve(path := record(small_program)).server_port
    assert cli.main(["viz", str(path), "--port", str(port)]) == 1
    assert f"cannot serve on port {port}" in capsys.readouterr().err
