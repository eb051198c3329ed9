"""Starts Albireo and PostgreSQL for a benchmark, and stops them afterwards."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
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


@contextmanager
def albireo(directory: Path | None = None) -> Iterator[Server]:
    """A node with default settings. Its data is kept only if `directory` is given."""
    with tempfile.TemporaryDirectory(prefix="albireo-bench-") as scratch:
        home = directory or Path(scratch)
        home.mkdir(parents=True, exist_ok=True)
        password_file = home / "password"
        if not password_file.exists():
            password_file.touch(mode=0o600)
            password_file.write_text(secrets.token_hex(16))
        sql_port, peer_port, http_port = free_ports(3)
        server = Server("Albireo", sql_port, password_file.read_text())
        command = [str(albireo_binary()), "start", "--data", str(home / "data")]
        command += ["--listen", f"{HOST}:{sql_port}"]
        command += ["--peer-listen", f"{HOST}:{peer_port}"]
        command += ["--http-listen", f"{HOST}:{http_port}"]
        environment = os.environ | {"ALBIREO_PASSWORD": server.password}
        with running(server, command, home / "log", signal.SIGTERM, env=environment):
            yield server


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
        with running(server, command, home / "log", signal.SIGINT, **options):
            yield server


@contextmanager
def running(
    server: Server, command: Sequence[str], log: Path, stop: signal.Signals, **options: Any
) -> Iterator[None]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )
    try:
        wait_until_ready(server, process)
        yield
    except Exception:
        last_lines = log.read_text(errors="replace").splitlines()[-20:]
        print(f"The end of {server.name}'s log:", *last_lines, sep="\n")
        raise
    finally:
        process.send_signal(stop)
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None:
        try:
            server.connect().close()
            return
        except psycopg.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    raise RuntimeError(f"{server.name} exited with status {process.returncode}")


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports
