//! Runs sqllogictest files, once with each engine: each on a fresh node, and all on three nodes with their
//! tables sharded.
//!
//! `sql-tests/README.md` describes the files, and the variables that choose other files or a
//! PostgreSQL server.

mod script;
mod session;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sqllogictest::{Runner, TestErrorKind, default_validator};
use tokio_postgres::Config;

use self::script::Script;
use self::session::{Engine, Failure, Session, Shared, Target};
use crate::support::{Cluster, Node, connect, rows};

const OWN_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../sql-tests");
const FAILURES_SHOWN_PER_FILE: usize = 40;

#[tokio::test]
async fn row_engine() {
    run_on_nodes(Engine::Row).await;
}

#[tokio::test]
async fn column_engine() {
    run_on_nodes(Engine::Column).await;
}

#[tokio::test]
async fn row_engine_on_a_cluster() {
    run_on_cluster(Engine::Row).await;
}

#[tokio::test]
async fn column_engine_on_a_cluster() {
    run_on_cluster(Engine::Column).await;
}

/// Checks the expected results themselves, or records them.
#[tokio::test]
#[ignore = "needs PostgreSQL 18 at SQL_TESTS_POSTGRES"]
async fn postgresql() {
    let url = env::var("SQL_TESTS_POSTGRES").expect("SQL_TESTS_POSTGRES is a URL");
    let mut config: Config = url.parse().unwrap();
    let administrator = connect(&config).await.unwrap();
    let database = format!("sql_tests_{}", std::process::id());
    let create =
        format!("CREATE DATABASE {database} TEMPLATE template0 ENCODING 'UTF8' LOCALE 'C'");
    let remove = format!("DROP DATABASE {database} WITH (FORCE)");
    config.dbname(&database).options("-c TimeZone=UTC");
    let mut failures = 0;
    for path in chosen_files() {
        administrator.batch_execute(&create).await.unwrap();
        if env::var_os("SQL_TESTS_RECORD").is_some() {
            record_file(&path, &config).await;
        } else {
            failures += run_file(&path, &Target::single(config.clone(), Engine::Postgres)).await;
        }
        administrator.batch_execute(&remove).await.unwrap();
    }
    assert_eq!(failures, 0, "records failed");
}

async fn run_on_nodes(engine: Engine) {
    let mut failures = 0;
    for path in chosen_files() {
        let node = Node::start();
        failures += run_file(&path, &Target::single(node.config(), engine)).await;
    }
    assert_eq!(failures, 0, "records failed");
}

async fn run_on_cluster(engine: Engine) {
    let cluster = Cluster::start(3).await;
    let client = cluster.connect(0).await;
    let mut target = Target {
        nodes: cluster.nodes.iter().map(Node::config).collect(),
        engine,
    };
    let mut failures = 0;
    for path in chosen_files() {
        target.nodes.rotate_left(1);
        failures += run_file(&path, &target).await;
        let schemas = "SELECT oid::regnamespace FROM pg_namespace WHERE nspname NOT IN ('pg_catalog', 'albireo')";
        for schema in rows(&client, schemas).await {
            rows(&client, &format!("DROP SCHEMA {schema} CASCADE")).await;
        }
        rows(&client, "CREATE SCHEMA public").await;
    }
    assert_eq!(failures, 0, "records failed");
}

fn chosen_files() -> Vec<PathBuf> {
    let chosen = env::var_os("SQL_TESTS_FILES").unwrap_or_else(|| OWN_FILES.into());
    let mut files = Vec::new();
    for path in env::split_paths(&chosen) {
        collect_files(
            &Path::new(OWN_FILES).join(path).canonicalize().unwrap(),
            &mut files,
        );
    }
    assert!(!files.is_empty(), "no test files in {chosen:?}");
    files.sort();
    files
}

fn collect_files(path: &Path, files: &mut Vec<PathBuf>) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            collect_files(&entry.unwrap().path(), files);
        }
    } else if path
        .extension()
        .is_some_and(|end| end == "slt" || end == "test")
    {
        files.push(path.to_owned());
    }
}

