//! Reports that run on several nodes: their answers, what crosses the network, and faults.

use std::collections::BTreeSet;
use std::pin::pin;

use futures::{StreamExt, TryStreamExt};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;
use tokio_postgres::{Client, NoTls};

use crate::support::{Cluster, number_setting, rows, state, until};

/// All have the same columns, and `k` is the shard key where there is one.
const TABLES: [(&str, usize, &str); 5] = [
    ("orders", 300, "WITH (shard_by = 'hash(k)', shards = 6)"),
    (
        "lines",
        900,
        "WITH (shard_by = 'hash(k)', colocate_with = 'orders')",
    ),
    (
        "parts",
        200,
        "WITH (shard_by = 'range(k)', split_at = '20, 60, 1000')",
    ),
    ("stock", 100, "WITH (shard_by = 'hash(k)', shards = 4)"),
    ("regions", 12, ""),
];

const COLUMNS: &str = "id int, k int, small smallint, price numeric(12, 2), loose numeric, \
    name text, code char(3), day date";

/// Shards differ in how they can store `price` and `loose`: one has a NaN, and scales follow `k`.
const VALUES: &str = "i, nullif(i * 7 % 97, 5), nullif(i % 7, 3), \
    CASE WHEN i = 77 THEN 'NaN' ELSE i * 13 % 1000 / 4.0 END, \
    round((i % 11)::numeric, i * 7 % 97 / 40), \
    nullif('a name that is long, ' || i % 13, 'a name that is long, 2'), \
    chr(97 + i % 5), date '2024-01-01' + i % 40";

/// Runs for hours, and holds some megabytes on each node.
const ENDLESS: &str = "SELECT count(DISTINCT repeat((1000 + (a.id + b.id + c.id + d.id) % 500)::text, 2000)) \
    FROM lines a, orders b, orders c, orders d";

async fn shop(nodes: usize) -> (Cluster, Client) {
    let cluster = Cluster::start_with(nodes, &["--segment-rows", "64"]).await;
    let client = session(&cluster, nodes - 1).await;
    for (table, count, options) in TABLES {
        let fill = format!("SELECT {VALUES} FROM generate_series(1, {count}) i");
        rows(
            &client,
            &format!("CREATE TABLE {table} ({COLUMNS}) {options}"),
        )
        .await;
        rows(
            &client,
            &format!("INSERT INTO {table} {fill}; ANALYZE {table}"),
        )
        .await;
    }
    cluster.wait_for_replicas().await;
    rows(
        &client,
        "SELECT albireo.flush('lines'), albireo.flush('parts')",
    )
    .await;
    (cluster, client)
}

async fn session(cluster: &Cluster, node: usize) -> Client {
    let client = cluster.connect(node).await;
    rows(
        &client,
        "SET albireo.engine = 'column'; SET albireo.distribute = always",
    )
    .await;
    client
}

async fn on_rows(client: &Client, sql: &str) -> Vec<String> {
    rows(client, "SET albireo.engine = 'row'").await;
    let answer = rows(client, sql).await;
    rows(client, "SET albireo.engine = 'column'").await;
    answer
}

#[derive(Debug)]
struct Stage {
    exchange: String,
    nodes: Vec<u64>,
    scanned: Vec<u64>,
    rows: Vec<u64>,
    bytes: u64,
}

/// From the last to the first.
async fn stages(client: &Client, sql: &str) -> Vec<Stage> {
    let stage = |line: &String| {
        let (exchange, figures) = line
            .split_once("Stage ")?
            .1
            .split_once(": ")?
            .1
            .split_once(" (")?;
        let figure = |name: &str| -> Vec<u64> {
            let list = figures
                .split_once(name)
                .unwrap()
                .1
                .split([' ', ')'])
                .next()
                .unwrap();
            list.split(',')
                .map(|number| number.parse().unwrap())
                .collect()
        };
        Some(Stage {
            exchange: exchange.to_owned(),
            nodes: figure("nodes="),
            scanned: figure("scanned="),
            rows: figure("rows="),
            bytes: figure("bytes=")[0],
        })
    };
    let plan = rows(client, &format!("EXPLAIN ANALYZE {sql}")).await;
    plan.iter().filter_map(stage).collect()
}

