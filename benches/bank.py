"""pgbench's tables and its TPC-B script, on a cluster."""

import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pgbench
import servers
from servers import Node

UNKNOWN_OUTCOME = "the outcome of the commit is unknown"


@dataclass(frozen=True)
class Tally:
    committed: int = 0
    retryable: int = 0
    unknown: int = 0
    other_errors: tuple[str, ...] = ()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.committed + other.committed,
            self.retryable + other.retryable,
            self.unknown + other.unknown,
            self.other_errors + other.other_errors,
        )


def initialize(node: Node, scale: int, shards: int = 1) -> None:
    """With several shards, each table is hashed by its own key, so most commits take two phases."""
    pgbench.pgbench(node.server, "--initialize", "--quiet", f"--scale={scale}")
    if shards == 1:
        return
    rules = {
        "accounts": f"shard_by = 'hash(aid)', shards = {shards}",
        "history": "shard_by = 'hash(aid)', colocate_with = 'pgbench_accounts'",
        "tellers": "shard_by = 'hash(tid)', colocate_with = 'pgbench_accounts'",
        "branches": "shard_by = 'hash(bid)', colocate_with = 'pgbench_accounts'",
    }
    with node.server.connect() as connection:
        for table, rule in rules.items():
            connection.execute(f"alter table pgbench_{table} set ({rule})".encode())


def run(nodes: Sequence[Node], clients: int, seconds: int) -> Tally:
    """Shares the clients out among `nodes`. No transaction is tried twice."""
    shares = [len(range(position, clients, len(nodes))) for position in range(len(nodes))]
    with ThreadPoolExecutor(len(nodes)) as pool:
        return sum(pool.map(run_on, nodes, shares, [seconds] * len(nodes)), Tally())


def run_on(node: Node, clients: int, seconds: int) -> Tally:
    command = [str(servers.postgres_prefix() / "bin" / "pgbench"), "--no-vacuum"]
    command += ["--protocol=prepared", f"--client={clients}", f"--time={seconds}"]
    done = subprocess.run(
        command, env=node.server.environment(), capture_output=True, text=True, check=False
    )
    # pgbench counts 40001 and 40P01, and ends a client at any other error.
    errors = re.findall(r"^pgbench: error: (?!Run was aborted).*", done.stderr, re.MULTILINE)
    others = tuple(error for error in errors if UNKNOWN_OUTCOME not in error)
    if "number of failed transactions" not in done.stdout:
        return Tally(other_errors=(done.stderr,))
    return Tally(
        committed=int(pgbench.field(done.stdout, "number of transactions actually processed:")),
        retryable=int(pgbench.field(done.stdout, "number of failed transactions:")),
        unknown=len(errors) - len(others),
        other_errors=others,
    )


def problems(node: Node, tally: Tally) -> list[str]:
    """What is wrong with the tables, given all that was run on them."""
    found = list(tally.other_errors)
    with node.server.connect() as connection:
        [sums] = connection.execute(pgbench.BALANCE_REPORT).fetchall()
        if len(set(sums)) != 1:
            found.append(f"the balances differ: {sums}")
        [(logged,)] = connection.execute("select count(*) from pgbench_history").fetchall()
        if not tally.committed <= logged <= tally.committed + tally.unknown:
            found.append(f"the history has {logged} rows after {tally}")
        for table in ("accounts", "branches", "tellers", "history"):
            check = "select * from albireo.check_table(%s)"
            found += map(str, connection.execute(check, [f"pgbench_{table}"]).fetchall())
    return found
