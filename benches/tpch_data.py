"""TPC-H's files and queries, and loading them into Albireo and DuckDB."""

import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import duckdb
import psycopg

import answers
import servers
from servers import Row

SQL = Path(__file__).parent / "sql"
SCHEMA = (SQL / "tpch-schema.sql").read_text()
TABLES: list[str] = re.findall(r"create table (\w+)", SCHEMA)
# The three smallest tables stay unsharded.
SHARDING = {
    "customer": "shard_by = 'hash(c_custkey)', shards = {shards}",
    "part": "shard_by = 'hash(p_partkey)', shards = {shards}",
    "partsupp": "shard_by = 'hash(ps_partkey)', colocate_with = 'part'",
    "orders": "shard_by = 'hash(o_orderkey)', shards = {shards}",
    "lineitem": "shard_by = 'hash(l_orderkey)', colocate_with = 'orders'",
}


@dataclass(frozen=True)
class Query:
    name: str
    suite: str
    select: str
    set_up: str | None = None
    tear_down: str | None = None
    reference: list[Row] | None = None


def generate(scale: float) -> Path:
    """The directory of tables, queries and answers, generated on first use."""
    directory = servers.CACHE / f"tpch-{scale:g}"
    if not directory.exists():
        generator = servers.albireo_binary().with_name("albireo-tpch-data")
        if not generator.exists():
            raise SystemExit(f"{generator} is missing: run `cargo build --release --workspace`")
        partial = directory.with_name(f"{directory.name}.{os.getpid()}")
        try:
            subprocess.run([generator, partial, f"--scale={scale}"], check=True)
            partial.rename(directory)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return directory


def standard_queries(data: Path) -> list[Query]:
    queries = []
    for path in sorted(data.glob("q*.sql")):
        answer = path.with_suffix(".answer")
        reference = answers.read_reference(answer) if answer.exists() else None
        statements = [text for text in path.read_text().split(";") if text.strip()]
        # Q15 creates a view, reads it and drops it.
        set_up, select, tear_down = statements if len(statements) > 1 else ("", statements[0], "")
        queries.append(Query(path.stem, "TPC-H", select, set_up, tear_down, reference))
    return queries


def other_reports(path: Path) -> list[Query]:
    """The statements of a file in which a line `-- name: NAME` precedes each."""
    sections = path.read_text().split("-- name: ")[1:]
    named = (section.split("\n", 1) for section in sections)
    return [Query(name.strip(), "reports", select.strip().rstrip(";")) for name, select in named]


def sharded_schema(shards: int) -> str:
    def with_options(match: re.Match[str]) -> str:
        options = SHARDING.get(match[1], "").format(shards=shards)
        return f"{match[0]} with ({options})" if options else match[0]

    return re.sub(r"create table (\w+)[^;]*", with_options, SCHEMA)


def load_albireo(connection: psycopg.Connection[Row], data: Path, shards: int = 0) -> None:
    """Loads by COPY, unless an earlier run completed the load in this data directory."""
    marker = "tpch_loaded_" + re.sub(r"\W", "_", data.name) + (f"_in_{shards}" if shards else "")
    try:
        connection.execute(f"select * from {marker}")
        return
    except psycopg.errors.UndefinedTable:
        pass
    if connection.execute("select 1 from pg_class where relname like 'tpch_loaded%'").fetchall():
        raise SystemExit("the data directory holds TPC-H at another scale, or in other shards")
    started = time.perf_counter()
    connection.execute(f"drop table if exists {', '.join(TABLES)} cascade")
    connection.execute(sharded_schema(shards) if shards else SCHEMA)
    for table in TABLES:
        with (
            (data / f"{table}.csv").open("rb") as file,
            connection.cursor().copy(f"copy {table} from stdin (format csv)") as copy,
        ):
            while block := file.read(1 << 20):
                copy.write(block)
    copied = time.perf_counter()
    for table in TABLES:
        connection.execute(f"select count(*) from {table}")
    ready = time.perf_counter()
    connection.execute(f"create table {marker} (loaded boolean)")
    print(f"Albireo loaded in {copied - started:.1f} s, ready to report at {ready - started:.1f} s")


def open_duckdb(data: Path) -> duckdb.DuckDBPyConnection:
    """DuckDB on its own storage, which is built on first use and kept beside the data."""
    path = data / f"duckdb-{duckdb.__version__}.db"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        started = time.perf_counter()
        with duckdb.connect(partial) as connection:
            connection.execute(SCHEMA)
            for table in TABLES:
                file = str(data / f"{table}.csv").replace("'", "''")
                connection.execute(f"copy {table} from '{file}' (format csv, header false)")
        partial.rename(path)
        print(f"DuckDB loaded in {time.perf_counter() - started:.1f} s")
    return duckdb.connect(path, read_only=True)