struct Generator(StdRng);

impl Generator {
    /// One of the choices in a list separated by `;`.
    fn one_of(&mut self, choices: &'static str) -> &'static str {
        choices
            .split(';')
            .collect::<Vec<_>>()
            .choose(&mut self.0)
            .unwrap()
            .trim()
    }

    /// Has the columns of a table.
    fn source(&mut self, depth: usize) -> String {
        let table = TABLES.choose(&mut self.0).unwrap().0;
        if depth == 0 {
            return table.to_owned();
        }
        let (a, b) = (self.source(depth - 1), self.source(depth / 2));
        let on = self.one_of(
            "a.k = b.k; a.k = b.k; a.k = b.id; a.id = b.k::bigint; a.k = b.k AND a.small = b.small; \
             a.id = b.id + 1; a.k IS NOT DISTINCT FROM b.k AND a.code = b.code; a.price = b.id; \
             a.k = b.k AND a.id < b.id; a.name = b.name AND a.day = b.day AND a.loose = b.small",
        );
        let filter = self.one_of(
            "true; true; b.id < 40; a.k IN (3, 14, 70); b.small = 1; a.id % 3 = 0; b.id < 0; \
             a.price > (SELECT avg(id) FROM parts)",
        );
        let on_b = if filter.starts_with("b.") {
            filter
        } else {
            "true"
        };
        match self.0.random_range(0..10) {
            0..5 => {
                let kind = self.one_of("; ; LEFT; RIGHT; FULL");
                let key = self.one_of("a.k; b.k; coalesce(a.k, b.k)");
                let columns =
                    format!("a.id, {key} k, b.small, a.price, b.loose, b.name, a.code, a.day");
                format!("(SELECT {columns} FROM {a} a {kind} JOIN {b} b ON {on} WHERE {filter})")
            }
            5 | 6 => {
                let test = self.one_of("; NOT; a.id = 1 OR");
                format!(
                    "(SELECT * FROM {a} a WHERE {test} EXISTS (SELECT FROM {b} b WHERE {on} AND {on_b}))"
                )
            }
            7 => format!("(SELECT * FROM {a} a UNION ALL SELECT * FROM {b} b WHERE {on_b})"),
            8 => format!(
                "(SELECT count(*)::int id, k, min(small) small, sum(price) price, sum(loose) loose, \
                 max(name) AS name, code, min(day) AS day FROM {a} a GROUP BY k, code)"
            ),
            _ => table.to_owned(),
        }
    }

    fn query(&mut self) -> String {
        let depth = self.0.random_range(0..3);
        let source = self.source(depth);
        let calls = [(); 3].map(|()| {
            self.one_of(
                "count(*); count(small); sum(id); sum(price); sum(loose); avg(small); avg(price); \
                 avg(id::float8); min(name); max(code); min(day); max(price); count(DISTINCT k); \
                 count(DISTINCT name); sum(DISTINCT small); count(DISTINCT loose); avg(DISTINCT k); \
                 count(DISTINCT k) FILTER (WHERE small > 2); sum(price) FILTER (WHERE id % 2 = 0); \
                 stddev(price); var_pop(id); bool_or(small = 6); avg(id * interval '1 day'); \
                 sum(id::bigint * 9000000000000000); string_agg(code, '' ORDER BY code); \
                 percentile_disc(0.5) WITHIN GROUP (ORDER BY id)",
            )
        });
        let calls = calls.join(", ");
        let keys = self.one_of("k; k, code; small; name; day, small; id % 5; code, price");
        match self.0.random_range(0..10) {
            0 | 1 => format!("SELECT {calls} FROM {source} t"),
            2..6 => format!("SELECT {keys}, {calls} FROM {source} t GROUP BY {keys}"),
            6 => format!("SELECT {keys}, {calls} FROM {source} t GROUP BY ROLLUP ({keys})"),
            7 => format!(
                "SELECT id, k, name FROM {source} t ORDER BY k DESC, name, id LIMIT 9 OFFSET 4"
            ),
            8 => format!(
                "SELECT id, sum(price) OVER (PARTITION BY {keys} ORDER BY id) FROM {source} t"
            ),
            _ => format!("SELECT * FROM {source} t WHERE small < 2"),
        }
    }
}

async fn agrees_with_the_row_engine(nodes: usize) {
    let seed = number_setting("REPORTS_SEED", nodes as u64);
    println!("REPORTS_SEED={seed}");
    let (_cluster, client) = shop(nodes).await;
    let mut generator = Generator(StdRng::seed_from_u64(seed));
    let mut exchanges = BTreeSet::new();
    for number in 0..number_setting("REPORTS_QUERIES", 100) {
        let (sql, way) = match number {
            // Few random queries have groups that are large enough to be summed before a shuffle.
            0 => (
                "SELECT small, sum(loose), avg(price) FROM lines GROUP BY small".to_owned(),
                "shuffle",
            ),
            _ => (
                generator.query(),
                generator.one_of("always; broadcast; shuffle"),
            ),
        };
        rows(&client, &format!("SET albireo.distribute = {way}")).await;
        let (mut expected, mut answer) = (on_rows(&client, &sql).await, rows(&client, &sql).await);
        if !sql.contains("LIMIT") {
            expected.sort();
            answer.sort();
        }
        let difference = answer
            .iter()
            .zip(&expected)
            .find(|(ours, theirs)| ours != theirs);
        assert_eq!(
            (answer.len(), difference),
            (expected.len(), None),
            "{way}: {sql}"
        );
        if number % 3 == 0 {
            exchanges.extend(
                stages(&client, &sql)
                    .await
                    .into_iter()
                    .map(|stage| stage.exchange),
            );
        }
    }
    for exchange in [
        "Gather",
        "Broadcast",
        "Shuffle",
        "Partial Gather",
        "Partial Shuffle",
    ] {
        assert!(
            exchanges.contains(exchange),
            "no {exchange} among {exchanges:?}"
        );
    }
}

#[tokio::test]
async fn three_nodes_agree_with_the_row_engine() {
    agrees_with_the_row_engine(3).await;
}

#[tokio::test]
async fn five_nodes_agree_with_the_row_engine() {
    agrees_with_the_row_engine(5).await;
}

#[tokio::test]
async fn only_partial_results_cross_the_network() {
    let (_cluster, client) = shop(3).await;
    let colocated = "SELECT sum(l.id), avg(o.small) FROM orders o JOIN lines l USING (k)";
    let [stage] = &stages(&client, colocated).await[..] else {
        panic!("a colocated join needs one stage");
    };
    assert_eq!(
        (stage.exchange.as_str(), stage.nodes.len()),
        ("Partial Gather", 3)
    );
    assert_eq!(
        stage.scanned.iter().sum::<u64>(),
        300 + 900,
        "no row is read twice"
    );
    assert!(stage.scanned.iter().all(|rows| *rows > 0));
    assert_eq!(stage.rows, [1, 1, 1]);
    assert!((1..4000).contains(&stage.bytes), "{stage:?}");

    for top in [
        "SELECT * FROM lines ORDER BY id LIMIT 3 OFFSET 1",
        "SELECT * FROM lines LIMIT 4",
    ] {
        let stages = stages(&client, top).await;
        assert!(stages[0].rows.iter().all(|rows| *rows <= 4), "{stages:?}");
    }

    // The join's keys reach the scan of its other side through a shuffle.
    rows(&client, "SET albireo.distribute = shuffle").await;
    let selective = "SELECT sum(l.price) FROM lines l JOIN parts p USING (id) WHERE p.k = 7";
    let shuffled = stages(&client, selective).await;
    assert_eq!(
        shuffled
            .iter()
            .filter(|stage| stage.exchange == "Shuffle")
            .count(),
        2
    );
    let sent: u64 = shuffled.iter().flat_map(|stage| &stage.rows).sum();
    assert!(sent < 20, "{shuffled:?}");

    // One shard, whose replicas each read a part.
    let plain = "CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain SELECT id FROM lines";
    rows(&client, &format!("{plain}; ANALYZE plain")).await;
    assert_eq!(rows(&client, "SELECT sum(id) FROM plain").await, ["405450"]);
    let scanned = &stages(&client, "SELECT sum(id) FROM plain").await[0].scanned;
    assert!(
        scanned.iter().all(|rows| (250..350).contains(rows)),
        "{scanned:?}"
    );

    rows(&client, "RESET albireo.distribute").await;
    assert!(
        stages(&client, selective).await.is_empty(),
        "small queries stay on one node"
    );
}

#[tokio::test]
async fn tasks_see_the_session_and_report_its_errors() {
    let (_cluster, client) = shop(3).await;
    for zone in ["'Asia/Kathmandu'", "-3.5", "'UTC+5'", "'ABC3DEF'"] {
        rows(&client, &format!("BEGIN; SET TIME ZONE {zone}")).await;
        let sql = "SELECT max(day::timestamptz::text), max(now() - day), min(current_user || name) FROM lines";
        assert_eq!(rows(&client, sql).await, on_rows(&client, sql).await);
        rows(&client, "COMMIT").await;
    }
    let correlated = "SELECT id, (SELECT sum(id) FROM (SELECT id FROM lines WHERE k > r.k ORDER BY id LIMIT 3) l) \
        FROM regions r ORDER BY id";
    assert_eq!(
        rows(&client, correlated).await,
        on_rows(&client, correlated).await
    );
    let with_parameter = "SELECT count(*) FROM lines WHERE id <= $1";
    assert_eq!(
        client
            .query_one(with_parameter, &[&50])
            .await
            .unwrap()
            .get::<_, i64>(0),
        50
    );

    // Whichever node has the row.
    for id in 1..=8 {
        let failing = format!("SELECT sum(1 / (id - {id})) FROM lines");
        assert_eq!(state(client.simple_query(&failing).await), "22012");
    }
    let error = client
        .simple_query("SELECT max(id::numeric(2)) FROM lines")
        .await
        .unwrap_err();
    let detail = error.as_db_error().unwrap().detail().unwrap();
    assert!(detail.contains("precision 2"), "{detail}");
    let guarded = |limit: i32| {
        format!(
            "SELECT sum(CASE WHEN id > {limit} THEN (SELECT id FROM regions) ELSE 1 END) FROM lines"
        )
    };
    assert_eq!(rows(&client, &guarded(900)).await, ["900"]);
    assert_eq!(state(client.simple_query(&guarded(899)).await), "21000");
}

#[tokio::test]
async fn a_report_reads_one_snapshot_and_its_own_writes() {
    let (cluster, client) = shop(3).await;
    let writer = cluster.connect(0).await;
    let total = "SELECT sum(id) FROM (SELECT id FROM lines UNION ALL SELECT id FROM stock) t";
    let expected = rows(&client, total).await;
    let transfers = async {
        for k in 10..70 {
            let (from, to) = (
                format!("lines WHERE k = {k}"),
                format!("stock WHERE k = {k}"),
            );
            let transfer = format!(
                "UPDATE lines SET id = id - (SELECT count(*) FROM {to}) WHERE k = {k}; \
                 UPDATE stock SET id = id + (SELECT count(*) FROM {from}) WHERE k = {k}"
            );
            rows(&writer, &transfer).await;
        }
    };
    let reports = async {
        loop {
            assert_eq!(rows(&client, total).await, expected);
        }
    };
    tokio::select!(() = transfers => {}, () = reports => {});

    let joined = "SELECT count(*), sum(o.id) FROM orders o JOIN lines l USING (k)";
    rows(
        &client,
        "BEGIN; DELETE FROM orders WHERE small = 1; INSERT INTO orders VALUES (7, 7)",
    )
    .await;
    assert_eq!(rows(&client, joined).await, on_rows(&client, joined).await);
    assert!(
        !stages(&client, joined).await.is_empty(),
        "the other table is still spread"
    );
    rows(&client, "ROLLBACK").await;

    // Write skew, where each reads what the other writes.
    let other = session(&cluster, 1).await;
    for (session, read) in [(&client, "orders"), (&other, "parts")] {
        rows(
            session,
            &format!("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT sum(id) FROM {read}"),
        )
        .await;
    }
    rows(&client, "INSERT INTO parts VALUES (1, 1); COMMIT").await;
    let second = other
        .simple_query("INSERT INTO orders VALUES (1, 1); COMMIT")
        .await;
    assert_eq!(state(second), "40001");
}

/// Conditions that hold while the two nodes besides `coordinator` work on [`ENDLESS`], and once they have stopped.
async fn memory_conditions(watcher: &Client, coordinator: u64) -> (String, String) {
    let others = format!("FROM albireo.nodes WHERE id <> {coordinator}");
    let before = rows(watcher, &format!("SELECT max(memory_used) {others}")).await;
    let mark = format!("{} + 2000000", before[0]);
    (
        format!("SELECT min(memory_used) > {mark} {others}"),
        format!("SELECT max(memory_used) < {mark} {others}"),
    )
}

#[tokio::test]
async fn remote_tasks_stop_with_their_statement_or_its_node() {
    let (mut cluster, client) = shop(3).await;
    let watcher = cluster.connect(0).await;
    let (busy, idle) = memory_conditions(&watcher, cluster.nodes[2].id()).await;

    let cancel = async {
        until(&watcher, &busy).await;
        client.cancel_token().cancel_query(NoTls).await.unwrap();
    };
    assert_eq!(
        state(tokio::join!(client.simple_query(ENDLESS), cancel).0),
        "57014"
    );
    until(&watcher, &idle).await;

    let timed = format!("SET LOCAL statement_timeout = 500; {ENDLESS}");
    assert_eq!(state(client.simple_query(&timed).await), "57014");
    until(&watcher, &idle).await;

    let kill = async {
        until(&watcher, &busy).await;
        cluster.nodes[2].kill();
    };
    assert!(tokio::join!(client.simple_query(ENDLESS), kill).0.is_err());
    until(&watcher, &idle).await;
}

#[tokio::test]
async fn a_lost_node_means_a_retry_or_an_error() {
    let (mut cluster, client) = shop(3).await;
    rows(&client, "SET albireo.distribute = shuffle").await;
    let report = "SELECT count(*), sum(l.id) FROM lines l JOIN parts p USING (small)";
    let expected = on_rows(&client, report).await;
    let all_take_part = async || while stages(&client, report).await[0].nodes.len() < 3 {};

    // The second node leads no master, so the query has its snapshot before the loss is noticed.
    cluster.nodes[1].signal(Signal::STOP);
    assert_eq!(rows(&client, report).await, expected);
    cluster.nodes[1].signal(Signal::CONT);
    all_take_part().await;
    cluster.nodes[1].kill();
    assert_eq!(rows(&client, report).await, expected);
    cluster.nodes[1].restart();
    all_take_part().await;

    rows(&client, "SET albireo.distribute = always").await;
    let endless_rows =
        "SELECT a.id + b.id + c.id + d.id FROM lines a, orders b, orders c, orders d";
    for signal in [Signal::STOP, Signal::KILL] {
        let mut stream = pin!(client.query_raw(endless_rows, [0; 0]).await.unwrap());
        stream.next().await.unwrap().unwrap();
        cluster.nodes[1].signal(signal);
        assert_eq!(state(stream.try_for_each(async |_| Ok(())).await), "40001");
        if signal == Signal::STOP {
            cluster.nodes[1].signal(Signal::CONT);
            all_take_part().await;
        }
    }
}
