"""Two hosts, as network namespaces joined by a cable. Each one's name resolves to 127.0.1.1, as on stock Ubuntu."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.cli.test_launchers import BIN, TRAIN, arguments, started
from tests.support.processes import TIMEOUT, cli, wait_until
from tests.support.runs import assert_close

pytestmark = pytest.mark.matrix

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}
EPOCHS = "++train_conf.max_epoch=12"


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True, timeout=30).returncode == 0
    except FileNotFoundError:
        return False


@contextmanager
def host(name, folder):
    """Yield the process id that holds a new host's namespaces."""
    others = "".join(f"{address} {other}\n" for other, address in ADDRESSES.items() if other != name)
    (folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{others}")
    set_up = f"hostname {name} && mount --bind {name}.hosts /etc/hosts && ip link set lo up && exec sleep 3600"
    with started(["unshare", "--net", "--uts", "--mount", "sh", "-c", set_up], folder / "hosts.log") as holder:
        wait_until(lambda: holder.poll() is not None or Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        if holder.poll() is not None:
            pytest.skip(f"namespaces cannot be made here: {(folder / 'hosts.log').read_text()}")
        yield holder.pid


def on(pid, *command):
    return ["nsenter", f"--target={pid}", "--net", "--uts", "--mount", *map(str, command)]


@pytest.fixture
def hosts(tmp_path):
    if not (succeeds("ip", "link") and succeeds("unshare", "--net", "--uts", "--mount", "true")):
        pytest.skip("network namespaces need root, and the programs ip and unshare")
    with host("alpha", tmp_path) as alpha, host("beta", tmp_path) as beta:
        if not succeeds(*on(alpha, *f"ip link add cable type veth peer name cable netns {beta}".split())):
            pytest.skip("this kernel has no veth devices")
        for pid, address in zip((alpha, beta), ADDRESSES.values(), strict=True):
            subprocess.run(on(pid, "ip", "address", "add", f"{address}/24", "dev", "cable"), check=True)
            subprocess.run(on(pid, "ip", "link", "set", "cable", "up"), check=True)
        yield alpha, beta


@contextmanager
def launched(hosts, folder, training):
    (folder / "hostfile").write_text("alpha slots=1\nbeta slots=1\n")
    launcher = [BIN / "deepspeed", "--hostfile", folder / "hostfile", "--no_ssh", "--master_addr=alpha"]
    with ExitStack() as stack:
        commands = [on(pid, *launcher, f"--node_rank={node}", TRAIN, *training) for node, pid in enumerate(hosts)]
        yield [stack.enter_context(started(command, folder / "log")) for command in commands]


def test_they_end_when_the_link_is_cut_and_resume_to_the_weights_of_one_host(tmp_path, corpus, hosts):
    cli(*arguments(corpus, tmp_path / "one", EPOCHS), ranks=2).ok()

    training = arguments(corpus, tmp_path / "two", EPOCHS, "++train_conf.timeout=15")
    with launched(hosts, tmp_path, training) as launchers:
        wait_until(lambda: (tmp_path / "two/model.pt.ep1").exists() or launchers[0].poll() is not None)
        subprocess.run(on(hosts[1], "ip", "link", "set", "cable", "down"), check=True)
        assert [each.wait(TIMEOUT) for each in launchers] == [1, 1], (tmp_path / "log").read_text()

    subprocess.run(on(hosts[1], "ip", "link", "set", "cable", "up"), check=True)
    with launched(hosts, tmp_path, training) as launchers:
        assert [each.wait(TIMEOUT) for each in launchers] == [0, 0], (tmp_path / "log").read_text()
    assert "resuming from" in (tmp_path / "log").read_text()
    assert_close(tmp_path / "two/model.pt", tmp_path / "one/model.pt")
