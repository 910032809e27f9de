"""OpenSSH's sshd on loopback, with hosts that each have a SWARM_HOME of their own."""

import os
import pwd
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.commands import wait_for
from tests.launchers.daemons import daemon, is_listening, program
from tests.servers import NO_OUTSIDE_SERVICES, free_ports


@contextmanager
def ssh_hosts(folder, homes):
    """Yields the folder of an `ssh` that knows the hosts in `homes`, and one named "down".

    ssh finds its config through the password file, not through HOME, so that `ssh` is the real one with -F.
    """
    port, closed_port = free_ports(2)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nUseDNS no\nAuthenticationMethods publickey\n"
        "AcceptEnv SWARM_HOME HOME PIP_* HF_* AWS_*\n"
    )
    inherited = NO_OUTSIDE_SERVICES | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "PIP_NO_INDEX": "1"}
    inherited |= {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}", "HOME": str(folder)}
    settings = " ".join(f"{name}={value}" for name, value in inherited.items())
    (folder / "config").write_text(
        f"Host down\n  Port {closed_port}\n"
        + "".join(f'Host {host}\n  SetEnv "SWARM_HOME={home}" {settings}\n' for host, home in homes.items())
        + f"Host *\n  HostName 127.0.0.1\n  Port {port}\n  User {pwd.getpwuid(os.getuid()).pw_name}\n"
        f"  IdentityFile {folder}/user\n  IdentitiesOnly yes\n  IdentityAgent none\n"
        f"  UserKnownHostsFile {folder}/known\n  RequestTTY force\n"
    )
    wrapper = folder / "bin/ssh"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\nexec {shlex.join([program("ssh", "openssh-client"), "-F", f"{folder}/config"])} "$@"\n'
    )
    wrapper.chmod(0o755)
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # an empty folder that sshd's own service would make
    command = [program("sshd", "openssh-server"), "-D", "-e", "-f", folder / "sshd_config"]
    with daemon(command, folder / "log.txt") as server:
        wait_for(lambda: server.poll() is not None or is_listening(port))
        assert server.poll() is None, (folder / "log.txt").read_text()
        yield wrapper.parent
