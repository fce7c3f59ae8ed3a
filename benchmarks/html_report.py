"""How long Chromium takes to open the HTML report of SmolLM2's graph, against that of one layer.

python benchmarks/html_report.py
"""

import shutil
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from transformers import AutoConfig, AutoModelForCausalLM

import fxmend


def report_of(layers):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = AutoConfig.from_pretrained(name, num_hidden_layers=layers, use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        return fxmend.diagnose(model, torch.zeros(1, 8, dtype=torch.long), "xnnpack")


def seconds_to_open(browser, file):
    with browser.new_page(offline=True) as page:
        started = time.perf_counter()
        page.goto(file.as_uri())
        page.locator("canvas").first.wait_for()
        page.evaluate("new Promise(requestAnimationFrame)")
        return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        file, times = Path(folder, "report.html"), []
        for layers in (1, 30):
            report = report_of(layers)
            file.write_text(report.render("html"), encoding="utf-8")
            times.append(min(seconds_to_open(browser, file) for _ in range(3)))
            print(
                f"{len(report.graph):,} nodes: {times[-1]:.2f} s, {times[-1] / times[0]:.1f} times"
            )
