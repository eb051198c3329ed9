//! `COPY` and its options.

use albireo_schema::Relation;
use albireo_types::{Error, Result};

use super::Binder;
use super::catalog::{first_repeated, named_columns};
use crate::parser::syntax::{
    self, CopyData, ExprKind, Name, QualifiedName, Query, Setting, SettingValue,
};
use crate::plan::{Command, Op, Plan};
use crate::position::{Locate, bail, error, unlocated};
use crate::statement::{Copy, CopyDirection, CopyFormat, CopyHeader, CsvFormat};

impl Binder<'_> {
    pub(super) fn copy(&mut self, copy: &syntax::Copy) -> Result<Copy> {
        let (direction, names) = match &copy.data {
            CopyData::IntoTable(table, columns) => {
                self.copy_in(table, columns).map_err(unlocated)?
            }
            CopyData::OfTable(table, columns) => {
                let query = self.table_query(table, columns).map_err(unlocated)?;
                self.copy_out(&query)?
            }
            CopyData::OfQuery(query) => self.copy_out(query)?,
        };
        let format = format(
            &copy.options,
            &names,
            matches!(direction, CopyDirection::In { .. }),
        )?;
        Ok(Copy { direction, format })
    }

    fn copy_in(
        &mut self,
        name: &QualifiedName,
        columns: &[Name],
    ) -> Result<(CopyDirection, Vec<String>)> {
        if let relation @ (Relation::View(_) | Relation::Sequence(_)) = self.relation(name)? {
            bail!(
                WRONG_OBJECT_TYPE,
                "cannot copy to {} \"{}\"",
                relation.noun(),
                name.name
            );
        }
        let table = self.changed_table(name)?;
        let columns = named_columns(table, columns)?;
        let vars: Vec<_> = columns
            .iter()
            .map(|column| self.new_var(&column.name, column.ty))
            .collect();
        let given = columns
            .iter()
            .zip(&vars)
            .map(|(column, var)| (column.id, self.read(*var)))
            .collect();
        let insert = self.insert_node(
            table,
            Plan::new(Op::Values {
                vars,
                rows: Vec::new(),
            }),
            given,
        )?;
        let query = self.finish(
            Command::Insert,
            Plan::new(Op::Insert(Box::new(insert))),
            None,
        );
        let (ids, names) = columns
            .iter()
            .map(|column| (column.id, column.name.clone()))
            .unzip();
        Ok((
            CopyDirection::In {
                query,
                columns: ids,
            },
            names,
        ))
    }

    fn table_query(&mut self, name: &QualifiedName, columns: &[Name]) -> Result<Query> {
        let table = match self.relation(name)? {
            Relation::Table(table) => table,
            other => {
                return Err(error!(
                    WRONG_OBJECT_TYPE,
                    "cannot copy from {} \"{}\"",
                    other.noun(),
                    name.name
                )
                .with_hint("Try the COPY (SELECT ...) TO variant."));
            }
        };
        let targets = named_columns(table, columns)?
            .into_iter()
            .map(|column| syntax::Expr {
                kind: ExprKind::Column(QualifiedName::bare(&column.name, name.at)),
                at: name.at,
            });
        Ok(Query::select_from(name.clone(), targets.collect()))
    }

    fn copy_out(&mut self, query: &Query) -> Result<(CopyDirection, Vec<String>)> {
        let query = self.top_query(query)?;
        let Some(columns) = &query.columns else {
            bail!(
                FEATURE_NOT_SUPPORTED,
                "COPY query must have a RETURNING clause"
            );
        };
        let names = columns.iter().map(|column| column.name.clone()).collect();
        Ok((CopyDirection::Out { query }, names))
    }
}

fn format(options: &[Setting], columns: &[String], reads: bool) -> Result<CopyFormat> {
    if let Some(option) = first_repeated(options, |option| &option.name.text) {
        bail!(
            SYNTAX_ERROR,
            option.name.at,
            "conflicting or redundant options"
        );
    }
    let find = |name: &str| options.iter().find(|option| option.name.text == name);
    let csv = match find("format") {
        Some(option) => is_csv(option).at(option.name.at)?,
        None => false,
    };
    for option in options {
        check_option(option, csv, reads)?;
    }
    let byte = |name: &str, default: u8| match find(name)
        .map(Setting::text)
        .transpose()?
        .map(str::as_bytes)
    {
        None => Ok(default),
        Some(&[byte]) => Ok(byte),
        Some(_) => bail!(
            FEATURE_NOT_SUPPORTED,
            "COPY {name} must be a single one-byte character"
        ),
    };
    let quote = byte("quote", b'"')?;
    let format = CopyFormat {
        delimiter: byte("delimiter", if csv { b',' } else { b'\t' })?,
        null: find("null")
            .map_or(Ok(if csv { "" } else { "\\N" }), Setting::text)?
            .to_owned(),
        header: find("header").map_or(Ok(CopyHeader::Absent), |option| header(option, reads))?,
        csv: Some(CsvFormat {
            quote,
            escape: byte("escape", quote)?,
            force_quote: flags(find("force_quote"), columns)?,
            force_not_null: flags(find("force_not_null"), columns)?,
            force_null: flags(find("force_null"), columns)?,
        })
        .filter(|_| csv),
    };
    check_unambiguous(&format).map(|()| format)
}

