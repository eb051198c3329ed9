"""pgbench on Albireo and on PostgreSQL 18, side by side.

Exits with status 1 if a transaction fails or a report does not balance.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import machine
import servers
from servers import Server

SCRIPTS = {"default": "tpcb-like", "N": "simple-update", "S": "select-only"}
PROTOCOLS = ["simple", "prepared"]

# Each transaction of the default script adds the same amount to all three sums.
BALANCE_REPORT = """
    select (select sum(abalance) from pgbench_accounts),
           (select sum(bbalance) from pgbench_branches),
           (select coalesce(sum(delta), 0) from pgbench_history)
"""


@dataclass(frozen=True)
class Run:
    per_second: float
    failed: int


def pgbench(server: Server, *arguments: str) -> str:
    command = [str(servers.postgres_prefix() / "bin" / "pgbench"), *arguments]
    done = subprocess.run(
        command, env=server.environment(), capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(f"pgbench failed on {server.name}:\n{done.stderr[-2000:]}")
    return done.stdout


def field(output: str, label: str) -> str:
    match = re.search(rf"^{label} ([\d.]+)", output, re.MULTILINE)
    if match is None:
        raise RuntimeError(f"pgbench printed no {label!r}:\n{output}")
    return match[1]


def run_script(server: Server, script: str, protocol: str, options: argparse.Namespace) -> Run:
    output = pgbench(
        server,
        "--no-vacuum",
        f"--builtin={SCRIPTS[script]}",
        f"--protocol={protocol}",
        f"--client={options.clients}",
        f"--jobs={min(machine.cores(), options.clients)}",
        f"--time={options.seconds}",
    )
    return Run(float(field(output, "tps =")), int(field(output, "number of failed transactions:")))


def run_beside_report(server: Server, options: argparse.Namespace) -> bool:
    """Loops the report beside the default script. Needs tables that `-N` has not touched."""
    times = []
    unbalanced = 0
    with server.connect() as connection, ThreadPoolExecutor(1) as pool:
        load = pool.submit(run_script, server, "default", "prepared", options)
        while not load.done():
            started = time.perf_counter()
            [sums] = connection.execute(BALANCE_REPORT).fetchall()
            times.append(time.perf_counter() - started)
            unbalanced += len(set(sums)) != 1
        run = load.result()
    print(
        f"{server.name} beside the report: {run.per_second:,.0f} a second, {run.failed} failed;"
        f" {len(times)} reports, median {statistics.median(times) * 1000:.0f} ms,"
        f" {unbalanced} unbalanced",
        flush=True,
    )
    return unbalanced == 0 and run.failed == 0


def compare(sides: list[Server], options: argparse.Namespace) -> bool:
    names = "".join(f"{server.name:>12}" for server in sides)
    print(f"\n{'script':<9}{'protocol':<10}{names}{'ratio':>8}{'failed':>8}")
    clean = True
    for script in options.scripts:
        for protocol in options.protocols:
            runs = [run_script(server, script, protocol, options) for server in sides]
            rates = "".join(f"{run.per_second:>12,.0f}" for run in runs)
            ratio = f"{runs[0].per_second / runs[1].per_second:.2f}" if len(runs) > 1 else "-"
            failed = "/".join(str(run.failed) for run in runs)
            print(f"{script:<9}{protocol:<10}{rates}{ratio:>8}{failed:>8}", flush=True)
            clean &= not any(run.failed for run in runs)
    return clean


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--scale", type=int, default=10, help="pgbench's scale factor")
    add("--clients", type=int, default=32, help="concurrent connections")
    add("--seconds", type=int, default=15, help="length of each run")
    add("--scripts", nargs="*", choices=SCRIPTS, default=list(SCRIPTS), help="scripts to run")
    add("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS, help="protocols to use")
    add("--no-report", action="store_true", help="skip the run beside the balancing report")
    add("--no-peer", action="store_true", help="run Albireo alone")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    print(f"pgbench, scale {options.scale}, {options.clients} clients; {machine.describe()}")
    with ExitStack() as stack:
        sides = [stack.enter_context(servers.albireo())]
        if not options.no_peer:
            sides.append(stack.enter_context(servers.postgres()))
        for server in sides:
            started = time.perf_counter()
            pgbench(server, "--initialize", "--quiet", f"--scale={options.scale}")
            print(f"{server.name} initialized in {time.perf_counter() - started:.1f} s", flush=True)
        results = [] if options.no_report else [run_beside_report(side, options) for side in sides]
        if options.scripts:
            results.append(compare(sides, options))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
