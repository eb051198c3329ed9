//! Sends the generated statements to both servers and compares the answers.

use std::collections::BTreeSet;
use std::fmt;

use tokio_postgres::Client;

use super::answer::{Answer, Statement};
use super::generator::{Generator, Schema, Table};
use super::postgres::Postgres;
use super::{changes, queries};
use crate::support::{Cluster, Node, rows};

/// So small that a few changes seal a segment, and a table has several.
const SEGMENT_ROWS: &str = "32";
/// A run stops once it has this many.
const MAX_MISMATCHES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Postgres,
    Row,
    Column,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    OneNode,
    /// Three nodes, on which tables get new sharding rules now and then.
    Sharded,
    /// Likewise on so many nodes, with every column query spread over them.
    Distributed(usize),
}

/// Rewrites the SQL that one side gets, to plant a bug.
pub type Tamper = fn(Side, &str) -> String;

pub struct Mismatch {
    pub side: Side,
    pub sql: String,
    difference: String,
    /// How many changes came before it.
    changes: usize,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            side,
            sql,
            difference,
            changes,
        } = self;
        write!(
            formatter,
            "After {changes} changes, the {side:?} engine answered\n{sql}\nwith {difference}"
        )
    }
}

struct Connections {
    oracle: Client,
    albireo: Client,
}

impl Connections {
    async fn open(postgres: &mut Postgres, node: &Node) -> Self {
        let connections = Self {
            oracle: postgres.connect().await,
            albireo: node.connect().await,
        };
        connections.execute("SET TimeZone = 'UTC'").await;
        connections
    }

    async fn execute(&self, sql: &str) {
        rows(&self.oracle, sql).await;
        rows(&self.albireo, sql).await;
    }

    async fn use_engine(&self, side: Side) {
        let engine = if side == Side::Row { "row" } else { "column" };
        rows(&self.albireo, &format!("SET albireo.engine = '{engine}'")).await;
    }

    fn to(&self, side: Side) -> &Client {
        if side == Side::Postgres {
            &self.oracle
        } else {
            &self.albireo
        }
    }
}

pub struct Run {
    seed: u64,
    layout: Layout,
    generator: Generator,
    tamper: Tamper,
    /// Where the changes are made, and most queries.
    main: Connections,
    /// Where queries read from an old snapshot, while `has_snapshot`.
    reader: Connections,
    has_snapshot: bool,
    /// Some are asked again later, when their plans are cached and may be out of date.
    asked: Vec<Statement>,
    /// The schema at BEGIN and at each savepoint. Empty outside a transaction.
    savepoints: Vec<Schema>,
    changes: Vec<String>,
    mismatches: Vec<Mismatch>,
    /// Whether a change had different effects, after which all answers may differ.
    diverged: bool,
    coverage: Coverage,
    _servers: (Postgres, Cluster),
}

#[derive(Debug, Default)]
struct Coverage {
    constructs: BTreeSet<&'static str>,
    queries: usize,
    with_rows: usize,
    with_errors: usize,
    in_transactions: usize,
    from_snapshots: usize,
    column_plans: usize,
    seals: usize,
    merges: usize,
}

impl Run {
    pub async fn start(seed: u64, layout: Layout, tamper: Tamper) -> Self {
        println!("DIFFERENTIAL_SEED={seed}");
        let mut postgres = Postgres::start();
        let nodes = match layout {
            Layout::OneNode => 1,
            Layout::Sharded => 3,
            Layout::Distributed(nodes) => nodes,
        };
        let cluster = Cluster::start_with(nodes, &["--segment-rows", SEGMENT_ROWS]).await;
        let mut run = Self {
            seed,
            layout,
            generator: Generator::new(seed),
            tamper,
            main: Connections::open(&mut postgres, &cluster.nodes[nodes - 1]).await,
            reader: Connections::open(&mut postgres, &cluster.nodes[nodes / 2]).await,
            has_snapshot: false,
            asked: Vec::new(),
            savepoints: Vec::new(),
            changes: Vec::new(),
            mismatches: Vec::new(),
            diverged: false,
            coverage: Coverage::default(),
            _servers: (postgres, cluster),
        };

        for sql in run.generator.set_up() {
            run.must_succeed(&sql).await;
        }
        if layout != Layout::OneNode {
            for table in run.generator.schema.tables.clone() {
                run.reshard(&table).await;
            }
        }
        run
    }

    pub async fn compare(&mut self, queries: usize) {
        self.run_until(queries, MAX_MISMATCHES).await;
    }

    pub async fn first_mismatch(&mut self, queries: usize) -> Option<&Mismatch> {
        self.run_until(queries, 1).await;
        self.mismatches.first()
    }

    async fn run_until(&mut self, queries: usize, mismatches: usize) {
        while self.coverage.queries < queries
            && self.mismatches.len() < mismatches
            && !self.diverged
        {
            self.generator.constructs.clear();
            match self.generator.below(100) {
                0..72 => self.query().await,
                72..90 => self.change().await,
                90..94 => self.control_transaction().await,
                94..97 if !self.savepoints.is_empty() => self.control_transaction().await,
                94 => self.take_snapshot().await,
                95 | 97 if self.layout != Layout::OneNode => {
                    let table = self.generator.pick(&self.generator.schema.tables.clone());
                    self.reshard(&table).await;
                }
                _ => self.upkeep().await,
            }
        }
    }

