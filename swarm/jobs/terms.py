"""From what people type to a job's terms. `spell` gives an option's name as they wrote it."""

from collections.abc import Callable

from swarm.errors import SwarmError
from swarm.jobs.job import GRACE_SECONDS, Terms
from swarm.units import parse_bytes, parse_duration

_LARGEST_NUMBER = 10**9
_LARGEST_AMOUNT = 10**18


def checked_terms(
    spell: Callable[[str], str],
    *,
    priority: object = 0,
    cpus: object = 1,
    gpus: object = 0,
    memory: object = None,
    grace: object = GRACE_SECONDS,
    timeout: object = None,
    retries: object = 0,
) -> Terms:
    terms = Terms(
        priority=whole_number(spell("priority"), priority, -_LARGEST_NUMBER),
        cpus=whole_number(spell("cpus"), cpus, 1),
        gpus=whole_number(spell("gpus"), gpus, 0),
        memory=0 if memory is None else int(_amount(spell("memory"), memory, parse_bytes)),
        grace=seconds(spell("grace"), grace),
        timeout=None if timeout is None else seconds(spell("timeout"), timeout),
        retries=whole_number(spell("retries"), retries, 0),
    )
    if terms.timeout == 0:
        raise SwarmError(f"{spell('timeout')} is {timeout!r}, which leaves no time. For no limit, leave it out.")
    return terms


def whole_number(label: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= _LARGEST_NUMBER:
        raise SwarmError(f"{label} is {value!r}, but should be a whole number from {least:,} to {_LARGEST_NUMBER:,}.")
    return value


def seconds(label: str, value: object) -> float:
    return _amount(label, value, parse_duration)


def _amount(label: str, value: object, parse: Callable[[str], float]) -> float:
    try:
        amount = value if isinstance(value, int | float) and not isinstance(value, bool) else parse(str(value))
    except ValueError as error:
        raise SwarmError(f"{label} is {value!r}, but {error}.") from None
    if not 0 <= amount <= _LARGEST_AMOUNT:
        raise SwarmError(f"{label} is {value!r}, which is {'too large' if amount > 0 else 'not zero or more'}.")
    return amount
