"""``python -m bench.dashboard``: photograph the dashboard while G2 is clustered. Needs Chromium."""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from bench import graphs

PICTURE = Path(__file__).parents[1] / "docs" / "img" / "dashboard.png"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PRODUCTS_DONE = """() => Bokeh.documents.some(page => [...page.all_models].some(
    model => (model.data?.name ?? []).filter?.(name => name == "product").length >= 32))"""

if __name__ == "__main__":
    command = [sys.executable, "-m", "streamsvd", "cluster", graphs.text_file("G2"), "-k", "10"]
    command += ["--dashboard", "--memory-limit", "4GB"]
    with sync_playwright() as driver, subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 760})
        page.goto(next(line for line in job.stderr if b"Dashboard" in line).split()[-1].decode())
        page.wait_for_function(PRODUCTS_DONE, polling=500, timeout=900_000)
        page.screenshot(path=PICTURE)
        browser.close()
        sys.stderr.buffer.write(job.stderr.read())
