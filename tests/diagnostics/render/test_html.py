"""The page in real Chromium, which must be on PATH."""

import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from transformers import LlamaConfig, LlamaForCausalLM

import fxmend
from fxmend.diagnostics import Source
from fxmend.diagnostics.report import GraphNode, Layer, Lifted, render

CY = "document.querySelector('.graph')._cyreg.cy"
MARKUP = "</script><img src=x onerror=\"throw 'ran'\"><b>{{ 7*7 }}</b><!--"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on PATH (Debian: apt-get install chromium)."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a document. It must raise no error and ask for no other file."""
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    file = tmp_path / "report.html"
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda m: m.type in ("error", "warning") and problems.append(m.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_document(document):
        file.write_text(document, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_document
    page.screenshot(path=tmp_path / "report.png", full_page=True)
    page.close()
    assert problems == []
    assert requests == [file.as_uri()]


def drawn(page):
    """The data of each drawn node and box, by the first line of its label."""
    nodes = page.evaluate(f"{CY}.nodes().map(node => node.data())")
    return {node["label"].split("\n")[0]: node for node in nodes}


def click(page, label):
    position = page.evaluate(
        f"""id => {{
            const node = {CY}.$id(id), {{x1, y1}} = node.renderedBoundingBox();
            return node.isParent() ? {{x: x1 + 6, y: y1 + 26}} : node.renderedPosition();
        }}""",
        drawn(page)[label]["id"],
    )
    page.locator(".graph").click(position=position)


def test_a_click_on_a_node_shows_its_line_shapes_reason_and_fix(visit, lowered):
    page = visit(lowered.render("html"))
    details = page.locator(".details")
    click(page, "im2col")
    for fact in ("stereo.py:41", "F.unfold(x, 3", "float32[1, 4, 6, 10]", "strided slices"):
        expect(details).to_contain_text(fact)
    click(page, "sort_1")
    for fact in ("the CPU", "no builder", "Use topk."):
        expect(details).to_contain_text(fact)


def test_nodes_are_grouped_by_module_coloured_by_place_and_marked(visit, lowered):
    page = visit(lowered.render("html"))
    nodes = drawn(page)
    assert nodes["conv2d"]["parent"] == nodes["relu"]["parent"] == nodes["stem"]["id"]
    assert nodes["conv2d"]["fill"] == nodes["im2col"]["fill"]
    assert len({nodes[name]["fill"] for name in ("x", "conv2d", "sort", "add")}) == 4
    assert {name for name, node in nodes.items() if "mark" in node} == {"im2col", "sort", "sort_1"}

    click(page, "head")
    assert "sort" not in drawn(page)
    assert drawn(page)["head"]["mark"] == nodes["sort"]["mark"]
    click(page, "head")
    assert "sort" in drawn(page)


def test_the_error_is_plotted_by_output_and_by_node(visit, lowered):
    page = visit(lowered.render("html"))
    lossy, identical = (bar.bounding_box() for bar in page.locator("rect.program").all())
    assert lossy["width"] / identical["width"] == pytest.approx(41.26 / 80, abs=0.01)
    expect(page.locator("rect.quantization")).to_have_count(2)
    page.locator(".along circle").nth(2).click()
    expect(page.locator(".details")).to_contain_text("44.0 dB")


@pytest.mark.parametrize("module", ["", "layers.{layer}.block{block}"])
def test_five_thousand_nodes_are_drawn_a_few_at_a_time(visit, lowered, crash, module):
    graph = tuple(
        GraphNode(
            name=f"op_{i}",
            op="aten.add",
            # A chain, with residual connections and a mask that every layer reads.
            inputs=(f"op_{i - 1}", *[f"op_{i - 10}"] * (i % 10 == 0), *["op_0"] * (i % 50 == 7)),
            source=Source(module=module.format(layer=i // 50, block=i % 50 // 10)),
            on_cpu=i == 3000,
            partition=None if i == 3000 else int(i > 3000),
            db=70 - i / 200,
        )
        for i in range(5000)
    )
    findings = (crash.model_copy(update={"nodes": ("op_4321",)}),)
    page = visit(lowered.model_copy(update={"graph": graph, "findings": findings}).render("html"))
    assert len(drawn(page)) <= 50
    assert sum("mark" in node for node in drawn(page).values()) == 1

    for wanted in range(100, 5000, 1000):
        page.get_by_role("searchbox").fill(f"op_{wanted} ")
        page.keyboard.press("Enter")
        assert f"op_{wanted}" in drawn(page)
        assert len(drawn(page)) <= 120

    page.get_by_role("button", name="Show in the graph").click()
    expect(page.locator(".details > h4")).to_have_text("op_4321")
    click(page, "op_4322")
    expect(page.locator(".details > h4")).to_have_text("op_4322")


def test_the_users_text_stays_text(visit, lowered, crash):
    source = Source(file=MARKUP, line=1, text=MARKUP, module=MARKUP, module_type=MARKUP)
    changes = {"message": MARKUP, "help": MARKUP, "source": source, "nodes": (MARKUP,)}
    report = lowered.model_copy(
        update={
            "findings": (crash.model_copy(update=changes),),
            "graph": (GraphNode(name=MARKUP, op=MARKUP, source=source, db=1.0),),
            "notes": (MARKUP,),
        }
    )
    page = visit(report.render("html"))
    page.get_by_role("button", name="Show in the graph").click()
    expect(page.locator(".details > h4")).to_have_text(MARKUP)
    expect(page.locator(".findings pre")).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)


def test_several_targets_share_a_page(visit, diagnosed, lowered):
    page = visit(render([diagnosed, lowered], "html"))
    expect(page.locator("body > .scroll tbody tr")).to_have_count(2)
    expect(page.locator(".report")).to_have_count(2)
    assert "im2col" in drawn(page)


def test_in_a_notebook_the_report_keeps_to_its_frame(visit, lowered):
    page = visit(f'<!doctype html><meta charset="utf-8"><h2>cell</h2>{lowered._repr_html_()}')
    frame = page.frames[1]
    expect(frame.locator(".toolbar .legend")).to_contain_text("partition 1")
    assert frame.evaluate("window.origin") == "null"
    assert page.evaluate("typeof cytoscape") == "undefined"
    expect(page.locator("h2")).to_have_css("font-size", "24px")


def test_a_language_model_of_thirty_layers_is_folded(visit):
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=30, use_cache=False, **sizes)).eval()
        report = fxmend.diagnose(model, torch.zeros(1, 8, dtype=torch.long), "xnnpack")
    nodes = [node for node in report.graph if node.op != "input"]
    wrong = next(n for n in nodes if n.source.module == "model.layers.17.mlp.down_proj")
    layers = [
        Layer(node=n.name, op=n.op, db=30, own_db=9 if n is wrong else 70, departs=n is wrong)
        for n in nodes
    ]
    lifted = [Lifted(node=wrong.name, tensor="input", precision="fp32")]
    page = visit(report.model_copy(update={"layers": layers, "lifted": lifted}).render("html"))
    folded = drawn(page)["model.layers.0 to model.layers.29"]["label"]
    assert len(nodes) > 1800 and len(drawn(page)) <= 50 and len(report.findings) < 30
    assert "\n30 \u00d7 " in folded and "1 with more bits" in folded
    page.locator("circle.too-low").click()
    for fact in ("layers.17.mlp.down_proj", "9.0 dB", "its input, to fp32"):
        expect(page.locator(".details")).to_contain_text(fact)
