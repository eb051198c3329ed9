"""Starts Albireo and PostgreSQL for a benchmark, and stops them afterwards."""

import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psycopg

HOST = "127.0.0.1"
CACHE = Path(os.environ.get("ALBIREO_CACHE") or "~/.cache/albireo").expanduser()
POSTGRES_SETTINGS = {
    "shared_buffers": "4GB",
    "work_mem": "256MB",
    "max_wal_size": "16GB",
    "max_connections": "300",
    "jit": "off",
    "listen_addresses": HOST,
    "unix_socket_directories": "",
}
START_SECONDS = 300
STOP_SECONDS = 120
# Below the ports that the kernel hands out, so that no client takes that of a node that is down.
UNTRIED_PORTS = iter(random.sample(range(20_000, 32_000), 12_000))

Row = tuple[Any, ...]


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    password: str

    def connect(self) -> psycopg.Connection[Row]:
        return psycopg.connect(
            host=HOST,
            port=self.port,
            user="postgres",
            dbname="postgres",
            password=self.password,
            sslmode="disable",
            connect_timeout=10,
            autocommit=True,
            prepare_threshold=None,
        )

    def environment(self) -> dict[str, str]:
        """The variables that point PostgreSQL's client programs at this server, and only there."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PG")}
        return inherited | {
            "PGHOST": HOST,
            "PGPORT": str(self.port),
            "PGUSER": "postgres",
            "PGDATABASE": "postgres",
            "PGPASSWORD": self.password,
            "PGSSLMODE": "disable",
        }


def albireo_binary() -> Path:
    path = os.environ.get("ALBIREO_BIN")
    if not path or not Path(path).is_file():
        raise SystemExit("set ALBIREO_BIN to the optimized binary that `make build` leaves")
    return Path(path).resolve()


def postgres_prefix() -> Path:
    """Where PostgreSQL 18 is installed. The first call fetches it from conda-forge."""
    # PostgreSQL refuses to run as root, and other users cannot read root's cache.
    default = "/var/tmp/albireo-postgresql-18" if os.geteuid() == 0 else CACHE / "postgresql-18"
    prefix = Path(os.environ.get("ALBIREO_POSTGRESQL") or default)
    prefix.mkdir(parents=True, exist_ok=True)
    if prefix.lstat().st_uid not in (0, os.geteuid()):
        raise SystemExit(f"{prefix} belongs to another user: set ALBIREO_POSTGRESQL")
    if not (prefix / "bin" / "pgbench").exists():
        if shutil.which("micromamba") is None:
            raise SystemExit("micromamba is needed to install PostgreSQL 18 from conda-forge")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
        subprocess.run([*create, "--channel", "conda-forge", "postgresql=18"], check=True)
    return prefix


class Node:
    """One Albireo process, which can be killed and started again."""

    def __init__(self, home: Path, secret: str, flags: Sequence[str]) -> None:
        home.mkdir(parents=True, exist_ok=True)
        sql_port, peer_port, self.http_port = free_ports(3)
        self.server = Server("Albireo", sql_port, secret)
        self.peer_address = f"{HOST}:{peer_port}"
        self.data = home / "data"
        self.log = home / "log"
        self.command = [str(albireo_binary()), "start", "--data", str(self.data), *flags]
        self.command += ["--listen", f"{HOST}:{sql_port}"]
        self.command += ["--peer-listen", self.peer_address]
        self.command += ["--http-listen", f"{HOST}:{self.http_port}"]
        self.process = self.spawn()

    def spawn(self) -> subprocess.Popen[bytes]:
        secret = self.server.password
        environment = os.environ | {"ALBIREO_PASSWORD": secret, "ALBIREO_CLUSTER_KEY": secret}
        return spawn(self.command, self.log, env=environment)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart(self) -> None:
        self.kill()
        self.process = self.spawn()
        wait_until_ready(self.server, self.process)

    def cpu_seconds(self) -> float:
        # The id that Linux's clock_getcpuclockid gives. /proc counts only whole ticks of 10 ms.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def counter(self, name: str) -> int:
        """The value of `albireo_<name>_total` in /metrics."""
        with closing(HTTPConnection(HOST, self.http_port, timeout=10)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        values = dict(line.split() for line in lines if not line.startswith("#"))
        return int(values[f"albireo_{name}_total"])


class Cluster:
    def __init__(self, home: Path, flags: Sequence[str]) -> None:
        self.home = home
        self.flags = flags
        self.nodes: list[Node] = []
        home.mkdir(parents=True, exist_ok=True)
        secret_file = home / "password"
        if not secret_file.exists():
            secret_file.touch(mode=0o600)
            secret_file.write_text(secrets.token_hex(16))
        self.secret = secret_file.read_text()

    def spawn_node(self) -> Node:
        joins = [f"--join={node.peer_address}" for node in self.running()]
        home = self.home / f"node-{len(self.nodes) + 1}"
        self.nodes.append(Node(home, self.secret, [*self.flags, *joins]))
        return self.nodes[-1]

    def add_node(self) -> Node:
        node = self.spawn_node()
        wait_until_ready(node.server, node.process)
        return node

    def running(self) -> list[Node]:
        return [node for node in self.nodes if node.is_running()]

    def node_ids(self) -> dict[Node, int]:
        with self.running()[0].server.connect() as connection:
            rows = connection.execute("select peer_address, id from albireo.nodes").fetchall()
        ids = {row[0]: row[1] for row in rows}
        return {node: ids[node.peer_address] for node in self.nodes if node.peer_address in ids}

    def wait_until(self, condition: str) -> None:
        """Repeats a query until it says true."""
        deadline = time.monotonic() + START_SECONDS
        with self.running()[0].server.connect() as connection:
            while connection.execute(condition.encode()).fetchall() != [(True,)]:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"never true: {condition}")
                time.sleep(0.1)

    def wait_for_replicas(self) -> None:
        if len(self.running()) >= 3:
            self.wait_until("select min(cardinality(replicas)) >= 3 from albireo.shards")

    def cpu_seconds(self) -> float:
        return sum(node.cpu_seconds() for node in self.running())

    def counter(self, name: str) -> int:
        return sum(node.counter(name) for node in self.running())


@contextmanager
def albireo_cluster(
    count: int, directory: Path | None = None, flags: Sequence[str] = ()
) -> Iterator[Cluster]:
    """Nodes with default settings but for `flags`. Data is kept only if `directory` is given."""
    with tempfile.TemporaryDirectory(prefix="albireo-bench-") as scratch:
        cluster = Cluster(directory or Path(scratch), flags)
        try:
            for node in [cluster.spawn_node() for _ in range(count)]:
                wait_until_ready(node.server, node.process)
            cluster.wait_for_replicas()
            yield cluster
        except Exception:
            for node in cluster.nodes:
                show_end(node.log)
            raise
        finally:
            for node in cluster.nodes:
                stop(node.process, signal.SIGTERM)


@contextmanager
def albireo(directory: Path | None = None) -> Iterator[Server]:
    with albireo_cluster(1, directory) as cluster:
        yield cluster.nodes[0].server


@contextmanager
def postgres() -> Iterator[Server]:
    """A new PostgreSQL 18 cluster with durable commits."""
    prefix = postgres_prefix()
    with tempfile.TemporaryDirectory(prefix="postgres-bench-") as scratch:
        home = Path(scratch)
        server = Server("PostgreSQL", free_ports(1)[0], secrets.token_hex(16))
        (home / "password").write_text(server.password)
        options: dict[str, Any] = {"cwd": home}
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (home, home / "password"):
                os.chown(path, user.pw_uid, user.pw_gid)
        initdb = [str(prefix / "bin" / "initdb"), "--pgdata=data", "--username=postgres"]
        initdb += ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--no-locale"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        command = [str(prefix / "bin" / "postgres"), "-D", "data", "-p", str(server.port)]
        command += [f"--{name}={value}" for name, value in POSTGRES_SETTINGS.items()]
        process = spawn(command, home / "log", **options)
        try:
            wait_until_ready(server, process)
            yield server
        except Exception:
            show_end(home / "log")
            raise
        finally:
            stop(process, signal.SIGINT)


def spawn(command: Sequence[str], log: Path, **options: Any) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )


def stop(process: subprocess.Popen[bytes], request: signal.Signals) -> None:
    process.send_signal(request)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def show_end(log: Path) -> None:
    print(f"The end of {log}:", *log.read_text(errors="replace").splitlines()[-20:], sep="\n")


def wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None:
        try:
            server.connect().close()
            return
        except psycopg.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    raise RuntimeError(f"{server.name} exited with status {process.returncode}")


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    while len(ports) < count:
        port = next(UNTRIED_PORTS)
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.append(port)
    return ports
