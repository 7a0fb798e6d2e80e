"""The manual as it comes in the archive."""

from manual import broken_links
from samples import ROOT


def test_the_archive_has_every_page_and_all_that_they_link_to(archive):
    pages = {page.relative_to(archive) for page in archive.rglob("*.md")}
    assert {page.relative_to(ROOT) for page in ROOT.glob("docs/*.md")} < pages
    assert [link for page in pages for link in broken_links(archive / page)] == []
