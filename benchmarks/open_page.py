"""Start Chromium, open a page, wait until it is drawn, and end: python -m benchmarks.open_page URL"""

import sys

from tests.support.browser import chromium

if __name__ == "__main__":
    with chromium() as context:
        page = context.new_page()
        page.goto(sys.argv[1])
        page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
