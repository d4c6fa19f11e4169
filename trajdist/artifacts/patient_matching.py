"""Matching of patient identifiers across cohorts, whose tables may format them differently."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from trajdist.ingest.tables.text import normalize_identifier, normalize_text

PatientIdentifier = tuple[str, str]  # a patient's name and its issuer, which is empty if unknown

QUALIFIED_NAME_PATTERN = re.compile(r"(.+?) \((.+)\)")


def match_identifiers(
    queries: Iterable[PatientIdentifier], references: Iterable[PatientIdentifier]
) -> list[bool]:
    """Return, for each of `queries`, whether one of `references` may be the same patient.

    Two identifiers match if their normalized IDs are equal, and their issuers are equal or either
    is unknown.
    """
    issuers_by_id = defaultdict[str, set[str]](set)
    for reference in references:
        for patient_id, issuer in _parse_identifier(*reference):
            issuers_by_id[patient_id].add(issuer)
    return [
        any(
            not issuer or not issuers_by_id[patient_id].isdisjoint(("", issuer))
            for patient_id, issuer in _parse_identifier(*query)
            if patient_id in issuers_by_id
        )
        for query in queries
    ]


def _parse_identifier(name: str, issuer: str) -> Iterator[PatientIdentifier]:
    """Yield each normalized ID and issuer that `name` can denote.

    `pack` names a patient `ID (issuer)` where IDs collide, and a manifest can repeat such a name.
    """
    suffix = f" ({issuer})".casefold()
    if issuer and name.casefold().endswith(suffix):
        name = name[: -len(suffix)]
    yield normalize_identifier(name), normalize_text(issuer)
    if not issuer and (match := QUALIFIED_NAME_PATTERN.fullmatch(name)):
        yield normalize_identifier(match[1]), normalize_text(match[2])
