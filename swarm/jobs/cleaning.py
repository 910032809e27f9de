"""Removing jobs that have ended, with their files. Their ids are never given out again."""

import json
import os
from pathlib import Path

from swarm.files import explained_write
from swarm.jobs import records
from swarm.jobs.database import Database
from swarm.jobs.job import ACTIVE, Job

_IDLE_PIPELINES = f"""SELECT pipeline FROM stages JOIN jobs ON id = job
    GROUP BY pipeline HAVING NOT sum(state IN {ACTIVE})"""


def remove_ended(db: Database) -> list[Job]:
    """A stage's newest job is how its pipeline knows what is done, so it stays for as long as that file does."""
    with db.transaction(), explained_write(db.folder):
        for (file,) in db.execute(_IDLE_PIPELINES).fetchall():
            if not Path(os.fsdecode(file)).exists():
                db.execute("DELETE FROM stages WHERE pipeline = ?", [file])
        ids = records.ids_where(db, f"state NOT IN {ACTIVE} AND id NOT IN (SELECT job FROM stages)")
        ended = records.list_jobs(db, ids)
        for job in ids:  # the files first: once a job's row has gone, nothing would find them
            for path in (db.log_file(job), db.lock_file(job), db.report_file(job)):
                path.unlink(missing_ok=True)
        db.execute("DELETE FROM jobs WHERE id IN (SELECT value FROM json_each(?))", [json.dumps(list(ids))])
        db.execute("DELETE FROM needs WHERE job NOT IN (SELECT id FROM jobs)")
    return ended
