//! A connection as the sqllogictest crate drives it, which also checks what store each query read.

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType};
use tokio::time::timeout;
use tokio_postgres::{Client, Config, SimpleQueryMessage};

use crate::support::{PATIENCE, connect, rows};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Row,
    Column,
    Postgres,
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Row => "row",
            Self::Column => "column",
            Self::Postgres => "postgresql",
        })
    }
}

/// Where a file runs.
#[derive(Clone)]
pub struct Target {
    /// Its connections go to these in turn.
    pub nodes: Vec<Config>,
    pub engine: Engine,
}

impl Target {
    pub fn single(node: Config, engine: Engine) -> Self {
        Self {
            nodes: vec![node],
            engine,
        }
    }

    pub fn is_cluster(&self) -> bool {
        self.nodes.len() > 1
    }
}

#[derive(Debug)]
pub struct Failure {
    /// Empty unless the server sent the error.
    pub state: String,
    pub message: String,
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(sent) = error.as_db_error() else {
            panic!("the connection failed: {error:?}");
        };
        assert_ne!(sent.severity(), "FATAL", "{sent}");
        Self {
            state: sent.code().code().to_owned(),
            message: sent.message().to_owned(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.state, self.message)
    }
}

impl std::error::Error for Failure {}

/// What the connections of one file share with its runner.
#[derive(Clone, Default)]
pub struct Shared {
    rendered_types: Arc<Mutex<Vec<DefaultColumnType>>>,
    column_scans: Arc<AtomicU64>,
    connections: Arc<AtomicUsize>,
    sharded_tables: Arc<AtomicUsize>,
}

impl Shared {
    /// How to write the next result's columns. Those beyond the list stay as the server sent them.
    pub fn render_as(&self, types: Vec<DefaultColumnType>) {
        *self.rendered_types.lock().unwrap() = types;
    }

    pub fn column_scans(&self) -> u64 {
        self.column_scans.load(Ordering::Relaxed)
    }
}

pub struct Session {
    client: Client,
    engine: Engine,
    shards_tables: bool,
    shared: Shared,
}

struct Scans {
    row_store: u64,
    column: u64,
}

impl Session {
    pub async fn open(target: Target, shared: Shared) -> Result<Self, Failure> {
        let number = shared.connections.fetch_add(1, Ordering::Relaxed);
        let client = connect(&target.nodes[number % target.nodes.len()]).await?;
        let engine = target.engine;
        if engine != Engine::Postgres {
            client
                .batch_execute(&format!("SET albireo.engine = '{engine}'"))
                .await?;
        }
        if target.is_cluster() && engine == Engine::Column {
            client
                .batch_execute("SET albireo.distribute = 'always'")
                .await?;
        }
        Ok(Self {
            client,
            engine,
            shards_tables: target.is_cluster(),
            shared,
        })
    }

    /// Gives each table that has no options a sharding rule. A last column is seldom in the primary key,
    /// which then is global, and often changes, which then moves the row.
    async fn shard_new_tables(&self) {
        const TABLES: &str = "\
            SELECT class.oid::regclass, quote_ident(first.attname), quote_ident(last.attname) FROM pg_class AS class \
            JOIN pg_attribute AS first ON first.attrelid = class.oid AND first.attnum = 1 \
            JOIN pg_attribute AS last ON last.attrelid = class.oid AND last.attnum = relnatts \
            WHERE relkind = 'r' AND reloptions IS NULL ORDER BY class.oid";
        for table in rows(&self.client, TABLES).await {
            let [name, first, last] = table.split('|').collect::<Vec<_>>()[..] else {
                continue;
            };
            let rule = match self.shared.sharded_tables.fetch_add(1, Ordering::Relaxed) % 2 {
                0 => format!("shard_by = $$hash({first})$$, shards = 3"),
                _ => format!("shard_by = $$hash({last})$$, shards = 2"),
            };
            rows(&self.client, &format!("ALTER TABLE {name} SET ({rule})")).await;
        }
    }

    /// `None` in a failed transaction, and while the file has chosen another engine.
    async fn scans(&self) -> Option<Scans> {
        const QUERY: &str = "SELECT current_setting('albireo.engine'), row_scans + index_scans, \
                             column_scans FROM albireo.session_scans";
        let messages = match self.client.simple_query(QUERY).await.map_err(Failure::from) {
            Err(failure) if failure.state == "25P02" => return None,
            result => result.unwrap(),
        };
        let Some(SimpleQueryMessage::Row(row)) = messages.get(1) else {
            panic!("albireo.session_scans has no row");
        };
        let count = |column| row.get(column).unwrap().parse().unwrap();
        (row.get(0) == Some(&self.engine.to_string())).then(|| Scans {
            row_store: count(1),
            column: count(2),
        })
    }

