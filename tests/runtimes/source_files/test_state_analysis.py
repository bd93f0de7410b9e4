"""Grouping of source file tools by the mutable state that they can reach."""

import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from toolrun import Executor, InvalidPolicy, Policy, ToolResolver

SHARED_STATE_SOURCES = {
    "list": "notes = []\ndef a(x): notes.append(x)\ndef b(): return len(notes)",
    "rebound global": "n = 0\ndef a():\n global n\n n += 1\ndef b(): return n",
    "global created in function": "def a():\n global n\n n = 1\ndef b(): return n",
    "dict item assignment": "d = {'n': 0}\ndef a(): d['n'] += 1\ndef b(): return d['n']",
    "dict item deletion": "d = {'n': 0}\ndef a(): del d['n']\ndef b(): return 'n' in d",
    "nested list": "d = {'n': []}\ndef a(): d['n'].append(1)\ndef b(): return len(d['n'])",
    "list returned by get": "d = {'n': []}\ndef a(): d.get('n').append(1)\ndef b(): return str(d)",
    "items mutated in loop": "t = [[1]]\ndef a():\n for r in t: r.append(1)\ndef b(): return t[0][-1]",
    "list in tuple": "t = ([], 1)\ndef a(): t[0].append(1)\ndef b(): return len(t[0])",
    "list passed as argument": "d = []\ndef _f(x): x.append(1)\ndef a(): _f(d)\ndef b(): return len(d)",
    "alias": "d = []\ne = d\ndef a(): e.append(1)\ndef b(): return len(d)",
    "chained assignment": "d = e = []\ndef a(): e.append(1)\ndef b(): return len(d)",
    "helper functions": "d = []\ndef _g(): return d\ndef _f(): return _g()\ndef a(): _f().append(1)\ndef b(): _g()",
    "opaque object": "import queue\nq = queue.Queue()\ndef a(): q.put(1)\ndef b(): return q.qsize()",
    "mutable class attribute": "class C:\n x = []\ndef a(): C().x.append(1)\ndef b(): return C.x",
    "rebound class attribute": "class C:\n x = 0\ndef a(): C.x += 1\ndef b(): return C().x",
    "cls": "class C:\n @classmethod\n def f(cls): cls.x = 1\ndef a(): C.f()\ndef b(): return C.x",
    "type(self)": "class C:\n def f(self): type(self).x = 1\ndef a(): C().f()\ndef b(): return C.x",
    "inherited attribute": "class C:\n x = []\nclass D(C): pass\ndef a(): D.x.append(1)\ndef b(): return C.x",
    "function attribute": "def _f(): pass\ndef a(): _f.n = 1\ndef b(): return _f.n",
    "setattr": "class C: pass\ndef a(): setattr(C, 'n', 1)\ndef b(): return C.n",
    "mutable default": "def _f(x=[]): return x\ndef a(): _f().append(1)\ndef b(): return _f()",
    "cache decorator": "import functools\n@functools.cache\ndef _f(): return []\ndef a(): _f()\ndef b(): _f()",
    "closures from one call": "def _m(): ...\n_p, _q = _m()\ndef a(): _p()\ndef b(): _q()",
    "globals()": "n = 0\ndef a(): globals()['n'] = 1\ndef b(): return n",
    "sys.modules": "import sys\nn = 0\ndef a(): sys.modules[__name__].n = 1\ndef b(): return n",
    "generator": "g = (x for x in range(9))\ndef a(): return next(g)\ndef b(): return next(g)",
    "bound methods": "class _S:\n def p(self): ...\n def q(self): ...\n_s = _S()\na = _s.p\nb = _s.q",
    "registering decorator": "r = {}\nd = []\ndef _reg(f): r['f'] = f\n@_reg\ndef _h(): d.append(1)\n"
    "def a(): r['f']()\ndef b(): return len(d)",
    "subclass hook": "r = []\nd = []\nclass B:\n def __init_subclass__(k): r.append(k)\n"
    "class S(B):\n def f(): d.append(1)\ndef a(): r[0].f()\ndef b(): return len(d)",
    "registering assignment": "r = {}\nd = []\ndef _h(): d.append(1)\nr['f'] = _h\n"
    "def a(): r['f']()\ndef b(): return len(d)",
    "conditional assignment": "try:\n d = []\nexcept OSError:\n d = None\ndef a(): d.append(1)\ndef b(): d[0]",
    "open file": "with open('x') as f: pass\ndef a(): f.read()\ndef b(): f.read()",
    "decorated tools": "from mcp import S\ns = S()\nd = []\n@s.tool()\ndef a(): d.append(1)\n@s.tool\ndef b(): d[0]",
}
STATELESS_SOURCES = {
    "constants": "N = 3\nT = ('x', ('y', -1))\nM = N * 2\ndef a(): return N, T\ndef b(): return M, T",
    "logger": "import logging\nlog = logging.getLogger()\ndef a(): log.info(1)\ndef b(): log.info(2)",
    "compiled regex": "from re import compile\nP = compile('x')\ndef a(): P.match('')\ndef b(): P.match('')",
    "libraries": "import json, random\ndef a(): random.seed(1)\ndef b(): json.dumps(random.random())",
    "read-only dict": "R = {'x': 1}\ndef a(k): return R[k] if k in R else sorted(R)\ndef b(k): return R.get(k)",
    "read-only nested dict": "R = {'x': {'y': 1}}\ndef a(): return R['x']['y']\ndef b(): return ', '.join(R.keys())",
    "settings": "import os\nfrom pathlib import Path\nK = os.getenv('K', '').strip()\n"
    "P = Path(__file__).resolve().parent / 'x'\ndef a(): return K, P\ndef b(): return K, P",
    "shadowing local variable": "d = []\ndef a(d): d.append(1)\ndef b():\n d = []\n d.append(1)",
    "dataclass": "from dataclasses import dataclass, field\n@dataclass\nclass P:\n"
    " x: list = field(default_factory=list)\ndef a(p: P): return P()\ndef b(): return P()",
    "server decorator": "from mcp import S\ns = S()\n@s.tool()\ndef a(): ...\n@s.tool\ndef b(): ...",
    "mutation in main block": "D = [1]\ndef a(): return D[0]\ndef b(): return D[0]\nif __name__ == '__main__': D.pop()",
}


