"""Programs and explanations as a notebook shows them."""

import re
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

import functrace as ft
from functrace.reports.graph import graph_of
from functrace.reports.repeats import folded


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.markup = shown._repr_html_()
        self.elements, self.open, self.texts = [], [], []
        self.feed(self.markup)
        assert not self.open and self.markup.isascii()

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open and self.open[-1] != "style":
            self.texts.append((self.open[-1], data))

    @property
    def text(self):
        return "".join(text for _, text in self.texts)

    def inside(self, tag):
        return [text for owner, text in self.texts if owner == tag]

    def of_class(self, name):
        return [attributes for _, attributes in self.elements if name in attributes.get("class", "").split()]


def block(h, w):
    return h + F.gelu(F.layer_norm(h, h.shape[-1:]) @ w)


def network(layer):
    def loss(weights, h):
        for w in weights:
            h = layer(h, w)
        return h.square().mean()

    return loss


def arguments(depth):
    return [torch.ones(64, 64) for _ in range(depth)], torch.ones(512, 64)


def test_a_program_is_its_text_with_highlights():
    program = ft.make_ir(lambda x: (x * 0.5).tanh().sum())(torch.ones(3))
    page = Page(program)
    assert page.text == str(program)
    assert page.inside("b") == ["mul", "tanh", "sum"]
    assert page.inside("strong") == ["program", "return"]
    assert page.inside("em") == ["0.5"]
    assert set(page.inside("var")) == {"f32[3]", "f32[]"}


def test_a_page_has_every_step_with_its_source_and_lines():
    report = ft.explain(ft.grad(network(block)), *arguments(2), backend="cpu")
    page = Page(report)
    assert len(page.of_class("box")) == len(report.steps)
    assert {kernel.source for kernel in report.kernels} <= set(page.inside("pre"))
    assert "in block:  return h + F.gelu(F.layer_norm(h, h.shape[-1:]) @ w)" in page.text
    assert len(page.of_class("curve")) == 1 and report.without_remat is None


def test_a_page_needs_no_script_or_network_and_fixes_no_theme():
    page = Page(ft.explain(ft.grad(network(ft.remat(block))), *arguments(2), backend="cpu"))
    assert not {"script", "link", "img", "iframe", "a"} & {tag for tag, _ in page.elements}
    assert not {"src", "href", "id"} & {name for _, attributes in page.elements for name in attributes}
    styles = "".join(re.findall(r"<style>(.*?)</style>", page.markup, re.DOTALL))
    assert "url(" not in styles and "@import" not in styles
    assert not re.search(r"[{;]color:(?!inherit|color-mix)|background:(?!none|color-mix|#\w{4}\b)", styles)


def test_edges_follow_values_through_views():
    def f(x, w):
        y = (x @ w).t()
        return (y @ x).sum(), y @ w[:, :1]

    flow = ft.explain(f, torch.ones(4, 4), torch.ones(4, 4), backend="torch")._flow
    assert [(node.step.primitive, node.sources) for node in flow.nodes] == [
        ("matmul", ()),
        ("matmul", (0,)),
        ("sum", (1,)),
        ("matmul", (0,)),
    ]


def checkpointed(h, w):
    return torch.utils.checkpoint.checkpoint(block, h, w, use_reentrant=False)


@pytest.mark.parametrize(
    "loss",
    [network(ft.remat(block)), network(checkpointed), ft.remat(network(block), budget="1MiB")],
    ids=["remat", "checkpoint", "budget"],
)
def test_memory_is_compared_with_the_same_call_without_remat(loss):
    report = ft.explain(ft.jit(ft.grad(loss)), *arguments(6), backend="cpu")
    plain = ft.explain(ft.grad(network(block)), *arguments(6), backend="cpu")
    assert report.without_remat.memory == plain.memory
    assert report.peak_bytes < report.without_remat.peak_bytes == plain.peak_bytes
    assert len(Page(report).of_class("curve")) == 2
    assert [line.split()[-2] for line in str(report).splitlines()[-2:]] == ["with", "without"]


def test_the_bodies_of_loops_have_graphs_and_their_remat_is_compared():
    def gradient(step):
        return ft.grad(lambda ws, h: ft.scan(lambda h, w: (step(h, w), None), h, ws)[0].sum())

    args = torch.ones(9, 64, 64), torch.ones(512, 64)
    report = ft.explain(gradient(ft.remat(block)), *args, backend="cpu")
    assert report.without_remat.peak_bytes == ft.explain(gradient(block), *args, backend="cpu").peak_bytes
    assert len(Page(report).of_class("box")) == len(report.steps)
    assert str(report).count("body, 9 times:") == 2


def test_names_from_the_users_code_stay_text(tmp_path):
    markup = "<img src=x onerror=alert(1)>&amp;\"'é"
    source = """
def f(x):
    y = ft.checkpoint_name(x.exp() @ x, name)  # </pre></svg><script>alert(2)</script>
    return ft.scan(lambda c, _: (c.sin() @ y, None), y, length=2)[0].sum()
"""
    path = tmp_path / f"{markup}.py"
    path.write_text(source)
    namespace = {"ft": ft, "name": f"</pre>{markup}"}
    exec(compile(source, str(path), "exec"), namespace)
    f = namespace["f"]
    f.__code__ = f.__code__.replace(co_name=f"</td>{markup}")
    program, report = ft.make_ir(f)(torch.ones(4, 4)), ft.explain(ft.grad(ft.remat(f)), torch.ones(4, 4))
    program.name = report.program.name = f"</code>{markup}"
    for page in Page(program), Page(report):
        assert not {"img", "script"} & {tag for tag, _ in page.elements}
        assert f"{markup}.py:3" in page.text and f"</code>{markup}" in page.text
    assert f"name=</pre>{markup}" in Page(program).text
    assert "</pre></svg><script>" in Page(report).text and f"</td>{markup}" in Page(report).text


def test_layers_are_shown_once():
    report = ft.explain(ft.grad(network(block)), *arguments(30), backend="cpu")
    runs = list(folded(report._flow.nodes))
    assert [node for run in runs for node in list(run.shown) * run.times] == list(report._flow.nodes)
    assert len(Page(report).of_class("frame")) == 2
    assert len(Page(report).of_class("box")) < 25 and len(str(report).splitlines()) < 60


def test_five_thousand_equations_that_never_repeat_make_a_small_page():
    def shrinking(x):
        for _ in range(2500):
            x = x[1:].sin()
        return x

    report = ft.explain(shrinking, torch.ones(2600), backend="torch")
    assert len(report.program.equations) >= 5000
    assert len(Page(report).markup) < 200_000 and "2,380 more steps" in Page(report).text
    listing = Page(report.program)
    assert len(listing.markup) < 100_000 and "more lines" in listing.text
    assert listing.text.endswith(str(report.program)[-200:])
    boxes = graph_of(report._flow).boxes
    assert len({(box.x, box.y) for box in boxes}) == len(boxes)


@pytest.mark.parametrize("f", [lambda x: x, lambda x: None, lambda x: x[:0].sin(), torch.special.i0e])
def test_a_call_with_little_to_do_has_a_page(f, backend):
    report = ft.explain(f, torch.ones(3))
    assert f"on the {backend} backend" in Page(report).text
    assert all(name in Page(report).text for name in report.fallbacks)