    async fn ask(
        &self,
        client: &Client,
        side: Side,
        statement: &Statement,
        is_query: bool,
    ) -> Answer {
        Answer::ask(
            client,
            &(self.tamper)(side, &statement.sql),
            statement,
            is_query,
        )
        .await
    }

    /// Inside a transaction, a savepoint undoes the query's error and frees its table locks.
    async fn read(
        &self,
        connections: &Connections,
        side: Side,
        query: &Statement,
        guarded: bool,
    ) -> Answer {
        let client = connections.to(side);
        if side != Side::Postgres {
            connections.use_engine(side).await;
        }
        if guarded {
            rows(client, "SAVEPOINT guard").await;
        }
        let answer = self.ask(client, side, query, true).await;
        if guarded {
            rows(client, "ROLLBACK TO guard; RELEASE guard").await;
        }
        answer
    }

    fn report(&mut self, side: Side, sql: &str, difference: Option<String>) {
        let (sql, changes) = (sql.to_owned(), self.changes.len());
        self.mismatches
            .extend(difference.map(|difference| Mismatch {
                side,
                sql,
                difference,
                changes,
            }));
    }

    fn next_query(&mut self) -> Statement {
        if !self.asked.is_empty() && self.generator.chance(6) {
            let recent = &self.asked[self.asked.len().saturating_sub(50)..];
            let again = self.generator.pick(recent);
            return Statement {
                sql: again.sql.replace("(1)", "(2)").replace("'1'", "'0'"),
                ..again
            };
        }
        self.asked.push_mut(self.generator.query()).clone()
    }

    async fn query(&mut self) {
        let query = self.next_query();
        if let Layout::Distributed(_) = self.layout {
            let way = self.generator.one_of("always; broadcast; shuffle");
            for connections in [&self.main, &self.reader] {
                rows(
                    &connections.albireo,
                    &format!("SET albireo.distribute = {way}"),
                )
                .await;
            }
        }
        let in_transaction = !self.savepoints.is_empty();
        // The reader would wait for DDL in an open transaction.
        let from_snapshot = self.has_snapshot && !in_transaction && self.generator.chance(30);
        let connections = if from_snapshot {
            &self.reader
        } else {
            &self.main
        };
        let guarded = in_transaction || from_snapshot;
        let expected = self
            .read(connections, Side::Postgres, &query, guarded)
            .await;
        let mut answers = Vec::new();
        for side in [Side::Row, Side::Column] {
            answers.push((side, self.read(connections, side, &query, guarded).await));
        }
        for (side, answer) in answers {
            let note = if from_snapshot {
                "an old snapshot, "
            } else {
                ""
            };
            let difference = answer
                .difference(&expected)
                .map(|text| format!("{note}{text}"));
            self.report(side, &query.sql, difference);
            if !answer.is_error() && self.coverage.queries.is_multiple_of(4) {
                self.check_scans(side, &query.sql).await;
            }
        }
        let coverage = &mut self.coverage;
        coverage.queries += 1;
        coverage.with_errors += usize::from(expected.is_error());
        coverage.in_transactions += usize::from(in_transaction);
        coverage.from_snapshots += usize::from(from_snapshot);
        if expected.has_rows() {
            coverage.with_rows += 1;
            coverage.constructs.append(&mut self.generator.constructs);
        }
    }

    /// Each engine must read its own store.
    async fn check_scans(&mut self, side: Side, sql: &str) {
        self.main.use_engine(side).await;
        let plan = rows(&self.main.albireo, &format!("EXPLAIN {sql}"))
            .await
            .join("\n");
        let reads_columns = plan.contains("Column Scan");
        let reads_rows = plan.contains("Row Scan") || plan.contains("Index Scan");
        self.coverage.column_plans += usize::from(reads_columns);
        let wrong = if side == Side::Row {
            reads_columns
        } else {
            reads_rows
        };
        self.report(
            side,
            sql,
            wrong.then(|| format!("a scan of the other store:\n{plan}")),
        );
    }

    /// Gives whether it succeeded.
    async fn apply(&mut self, statement: &Statement, side: Side) -> bool {
        let expected = self
            .ask(&self.main.oracle, Side::Postgres, statement, false)
            .await;
        let difference = self
            .ask(&self.main.albireo, side, statement, false)
            .await
            .difference(&expected);
        self.diverged |= difference.is_some();
        self.report(side, &statement.sql, difference);
        self.changes.push(statement.sql.clone());
        !expected.is_error()
    }

    async fn must_succeed(&mut self, sql: &str) {
        if self.diverged {
            return;
        }
        let succeeded = self.apply(&Statement::new(sql), Side::Row).await;
        assert!(succeeded, "PostgreSQL refused {sql}");
    }

