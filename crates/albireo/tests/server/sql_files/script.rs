//! The records of one file: `.slt` in the dialect of the sqllogictest crate, or `.test` in SQLite's.

use std::fs;
use std::path::Path;

use sqllogictest::{
    Condition, Control, DefaultColumnType, ExpectedError, QueryExpect, RecordOutput, ResultMode,
    StatementExpect,
};

use super::session::{Engine, Failure, Target};

type Record = sqllogictest::Record<DefaultColumnType>;

pub struct Script {
    pub records: Vec<Record>,
    sqlite_dialect: bool,
}

impl Script {
    pub fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        // SQLite's files have comments after conditions.
        let lines = text.lines().map(|line| match line.split_once('#') {
            Some((condition, _)) if line.starts_with("skipif ") || line.starts_with("onlyif ") => {
                condition
            }
            _ => line,
        });
        let text = lines.collect::<Vec<_>>().join("\n");
        let mut records = sqllogictest::parse_with_name(&text, path.to_string_lossy()).unwrap();
        let sqlite_dialect = path.extension().is_some_and(|end| end == "test");
        if sqlite_dialect {
            records.insert(
                0,
                Record::Control(Control::ResultMode(ResultMode::ValueWise)),
            );
        }
        Self {
            records,
            sqlite_dialect,
        }
    }

    /// The records whose conditions hold, up to a `halt`, with the line of each that has SQL.
    ///
    /// The crate would apply the conditions of a `halt` to the record after it.
    pub fn runnable(&self, target: &Target) -> impl Iterator<Item = (Option<u32>, Record)> {
        let (engine, is_cluster) = (target.engine, target.is_cluster());
        // SQLite's corpus knows us only as PostgreSQL.
        let name = if self.sqlite_dialect || engine == Engine::Postgres {
            "postgresql"
        } else {
            "albireo"
        };
        let has_label = move |label: &str| {
            label == name || label == engine.to_string() || (is_cluster && label == "cluster")
        };
        let mut holds = true;
        let chosen = self.records.iter().filter(move |record| match record {
            Record::Condition(condition) => {
                holds &= match condition {
                    Condition::OnlyIf { label } => has_label(label),
                    Condition::SkipIf { label } => !has_label(label),
                };
                false
            }
            Record::Comment(_) | Record::Connection(_) | Record::Newline => false,
            _ => std::mem::replace(&mut holds, true),
        });
        let before_halt = chosen.take_while(|record| !matches!(record, Record::Halt { .. }));
        before_halt.cloned().map(|mut record| {
            if let Record::Statement { conditions, .. } | Record::Query { conditions, .. } =
                &mut record
            {
                conditions.clear();
            }
            (line_of(&record), record)
        })
    }

    /// In SQLite's dialect, the letters after `query` decide how values are written.
    pub fn rendered_types(&self, record: &Record) -> Vec<DefaultColumnType> {
        match record {
            Record::Query {
                expected: QueryExpect::Results { types, .. },
                ..
            } if self.sqlite_dialect => types.clone(),
            _ => Vec::new(),
        }
    }
}

pub fn line_of(record: &Record) -> Option<u32> {
    match record {
        Record::Statement { loc, .. } | Record::Query { loc, .. } => Some(loc.line()),
        _ => None,
    }
}

/// Makes the runner hash a result exactly if a hash is expected.
pub fn hash_threshold(record: &Record) -> usize {
    match record {
        Record::Query {
            expected: QueryExpect::Results { results, .. },
            ..
        } => usize::from(matches!(&results[..], [only] if only.contains(" values hashing to "))),
        _ => 0,
    }
}

/// Makes `record` expect `output`. The crate's own update would expect a message, not a SQLSTATE.
pub fn expect(record: &mut Record, output: RecordOutput<DefaultColumnType>) {
    let state = match &output {
        RecordOutput::Query {
            error: Some(error), ..
        }
        | RecordOutput::Statement {
            error: Some(error), ..
        } => error
            .downcast_ref::<Failure>()
            .map(|failure| ExpectedError::SqlState(failure.state.clone())),
        _ => None,
    };
    match (record, state, output) {
        (Record::Statement { expected, .. }, Some(state), _) => {
            *expected = StatementExpect::Error(state)
        }
        (Record::Query { expected, .. }, Some(state), _) => *expected = QueryExpect::Error(state),
        (Record::Statement { expected, .. }, None, output) => {
            *expected = match (&expected, output) {
                (StatementExpect::Count(_), RecordOutput::Statement { count, .. }) => {
                    StatementExpect::Count(count)
                }
                _ => StatementExpect::Ok,
            };
        }
        (Record::Query { expected, .. }, None, RecordOutput::Query { types, rows, .. }) => {
            let sort_mode = match expected {
                QueryExpect::Results { sort_mode, .. } => *sort_mode,
                QueryExpect::Error(_) => None,
            };
            *expected = QueryExpect::Results {
                types,
                sort_mode,
                result_mode: None,
                label: None,
                results: rows
                    .iter()
                    .map(|row| row.join(" ").trim_end().to_owned())
                    .collect(),
            };
        }
        _ => {}
    }
}
