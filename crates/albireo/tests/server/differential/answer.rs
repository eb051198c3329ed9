//! What a server answered, in a form in which right answers are equal.

use std::fmt;

use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage};

/// How many rows of each side a report shows.
const SHOWN_ROWS: usize = 4;

#[derive(Clone, Default)]
pub struct Statement {
    pub sql: String,
    /// Whether it fixes the order of its rows.
    pub ordered: bool,
    /// The columns in which a server may give any of several equal values, such as 1.0 and 1.00.
    pub loose_columns: Vec<bool>,
}

impl Statement {
    pub fn new(sql: impl Into<String>) -> Self {
        Self {
            sql: sql.into(),
            ..Self::default()
        }
    }
}

type Row = Vec<Option<String>>;

#[derive(Debug)]
pub enum Answer {
    Rows {
        columns: Vec<(String, Type)>,
        rows: Vec<Row>,
        count: u64,
    },
    Error {
        state: String,
        message: String,
    },
}

impl Answer {
    /// Sends `sql`, which stands for the statement. With `describe`, it also asks for the columns.
    pub async fn ask(client: &Client, sql: &str, statement: &Statement, describe: bool) -> Self {
        let answer = Self::try_ask(client, sql, statement, describe).await;
        answer.unwrap_or_else(|error| match error.as_db_error() {
            Some(error) => Self::Error {
                state: error.code().code().to_owned(),
                message: error.message().to_owned(),
            },
            None => panic!("the connection failed: {error:?}\n{sql}"),
        })
    }

    async fn try_ask(
        client: &Client,
        sql: &str,
        statement: &Statement,
        describe: bool,
    ) -> Result<Self, tokio_postgres::Error> {
        let mut columns = Vec::new();
        if describe {
            let prepared = client.prepare(sql).await?;
            let described = prepared.columns().iter();
            columns
                .extend(described.map(|column| (column.name().to_owned(), column.type_().clone())));
        }
        let (mut rows, mut count) = (Vec::new(), 0);
        for message in client.simple_query(sql).await? {
            match message {
                SimpleQueryMessage::Row(row) => {
                    let value = |position: usize| match statement.loose_columns.get(position) {
                        Some(true) => row
                            .get(position)
                            .map(|text| canonical(text, &columns[position].1)),
                        _ => row.get(position).map(str::to_owned),
                    };
                    rows.push((0..row.len()).map(value).collect::<Row>());
                }
                SimpleQueryMessage::CommandComplete(rows) => count = rows,
                _ => {}
            }
        }
        if !statement.ordered {
            rows.sort();
        }
        Ok(Self::Rows {
            columns,
            rows,
            count,
        })
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Error { .. })
    }

    fn blames_a_row(&self) -> bool {
        // Casting NaN or infinity from `numeric` to an integer is 0A000.
        matches!(self, Self::Error { state, message }
            if state.starts_with("22") || state.starts_with("23") || message.starts_with("cannot convert"))
    }

    pub fn has_rows(&self) -> bool {
        matches!(self, Self::Rows { count: 1.., .. })
    }

    /// How this differs from the right answer, if it does.
    pub fn difference(&self, expected: &Self) -> Option<String> {
        match (self, expected) {
            (Self::Error { state, .. }, Self::Error { state: wanted, .. }) if state == wanted => {
                return None;
            }
            // Which bad value or broken constraint is met first depends on the order of the rows.
            _ if self.blames_a_row() && expected.blames_a_row() => return None,
            (
                Self::Rows {
                    columns,
                    rows,
                    count,
                },
                Self::Rows {
                    columns: wanted_columns,
                    rows: wanted,
                    count: wanted_count,
                },
            ) => {
                if columns != wanted_columns {
                    return Some(format!(
                        "columns {columns:?}\ninstead of {wanted_columns:?}"
                    ));
                }
                if rows != wanted {
                    return Some(row_difference(rows, wanted));
                }
                if count == wanted_count {
                    return None;
                }
            }
            _ => {}
        }
        Some(format!("{self}\ninstead of {expected}"))
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows { count, .. } => write!(formatter, "{count} rows"),
            Self::Error { state, message } => write!(formatter, "error {state}: {message}"),
        }
    }
}

fn row_difference(rows: &[Row], wanted: &[Row]) -> String {
    let only_in = |rows: &[Row], others: &[Row]| {
        let show = |row: &Row| {
            let values: Vec<_> = row
                .iter()
                .map(|value| value.as_deref().unwrap_or("NULL"))
                .collect();
            format!("\n  {}", values.join("|"))
        };
        let unmatched = rows.iter().filter(|row| !others.contains(row));
        unmatched.take(SHOWN_ROWS).map(show).collect::<String>()
    };
    let (extra, missing) = (only_in(rows, wanted), only_in(wanted, rows));
    let counts = format!("{} rows instead of {}", rows.len(), wanted.len());
    if extra.is_empty() && missing.is_empty() {
        return format!("{counts}, in another order or with other duplicates");
    }
    format!("{counts}; unexpected:{extra}\nmissing:{missing}")
}

/// One spelling for all the values that SQL holds equal.
fn canonical(text: &str, ty: &Type) -> String {
    match *ty {
        Type::FLOAT4 | Type::FLOAT8 if text == "-0" => "0".to_owned(),
        Type::NUMERIC if text.contains('.') => {
            text.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        Type::INTERVAL => format!("{:.6} seconds", interval_seconds(text)),
        _ => text.to_owned(),
    }
}

fn interval_seconds(text: &str) -> f64 {
    const DAY: f64 = 86_400.0;
    let mut total = 0.0;
    let mut words = text.split(' ');
    while let Some(word) = words.next() {
        let parts = word.trim_start_matches('-').split(':');
        let amount = parts.fold(0.0, |sum, part| sum * 60.0 + part.parse::<f64>().unwrap());
        let unit = match words.next() {
            Some("year" | "years") => 360.0 * DAY,
            Some("mon" | "mons") => 30.0 * DAY,
            Some(_) => DAY,
            None => 1.0,
        };
        total += amount * unit * if word.starts_with('-') { -1.0 } else { 1.0 };
    }
    total
}
