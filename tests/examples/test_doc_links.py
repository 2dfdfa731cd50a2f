"""Links in the docs, and paths of pages that other files mention."""

import re
import subprocess

from tests.examples.test_docs import PAGES, ROOT


def links_in(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    return re.findall(r"\]\((?!http)([^)]+)\)", prose)


def exists(page, anchor):
    if not (anchor and page.exists()):
        return page.exists()
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_readmes_tables_list_exactly_the_pages_that_are_checked():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.M)

    assert sorted(ROOT / path for path in ["README.md", *listed]) == PAGES
    assert {path.split("/")[1] for path in listed} == {"tutorials", "guides", "reference"}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for target in links_in(page):
            path, _, anchor = target.partition("#")
            if not exists(page.parent / path if path else page, anchor):
                broken.append(f"{page.name}: {target}")
    assert broken == []


def test_every_page_that_a_tracked_file_mentions_exists():
    # The pattern takes in a whole URL, so that other projects' docs can be told from ours.
    pattern = r"[[:alnum:]_.:/-]*docs/[[:alnum:]_/-]+\.md(#[[:alnum:]_-]+)?"
    search = ["git", "grep", "-I", "--only-matching", "-E", pattern]
    found = subprocess.run(search, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    missing = []
    for line in found.splitlines():
        path, _, anchor = line.partition(":")[2].lstrip("./").partition("#")
        if path.startswith("docs/") and not exists(ROOT / path, anchor):
            missing.append(line)
    assert missing == []