fn is_csv(option: &Setting) -> Result<bool> {
    match option.text()? {
        "text" => Ok(false),
        "csv" => Ok(true),
        other @ ("binary" | "parquet" | "json") => {
            Err(Error::unsupported(format!("COPY format {other}")))
        }
        other => bail!(
            INVALID_PARAMETER_VALUE,
            "COPY format \"{other}\" not recognized"
        ),
    }
}

fn check_option(option: &Setting, csv: bool, reads: bool) -> Result<()> {
    let Name { text: name, at } = &option.name;
    let keyword = name.to_uppercase();
    let direction = if reads { "FROM" } else { "TO" };
    match name.as_str() {
        "format" | "delimiter" | "null" | "header" => {}
        "quote" | "escape" | "force_quote" | "force_not_null" | "force_null" if !csv => {
            bail!(FEATURE_NOT_SUPPORTED, "COPY {keyword} requires CSV mode")
        }
        "force_quote" if reads => bail!(
            FEATURE_NOT_SUPPORTED,
            "COPY {keyword} cannot be used with COPY {direction}"
        ),
        "force_not_null" | "force_null" if !reads => {
            bail!(
                INVALID_PARAMETER_VALUE,
                "COPY {keyword} cannot be used with COPY {direction}"
            )
        }
        "quote" | "escape" | "force_quote" | "force_not_null" | "force_null" => {}
        // It spares PostgreSQL a later pass over the rows. Ours never need one.
        "freeze" => {
            if option.boolean()? && !reads {
                bail!(
                    INVALID_PARAMETER_VALUE,
                    "COPY {keyword} cannot be used with COPY {direction}"
                );
            }
        }
        "encoding"
            if matches!(
                option.text()?.to_lowercase().as_str(),
                "utf8" | "utf-8" | "unicode"
            ) => {}
        "on_error" if option.text()?.eq_ignore_ascii_case("stop") => {}
        "encoding" | "on_error" | "default" | "reject_limit" | "log_verbosity" => {
            return Err(
                Error::unsupported(format!("COPY option {keyword} {}", option.text()?)).at(*at),
            );
        }
        _ => bail!(SYNTAX_ERROR, *at, "option \"{name}\" not recognized"),
    }
    Ok(())
}

fn header(option: &Setting, reads: bool) -> Result<CopyHeader> {
    match option.boolean() {
        Ok(true) => Ok(CopyHeader::Present),
        Ok(false) => Ok(CopyHeader::Absent),
        Err(_) if !option.text()?.eq_ignore_ascii_case("match") => {
            bail!(SYNTAX_ERROR, "header requires a Boolean value or \"match\"")
        }
        Err(_) if reads => Ok(CopyHeader::Match),
        Err(_) => bail!(
            FEATURE_NOT_SUPPORTED,
            "cannot use \"match\" with HEADER in COPY TO"
        ),
    }
}

/// Whether the option names each copied column.
fn flags(option: Option<&Setting>, columns: &[String]) -> Result<Vec<bool>> {
    let Some(Setting {
        name: option,
        value,
    }) = option
    else {
        return Ok(vec![false; columns.len()]);
    };
    match value {
        SettingValue::Star => Ok(vec![true; columns.len()]),
        SettingValue::Names(names) => {
            if let Some(name) = names.iter().find(|name| !columns.contains(&name.text)) {
                bail!(
                    INVALID_COLUMN_REFERENCE,
                    "{} column \"{}\" not referenced by COPY",
                    option.text.to_uppercase(),
                    name.text
                );
            }
            Ok(columns
                .iter()
                .map(|column| names.iter().any(|name| name.text == *column))
                .collect())
        }
        _ => bail!(
            INVALID_PARAMETER_VALUE,
            option.at,
            "argument to option \"{}\" must be a list of column names",
            option.text
        ),
    }
}

/// Refuses characters that would let a line be read in two ways.
fn check_unambiguous(format: &CopyFormat) -> Result<()> {
    let (delimiter, null) = (format.delimiter, format.null.as_bytes());
    let quote = format.csv.as_ref().map(|csv| csv.quote);
    let starts_escape = matches!(delimiter, b'\\' | b'.' | b'a'..=b'z' | b'0'..=b'9');
    let problem = if matches!(delimiter, b'\r' | b'\n') {
        "COPY delimiter cannot be newline or carriage return".to_owned()
    } else if format.null.contains(['\r', '\n']) {
        "COPY null representation cannot use newline or carriage return".to_owned()
    } else if quote.is_none() && starts_escape {
        format!("COPY delimiter cannot be \"{}\"", char::from(delimiter))
    } else if quote == Some(delimiter) {
        "COPY delimiter and quote must be different".to_owned()
    } else if null.contains(&delimiter) {
        "COPY delimiter character must not appear in the NULL specification".to_owned()
    } else if quote.is_some_and(|quote| null.contains(&quote)) {
        "CSV quote character must not appear in the NULL specification".to_owned()
    } else {
        return Ok(());
    };
    bail!(INVALID_PARAMETER_VALUE, "{problem}")
}
