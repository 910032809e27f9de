"""A one-machine Slurm cluster on loopback: munged, slurmctld and slurmd, run as whoever runs the tests."""

import os
import pwd
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.commands import wait_for
from tests.launchers.daemons import addresses_listened_on, daemon, program
from tests.servers import free_ports

# Jobs in "urgent" preempt the others. `cred_expire` is also how long a requeued job must wait.
CONFIG = """
ClusterName=lab
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
NodeName=box NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=spare Nodes=box Default=YES PriorityTier=1
PartitionName=cancelling Nodes=box PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=box PriorityTier=2 PreemptMode=OFF
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def slurm_cluster(folder):
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Slurm listens on the address of the machine's name, which is not a loopback one here.")
    user = pwd.getpwuid(os.getuid()).pw_name
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=free_ports(2), user=user, folder=folder))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = [program("munged", "munge"), "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        stack.callback(_end_step_daemons, folder)
        daemons = [stack.enter_context(daemon(munged, folder / "munged.txt"))]
        wait_for((folder / "munge.socket").exists)
        for name, options in (("slurmctld", []), ("slurmd", ["-N", "box"])):
            daemons.append(stack.enter_context(daemon([program(name, name), "-D", *options], folder / f"{name}.txt")))

        def is_ready():
            assert all(each.poll() is None for each in daemons), [log.read_text() for log in folder.glob("*.txt")]
            return subprocess.run(["sinfo", "-h", "-p", "spare", "-o", "%T"], capture_output=True).stdout == b"idle\n"

        wait_for(is_ready)
        assert all(address.startswith("127.") for each in daemons for address in addresses_listened_on(each))
        yield


def _end_step_daemons(folder):
    """They leave slurmd's family, and would wait for ever to report to it. Ours have its log open."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "slurmstepd" and f"{folder}/slurmd.log" in (
                each.path for each in process.open_files()
            ):
                process.kill()
