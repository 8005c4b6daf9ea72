"""Open a report in headless Chromium, save a picture of it, and list its errors and requests.

python -m experiments.browsing REPORT.html PICTURE.png [--height PIXELS] [--pdf FILE]
"""

import argparse
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from playwright.sync_api import Browser, Page, Playwright, sync_playwright

_WIDTH = 1000


@dataclass
class Visit:
    page: Page
    requests: list[str] = field(default_factory=list)
    """For anything but the page itself."""

    errors: list[str] = field(default_factory=list)


def open_browser(playwright: Playwright) -> Browser:
    """The system's, with no name resolving, so that the browser itself calls nobody."""
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def visit(browser: Browser, file: Path) -> Visit:
    seen, address = Visit(browser.new_page(viewport={"width": _WIDTH, "height": 800})), file.resolve().as_uri()
    seen.page.on("request", lambda request: request.url == address or seen.requests.append(request.url))
    seen.page.on("console", lambda message: seen.errors.append(message.text))
    seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
    seen.page.goto(address, wait_until="networkidle")
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--height", type=int, default=100_000, help="of the picture, from the top")
    parser.add_argument("--pdf", type=Path, help="also print it")
    args = parser.parse_args()
    with sync_playwright() as playwright:
        seen = visit(open_browser(playwright), args.report)
        part = {"x": 0, "y": 0, "width": _WIDTH, "height": args.height}
        seen.page.screenshot(path=args.picture, full_page=True, clip=part)
        if args.pdf:
            seen.page.pdf(path=args.pdf, format="A4", margin=dict.fromkeys(("top", "right", "bottom", "left"), "1cm"))
    print(f"requests: {seen.requests}\nerrors: {seen.errors}")
    sys.exit(bool(seen.requests or seen.errors))


if __name__ == "__main__":
    main()