def get_group(name, group_by_file=False):
    return ToolResolver().find_tool(name).get_group(group_by_file)


@pytest.mark.parametrize("source", SHARED_STATE_SOURCES.values(), ids=SHARED_STATE_SOURCES)
def test_tools_that_reach_same_state_share_group(write_file, source):
    write_file("tools.py", source + "\ndef stateless(): return 1")
    group = get_group("a")
    assert {"a", "b"} <= set(group.tool_names)
    assert group.state_descriptions
    assert group.key == get_group("b").key
    assert "stateless" not in group.tool_names or "the module's variables" in group.state_descriptions


@pytest.mark.parametrize("source", STATELESS_SOURCES.values(), ids=STATELESS_SOURCES)
def test_immutable_and_read_only_values_are_not_state(write_file, source):
    write_file("tools.py", source)
    assert [(get_group(name).tool_names, get_group(name).state_descriptions) for name in "ab"] == [
        (("a",), ()),
        (("b",), ()),
    ]


def test_disjoint_state_gives_separate_groups_unless_grouped_by_file(write_file):
    write_file("tools.py", "x = []\ny = []\ndef a(): x.append(1)\ndef b(): y.append(1)")
    assert (get_group("a").tool_names, get_group("a").state_descriptions) == (("a",), ("the variable `x`",))
    assert get_group("a", group_by_file=True).tool_names == ("a", "b")


