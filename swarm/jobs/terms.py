"""From what people type to a job's terms. `spell` gives an option's name as they wrote it."""

from collections.abc import Callable

from swarm.errors import SwarmError
from swarm.jobs.job import GRACE_SECONDS, Terms
from swarm.units import checked_bytes, checked_number, checked_seconds

_LOWEST_PRIORITY = -(10**9)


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
        priority=checked_number(spell("priority"), priority, _LOWEST_PRIORITY),
        cpus=checked_number(spell("cpus"), cpus, 1),
        gpus=checked_number(spell("gpus"), gpus, 0),
        memory=0 if memory is None else checked_bytes(spell("memory"), memory),
        grace=checked_seconds(spell("grace"), grace),
        timeout=None if timeout is None else checked_seconds(spell("timeout"), timeout),
        retries=checked_number(spell("retries"), retries, 0),
    )
    if terms.timeout == 0:
        raise SwarmError(f"{spell('timeout')} is {timeout!r}, which leaves no time. For no limit, leave it out.")
    return terms