    async fn change(&mut self) {
        let (schema, change) = (self.generator.schema.clone(), self.generator.change());
        // PostgreSQL shows these to older snapshots, while ours keep the catalog of their own time.
        let visible_ddl = ["TRUNCATE", "CREATE TABLE AS", "ADD COLUMN"];
        if visible_ddl
            .iter()
            .any(|ddl| self.generator.constructs.contains(ddl))
        {
            self.release_snapshot().await;
        }
        let side = self.generator.pick(&[Side::Row, Side::Column]);
        self.main.use_engine(side).await;
        if self.apply(&change, side).await {
            self.coverage
                .constructs
                .append(&mut self.generator.constructs);
        } else if self.savepoints.is_empty() {
            self.generator.schema = schema;
        } else {
            self.roll_back().await;
        }
    }

    /// To the last savepoint, or else the whole transaction.
    async fn roll_back(&mut self) {
        self.generator.schema = self.savepoints.pop().unwrap();
        let sql = if self.savepoints.is_empty() {
            "ROLLBACK"
        } else {
            "ROLLBACK TO step; RELEASE step"
        };
        self.must_succeed(sql).await;
    }

    async fn control_transaction(&mut self) {
        let sql = match self.generator.below(5) {
            _ if self.savepoints.is_empty() => self.generator.one_of(
                "BEGIN; BEGIN ISOLATION LEVEL REPEATABLE READ; BEGIN ISOLATION LEVEL SERIALIZABLE",
            ),
            0 => "SAVEPOINT step",
            1 => return self.roll_back().await,
            _ => {
                self.savepoints.clear();
                return self.must_succeed("COMMIT").await;
            }
        };
        self.savepoints.push(self.generator.schema.clone());
        self.must_succeed(sql).await;
    }

    async fn take_snapshot(&mut self) {
        self.release_snapshot().await;
        self.reader
            .execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM journal")
            .await;
        self.changes
            .push("/* The reader takes its snapshot. */".to_owned());
        self.has_snapshot = true;
    }

    async fn release_snapshot(&mut self) {
        if std::mem::take(&mut self.has_snapshot) {
            self.reader.execute("COMMIT").await;
        }
    }

    async fn reshard(&mut self, table: &Table) {
        let sql = self.generator.reshard(table);
        // Above READ COMMITTED too, since nobody else writes.
        rows(&self.main.albireo, &sql).await;
        self.changes.push(sql);
    }

    async fn segments(&self) -> BTreeSet<String> {
        rows(&self.main.albireo, "SELECT node, id FROM albireo.segments")
            .await
            .into_iter()
            .collect()
    }

    /// What must change no answer: sealing, merging and collecting garbage.
    async fn upkeep(&mut self) {
        if !self.savepoints.is_empty() {
            return;
        }
        let table = self
            .generator
            .pick(&self.generator.schema.tables.clone())
            .name;
        let action = self
            .generator
            .one_of("flush; flush; flush; compact; VACUUM");
        let sql = match action {
            "VACUUM" => format!("VACUUM {table}"),
            _ => format!("SELECT albireo.{action}('{table}')"),
        };
        let before = self.segments().await;
        rows(&self.main.albireo, &sql).await;
        self.changes.push(sql);
        let after = self.segments().await;
        self.coverage.seals += usize::from(action == "flush" && after.len() > before.len());
        let merged = before.difference(&after).count() > 1 && !after.is_subset(&before);
        self.coverage.merges += usize::from(merged);

        let check = format!("SELECT * FROM albireo.check_table('{table}')");
        let problems = rows(&self.main.albireo, &check).await;
        self.report(Side::Column, &check, problems.into_iter().next());
    }

    /// Every change so far, one to a line.
    pub fn script(&self) -> String {
        self.changes.join(";\n") + ";\n"
    }

    pub fn assert_agreement(&self) {
        if self.mismatches.is_empty() {
            return;
        }
        let path = format!(
            "{}/differential-{}.sql",
            env!("CARGO_TARGET_TMPDIR"),
            self.seed
        );
        std::fs::write(&path, self.script()).unwrap();
        let mismatches: Vec<String> = self.mismatches.iter().map(Mismatch::to_string).collect();
        panic!(
            "{}\n\nDIFFERENTIAL_SEED={}; the changes are in {path}",
            mismatches.join("\n\n"),
            self.seed
        );
    }

    /// Guards against a run that agrees because it tries too little.
    pub fn assert_coverage(&self) {
        let coverage = &self.coverage;
        println!("{coverage:?}");
        let constructs = queries::CONSTRUCTS
            .split(';')
            .chain(changes::CONSTRUCTS.split(';'));
        let missed: Vec<_> = constructs
            .filter(|name| !coverage.constructs.contains(name.trim()))
            .collect();
        assert!(missed.is_empty(), "never compared: {missed:?}");
        assert!(coverage.with_rows > coverage.queries / 2);
        assert!((1..coverage.queries / 10).contains(&coverage.with_errors));
        assert!(coverage.in_transactions > coverage.queries / 10);
        assert!(coverage.from_snapshots > coverage.queries / 100);
        assert!(coverage.column_plans > coverage.queries / 8);
        assert!(coverage.seals > 0 && coverage.merges > 0);
    }
}