@pytest.mark.parametrize(
    ("writer_source", "reader_source"),
    [
        ("import store\ndef put(): store.n += 1", "import store\ndef get(): return store.n"),
        ("from . import store\ndef put(): store.n += 1", "import tools.store as s\ndef get(): return s.n"),
        (
            "from store import *\ndef put(): xs.append(1)",
            "from .store import xs as y\ndef get(): return len(y)",
        ),
        ("def put():\n import store\n store.new = 1", "def get():\n from store import new\n return new"),
        ("import store\ndef put(): setattr(store, 'n', 1)", "import store\ndef get(): return store.n"),
        (
            "import importlib\ndef put(): importlib.import_module('store').n += 1",
            "import tools.store\ndef get(): return tools.store.n",
        ),
        ("notes = []\ndef put(): notes.append(1)", "import writer\ndef get(): return len(writer.notes)"),
    ],
)
def test_state_is_shared_across_files_for_each_import_form(write_file, writer_source, reader_source):
    write_file("tools/store.py", "n = 0\nxs = []")
    write_file("tools/writer.py", writer_source)
    write_file("tools/reader.py", reader_source)
    with Executor() as executor:
        executor.run("put")
        assert executor.run("get") == 1


def test_analysis_handles_reexports_named_like_their_modules(write_file):
    write_file("kit/__init__.py", "from kit.a import a\nfrom kit.a.a import a\nfrom kit import *")
    write_file("kit/a/__init__.py", "from kit.a.a import a\nfrom kit.a import a")
    write_file("kit/a/a.py", "a = []")
    write_file("tools.py", "import kit\nfrom kit.a.a import a as x\ndef a(): kit.a.append(1)\ndef b(): return x[0]")
    assert get_group("a").tool_names == ("a", "b")


def test_tools_that_share_state_cannot_have_different_policies(write_file):
    write_file("tools.py", SHARED_STATE_SOURCES["list"])
    with Executor(policies={"a": Policy(cpu=5)}) as executor, pytest.raises(InvalidPolicy) as error:
        executor.run("b")
    assert all(fragment in str(error.value) for fragment in ("`a`", "`b`", "the variable `notes`"))


STATEMENT_TEMPLATES = [
    "L{0}.append(1)",
    "r += len(L{0})",
    "D{0}['k'] += 1",
    "r += D{0}['k']",
    "C{0}.n += 1",
    "r += C{0}.n",
    "r += _bump{0}()",
    "r += N{0}",
    "_alias{0}.append(1)",
    "r += len(_default{0}())",
]
STATE_TEMPLATE = """
    L{0} = []
    D{0} = dict(k=0) if {0} else {{'k': 0}}
    N{0} = 0
    _alias{0} = L{0}
    class C{0}:
        n = 0
    def _bump{0}():
        global N{0}
        N{0} += 1
        return N{0}
    def _default{0}(seen=[]):
        seen.append(1)
        return seen
"""


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.lists(st.builds(str.format, st.sampled_from(STATEMENT_TEMPLATES), st.integers(0, 1)), max_size=2),
        min_size=4,
        max_size=4,
    ),
    st.lists(st.integers(0, 3), min_size=8, max_size=16),
)
def test_one_namespace_per_group_gives_same_results_as_single_namespace(write_file, tool_bodies, tool_indexes):
    source = "".join(textwrap.dedent(STATE_TEMPLATE.format(index)) for index in (0, 1))
    for index, statements in enumerate(tool_bodies):
        source += "\n    ".join([f"def t{index}():", "r = 0", *statements, "return r\n"])
    write_file("tools.py", source)

    def create_namespace():
        exec(source, namespace := {})
        return namespace

    resolver, reference_namespace, namespaces_by_group = ToolResolver(), create_namespace(), {}
    for name in (f"t{index}" for index in tool_indexes):
        group = resolver.find_tool(name).get_group(False)
        group_namespace = (
            namespaces_by_group.setdefault(group.key, create_namespace())
            if group.state_descriptions
            else create_namespace()
        )
        assert group_namespace[name]() == reference_namespace[name]()