/// The lines at which the list in `SQL_TESTS_SKIP` leaves out records of this file.
fn skipped_lines(path: &Path) -> HashSet<u32> {
    let list = env::var_os("SQL_TESTS_SKIP").map(|list| fs::read_to_string(list).unwrap());
    let entries = list
        .iter()
        .flat_map(|list| list.lines())
        .filter_map(|line| line.rsplit_once(':'));
    entries
        .filter(|(file, _)| path.ends_with(file))
        .map(|(_, line)| line.parse().unwrap())
        .collect()
}

/// Prints the records that fail, and returns how many there were.
async fn run_file(path: &Path, target: &Target) -> usize {
    let engine = target.engine;
    let script = Script::read(path);
    let shared = Shared::default();
    let mut runner = Runner::new(|| Session::open(target.clone(), shared.clone()));
    runner.with_column_validator(|found, expected| found.len() == expected.len());
    // A file cannot show where a value of only spaces begins, so compare whole lines.
    runner.with_validator(|normalizer, rows, expected| {
        let lines: Vec<_> = rows.iter().map(|row| vec![row.join(" ")]).collect();
        default_validator(normalizer, &lines, expected)
    });
    let skipped = skipped_lines(path);
    let mut unsupported =
        env::var_os("SQL_TESTS_ALLOW_UNSUPPORTED").map(|_| Unsupported::default());
    let (mut passed, mut excused, mut failed) = (0, 0, 0);
    for (line, record) in script.runnable(target) {
        if line.is_some_and(|line| skipped.contains(&line)) {
            continue;
        }
        runner.with_hash_threshold(script::hash_threshold(&record));
        shared.render_as(script.rendered_types(&record));
        match runner.run_async(record).await {
            Ok(_) => passed += usize::from(line.is_some()),
            Err(error)
                if unsupported
                    .as_mut()
                    .is_some_and(|seen| seen.excuses(error.kind())) =>
            {
                excused += 1;
                println!("[{engine}] unsupported: {}", error.location());
            }
            Err(error) => {
                failed += 1;
                if failed <= FAILURES_SHOWN_PER_FILE {
                    println!("[{engine}] {}", error.display(false));
                }
            }
        }
    }
    // Each of our files reads tables, so a run without column scans would have tested nothing new.
    let is_ours = path.starts_with(Path::new(OWN_FILES).canonicalize().unwrap());
    if is_ours && engine == Engine::Column && shared.column_scans() == 0 {
        println!("[{engine}] no query used a column scan");
        failed += 1;
    }
    println!(
        "[{engine}] {}: {passed} passed, {excused} unsupported, {failed} failed",
        path.display()
    );
    failed
}

/// Rewrites a file with the server's answers as the expected ones.
async fn record_file(path: &Path, config: &Config) {
    let target = Target::single(config.clone(), Engine::Postgres);
    let mut runner = Runner::new(|| Session::open(target.clone(), Shared::default()));
    let script = Script::read(path);
    let runnable: HashSet<u32> = script
        .runnable(&target)
        .filter_map(|(line, _)| line)
        .collect();
    let mut text = String::new();
    for mut record in script.records {
        if script::line_of(&record).is_some_and(|line| runnable.contains(&line)) {
            let output = runner.apply_record(record.clone()).await;
            script::expect(&mut record, output);
        }
        text += &format!("{record}\n");
    }
    fs::write(path, text.trim_end().to_owned() + "\n").unwrap();
}

/// The statements of a file that were refused with 0A000.
#[derive(Default)]
struct Unsupported(Vec<String>);

impl Unsupported {
    /// Whether a failure is such a refusal, or the lack of a table that one would have created.
    fn excuses(&mut self, kind: TestErrorKind) -> bool {
        let (TestErrorKind::Fail { sql, err, .. } | TestErrorKind::ErrorMismatch { sql, err, .. }) =
            kind
        else {
            return false;
        };
        match err.downcast_ref::<Failure>() {
            Some(failure) if failure.state == "0A000" => {
                self.0.push(sql);
                true
            }
            Some(failure) if failure.state == "42P01" => {
                let table = failure.message.split('"').nth(1).unwrap_or_default();
                let creation = format!("CREATE TABLE {table} ");
                self.0.iter().any(|refused| refused.starts_with(&creation))
            }
            _ => false,
        }
    }
}