    async fn check_scans(&self, before: Scans) -> Result<(), Failure> {
        let Some(after) = self.scans().await else {
            return Ok(());
        };
        let (row_store, column) = (
            after.row_store - before.row_store,
            after.column - before.column,
        );
        self.shared
            .column_scans
            .fetch_add(column, Ordering::Relaxed);
        let forbidden = if self.engine == Engine::Column {
            row_store
        } else {
            column
        };
        if forbidden > 0 {
            return Err(Failure {
                state: String::new(),
                message: format!("ran {row_store} row or index scans and {column} column scans"),
            });
        }
        Ok(())
    }

    fn output(&self, messages: Vec<SimpleQueryMessage>) -> DBOutput<DefaultColumnType> {
        let rendered_types = self.shared.rendered_types.lock().unwrap();
        let mut output = DBOutput::StatementComplete(0);
        for message in messages {
            match (message, &mut output) {
                (SimpleQueryMessage::RowDescription(columns), _) => {
                    let types = vec![DefaultColumnType::Text; columns.len()];
                    output = DBOutput::Rows {
                        types,
                        rows: Vec::new(),
                    };
                }
                (SimpleQueryMessage::Row(row), DBOutput::Rows { rows, .. }) => {
                    let render = |column| render(row.get(column), rendered_types.get(column));
                    rows.push((0..row.len()).map(render).collect());
                }
                (SimpleQueryMessage::CommandComplete(count), DBOutput::StatementComplete(_)) => {
                    output = DBOutput::StatementComplete(count);
                }
                _ => {}
            }
        }
        output
    }
}

#[async_trait]
impl AsyncDB for Session {
    type Error = Failure;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Failure> {
        let checked = self.engine != Engine::Postgres && only_reads(sql);
        let before = if checked { self.scans().await } else { None };
        let reply = timeout(PATIENCE, self.client.simple_query(sql)).await;
        let messages = match reply.unwrap_or_else(|_| panic!("no answer to {sql}")) {
            Err(error) if error.as_db_error().is_none() => panic!("{error:?} during {sql}"),
            result => result?,
        };
        if let Some(before) = before {
            self.check_scans(before).await?;
        }
        if self.shards_tables && sql.to_lowercase().contains("create table") {
            self.shard_new_tables().await;
        }
        Ok(self.output(messages))
    }

    async fn shutdown(&mut self) {}

    fn error_sql_state(failure: &Failure) -> Option<String> {
        Some(failure.state.clone())
    }
}

/// Whether this is a query that neither writes nor locks, and so must obey `albireo.engine`.
fn only_reads(sql: &str) -> bool {
    let sql = sql.to_lowercase();
    let mut words = sql
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty());
    matches!(words.next(), Some("select" | "with" | "values" | "table"))
        && !words.any(|word| {
            matches!(
                word,
                "insert" | "update" | "delete" | "share" | "check_table"
            )
        })
}

fn render(value: Option<&str>, sqlite_type: Option<&DefaultColumnType>) -> String {
    let Some(value) = value else {
        return "NULL".to_owned();
    };
    match sqlite_type {
        Some(DefaultColumnType::Integer) => {
            let whole = value
                .parse()
                .unwrap_or_else(|_| leading_number(value) as i64);
            whole.to_string()
        }
        Some(DefaultColumnType::FloatingPoint) => format!("{:.3}", leading_number(value) + 0.0),
        _ if value.is_empty() => "(empty)".to_owned(),
        Some(_) => {
            let printable = |byte| {
                if matches!(byte, b' '..=b'~') {
                    char::from(byte)
                } else {
                    '@'
                }
            };
            value.bytes().map(printable).collect()
        }
        None => value.to_owned(),
    }
}

/// SQLite's reading of text as a number. `t` is how a true boolean arrives.
fn leading_number(text: &str) -> f64 {
    let prefixes = (1..=text.len())
        .rev()
        .filter_map(|length| text.get(..length));
    let number = prefixes
        .filter_map(|prefix| prefix.parse::<f64>().ok())
        .find(|number| number.is_finite());
    number.unwrap_or(f64::from(text == "t"))
}
