"""``python -m bench.dashboard``: photograph the dashboard during a solve on G1. Needs Chromium."""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from bench import graphs

PICTURE = Path(__file__).parents[1] / "docs" / "img" / "dashboard.png"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PARTLY_SOLVED = """() => Bokeh.documents.some(page => [...page.all_models].some(
    ({data}) => data?.memory?.[data.name?.indexOf?.("whole-solve")] >= 7))"""

if __name__ == "__main__":
    command = [sys.executable, "-m", "streamsvd", "svd", graphs.text_file("G1"), "-k", "12"]
    command += ["--tol", "1e-3", "--dashboard", "--memory-limit", "4GB"]
    with sync_playwright() as driver, subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1400, "height": 760})
        page.goto(next(line for line in job.stderr if b"Dashboard" in line).split()[-1].decode())
        page.wait_for_function(PARTLY_SOLVED, polling=500, timeout=900_000)
        page.screenshot(path=PICTURE)
        browser.close()
        job.terminate()
        sys.stderr.buffer.write(job.stderr.read())
