"""Handlers that work out the licence of an installed package, from its own metadata and files."""

import asyncio
import re
from importlib import metadata

from pydantic import BaseModel

import wf_core as wf

# Words that only this licence's text has. The first match wins, so the narrower ones come first.
TEXTS = {
    "LGPL": ["gnu lesser general public license version"],
    "MPL-2.0": ["mozilla public license version 2.0"],
    "GPL": ["gnu general public license version", "everyone is permitted to copy"],
    "Apache-2.0": ["apache license", "version 2.0"],
    "PSF-2.0": ["python software foundation license"],
    "BSD-3-Clause": ["redistribution and use in source and binary forms", "endorse or promote"],
    "BSD-2-Clause": ["redistribution and use in source and binary forms"],
    "MIT": ["permission is hereby granted, free of charge", "shall be included in all"],
    "ISC": ["distribute this software for any purpose with or without fee", "provided that"],
    "Unlicense": ["free and unencumbered software released into the public domain"],
}
# How metadata names a licence, in its License field or a classifier.
NAMES = {
    "LGPL": r"lgpl|lesser general public",
    "GPL": r"\bgpl|gnu general public",
    "MPL-2.0": r"mpl.2|mozilla public license 2",
    "Apache-2.0": r"apache",
    "PSF-2.0": r"\bpsf|python software foundation",
    "BSD": r"bsd",
    "MIT": r"\bmit\b(?! no|-0)",
    "ISC": r"\bisc",
    "Unlicense": r"unlicense",
    "Artistic": r"artistic",
}
COPYLEFT = re.compile(r"GPL|MPL")


class Declared(BaseModel):
    version: str
    expression: str | None
    named: list[str]


class Verdict(BaseModel):
    package: str
    version: str
    licence: str | None
    evidence: str
    doubt: str | None = None


@wf.node(threaded=True)
def installed_packages() -> list[str]:
    return sorted(
        {re.sub(r"[-_.]+", "-", found.name).lower() for found in metadata.distributions()}
    )


@wf.node(threaded=True)
def read_metadata(package: str) -> Declared:
    fields = metadata.metadata(package)
    lines = [line for line in fields.get_all("Classifier", []) if line.startswith("License ::")]
    if len(field := fields.get("License", "")) < 100:  # A longer one is a text, not a name.
        lines.append(field)
    named = {
        name for name, words in NAMES.items() for line in lines if re.search(words, line, re.I)
    }
    named -= {"GPL"} if "LGPL" in named and not any("(GPL" in line for line in lines) else set()
    return Declared(
        version=fields["Version"], expression=fields.get("License-Expression"), named=sorted(named)
    )


def licence_files(package: str) -> list[metadata.PackagePath]:
    return [
        file
        for file in metadata.files(package) or []
        if file.parts[0].endswith("-info") and re.search(r"licen[cs]e|copying", file.name, re.I)
    ]


@wf.node(threaded=True)
def read_licence_files(package: str) -> list[str]:
    found = set()
    for file in licence_files(package):
        text = " ".join(file.locate().read_text(errors="replace").lower().split())
        matches = {
            name: text.find(words[0])
            for name, words in TEXTS.items()
            if all(w in text for w in words)
        }
        # A file may go on to quote other licences. Its own comes first.
        found |= {min(matches, key=matches.get)} if matches else set()
    return sorted(found)


def judge(package: str, declared: Declared, in_files: list[str]) -> Verdict:
    named = [
        next((exact for exact in in_files if exact.startswith(name)), name)
        for name in declared.named
    ]
    if declared.expression:
        licence, evidence, doubt = declared.expression, "License-Expression", None
    elif named:
        licence, evidence = (
            ", ".join(named),
            "metadata and files" if set(named) & set(in_files) else "metadata",
        )
        doubt = "its metadata names several licences" if len(named) > 1 else None
        if in_files and not set(named) & set(in_files):
            doubt = f"its licence files read as {', '.join(in_files)}"
    else:
        licence, evidence = ", ".join(in_files) or None, "files"
        doubt = (
            None
            if len(in_files) == 1
            else "its files hold several licences"
            if in_files
            else "no licence found"
        )
    if licence and COPYLEFT.search(licence):
        doubt = doubt or "it is copyleft"
    return Verdict(
        package=package, version=declared.version, licence=licence, evidence=evidence, doubt=doubt
    )


async def verdict_on(package: str) -> Verdict:
    """Not a handler: it is a part of the body that awaits it, and makes two calls at once."""
    declared, in_files = await asyncio.gather(
        wf.call(read_metadata, package), wf.call(read_licence_files, package)
    )
    return judge(package, declared, in_files)
