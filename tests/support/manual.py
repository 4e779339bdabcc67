"""The code blocks of the docs."""

import re

from dev.private_airflow import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page, header):
    return re.findall(rf"^```{header}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def write_files(page, folder):
    paths = []
    for name, text in blocks_of(page, r'\w+ title="([\w.]+)"'):
        paths.append(folder / name)
        paths[-1].write_text(text)
    return paths
