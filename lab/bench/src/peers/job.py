"""The job, for pyinfra."""

from pyinfra import host
from pyinfra.facts.files import File
from pyinfra.operations import files, server, systemd

files.put(src="params", dest="/etc/job/params")
if host.get_fact(File, path="/etc/job/servers") is None:
    server.script(src="configure")
files.put(src="proxy", dest="/etc/job/proxy")
written = files.put(src="job.service", dest="/etc/systemd/system/job.service")
systemd.daemon_reload(_if=written.did_change)
systemd.service("job", running=True, enabled=True)
