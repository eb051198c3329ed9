//! Telling statements apart, and `EXPLAIN`, `COPY`, `VACUUM` and `ANALYZE`.

use albireo_types::{Error, Result};
use sqlparser::tokenizer::Token;

use super::reader::Reader;
use super::syntax::{Copy, CopyData, Name, Setting, SettingValue, Statement};
use super::words::Words;
use crate::position::{Locate, bail};
use crate::statement::ExplainOptions;

/// The first words of PostgreSQL's statements that we lack.
#[rustfmt::skip]
const UNSUPPORTED_STATEMENTS: &[&str] = &[
    "call", "checkpoint", "close", "cluster", "comment on", "declare", "do", "execute", "fetch",
    "grant", "import foreign schema", "listen", "load", "lock", "merge", "move", "notify", "prepare",
    "reassign owned", "refresh materialized view", "reindex", "revoke", "security label", "unlisten",
];

impl Reader<'_> {
    pub fn statement(&mut self) -> Result<Statement> {
        if self.sees_query() {
            return self.query_or_change().map(Statement::Query);
        }
        self.refuse("", UNSUPPORTED_STATEMENTS)?;
        if let Some(control) = self.control()? {
            Ok(Statement::Control(control))
        } else if self.eat("explain") {
            self.explain()
        } else if self.eat("copy") {
            Ok(Statement::Copy(Box::new(self.copy()?)))
        } else if self.eat("vacuum") {
            self.maintain(true)
        } else if self.eat_analyze() {
            self.maintain(false)
        } else {
            Ok(Statement::Ddl(Box::new(self.ddl()?)))
        }
    }

    fn sees_query(&self) -> bool {
        let mut ahead = 0;
        while self.parser.token(ahead) == &Token::LParen {
            ahead += 1;
        }
        let word = self.parser.word(ahead);
        matches!(
            word,
            "select" | "with" | "values" | "table" | "insert" | "update" | "delete"
        )
    }

    fn eat_analyze(&mut self) -> bool {
        self.eat_any(&["analyze", "analyse"])
    }

    fn explain(&mut self) -> Result<Statement> {
        let mut options = ExplainOptions {
            costs: true,
            ..ExplainOptions::default()
        };
        let (mut timing, mut summary) = (None, None);
        if !self.sees_token(&Token::LParen) {
            options.analyze = self.eat_analyze();
            options.verbose = self.eat("verbose");
        } else if !self.sees_query() {
            for option in self.utility_options()? {
                let Name { text: name, at } = &option.name;
                match name.as_str() {
                    "analyze" | "analyse" => options.analyze = option.boolean()?,
                    "verbose" => options.verbose = option.boolean()?,
                    "costs" => options.costs = option.boolean()?,
                    "timing" => timing = Some(option.boolean()?),
                    "summary" => summary = Some(option.boolean()?),
                    "buffers" | "wal" | "settings" | "generic_plan" | "memory" => {
                        refuse_if_on("EXPLAIN", &option)?
                    }
                    "format" => match option.text()? {
                        "text" => {}
                        format @ ("json" | "xml" | "yaml") => {
                            return Err(
                                Error::unsupported(format!("EXPLAIN format {format}")).at(*at)
                            );
                        }
                        other => bail!(
                            INVALID_PARAMETER_VALUE,
                            *at,
                            "unrecognized value for EXPLAIN option \"format\": \"{other}\""
                        ),
                    },
                    "serialize" => {
                        return Err(Error::unsupported("EXPLAIN option SERIALIZE").at(*at));
                    }
                    _ => bail!(SYNTAX_ERROR, *at, "unrecognized EXPLAIN option \"{name}\""),
                }
            }
        }
        if timing == Some(true) && !options.analyze {
            bail!(
                INVALID_PARAMETER_VALUE,
                "EXPLAIN option TIMING requires ANALYZE"
            );
        }
        options.timing = timing.unwrap_or(options.analyze);
        options.summary = summary.unwrap_or(options.analyze);
        self.refuse(
            "EXPLAIN",
            &["create", "declare", "execute", "merge", "refresh"],
        )?;
        Ok(Statement::Explain(self.query_or_change()?, options))
    }

    fn maintain(&mut self, vacuum: bool) -> Result<Statement> {
        let command = if vacuum { "VACUUM" } else { "ANALYZE" };
        let mut analyze = !vacuum;
        if self.sees_token(&Token::LParen) {
            for option in self.utility_options()? {
                let Name { text: name, at } = &option.name;
                match name.as_str() {
                    "analyze" | "analyse" if vacuum => analyze = option.boolean()?,
                    // No row ever needs freezing, so there is none that FREEZE leaves unfrozen.
                    "freeze" if vacuum => _ = option.boolean()?,
                    "verbose"
                    | "skip_locked"
                    | "full"
                    | "disable_page_skipping"
                    | "skip_database_stats"
                    | "only_database_stats" => refuse_if_on(command, &option)?,
                    "buffer_usage_limit" | "index_cleanup" | "process_main" | "process_toast"
                    | "truncate" | "parallel" => {
                        let what = format!("{command} option {}", name.to_uppercase());
                        return Err(Error::unsupported(what).at(*at));
                    }
                    _ => bail!(
                        SYNTAX_ERROR,
                        *at,
                        "unrecognized {command} option \"{name}\""
                    ),
                }
            }
        } else {
            if vacuum {
                self.refuse(command, &["full"])?;
                self.eat("freeze");
            }
            self.refuse(command, &["verbose"])?;
            analyze = analyze || self.eat_analyze();
        }
        let mut tables = Vec::new();
        if !self.at_end() {
            tables =
                self.list(|reader| Ok((reader.table_name()?, reader.optional_list(Self::name)?)))?;
        }
        if !analyze && tables.iter().any(|(_, columns)| !columns.is_empty()) {
            bail!(
                FEATURE_NOT_SUPPORTED,
                "ANALYZE option must be specified when a column list is provided"
            );
        }
        Ok(Statement::Maintain {
            tables,
            vacuum,
            analyze,
        })
    }

    fn copy(&mut self) -> Result<Copy> {
        self.refuse("COPY", &["binary"])?;
        let data = if self.sees_token(&Token::LParen) {
            let query = self.parenthesized(Self::query_or_change)?;
            self.require("to")?;
            CopyData::OfQuery(query)
        } else {
            let (table, columns) = (self.qualified_name()?, self.optional_list(Self::name)?);
            if self.eat("from") {
                CopyData::IntoTable(table, columns)
            } else {
                self.require("to")?;
                CopyData::OfTable(table, columns)
            }
        };
        if self.sees("program") || matches!(self.parser.token(0), Token::EscapedStringLiteral(_)) {
            return Err(self
                .unsupported("COPY with a file or program on the server")
                .with_hint("Use STDIN or STDOUT, or psql's \\copy."));
        }
        // Either word means the client, whatever the direction.
        if !self.eat_any(&["stdin", "stdout"]) {
            return Err(self.unexpected());
        }
        self.eat("with");
        let mut options = self.utility_options()?;
        if options.is_empty() {
            while let Some(option) = self.old_copy_option()? {
                options.push(option);
            }
        }
        self.refuse("COPY ...", &["where"])?;
        Ok(Copy { data, options })
    }

    /// The options of releases before 9.0, which have no parentheses or commas, under today's names.
    fn old_copy_option(&mut self) -> Result<Option<Setting>> {
        let at = self.position();
        let same = |word| (word, word);
        let (name, value) = if let Some(format) = self.choose(&["csv", "binary"].map(same)) {
            ("format", SettingValue::Text(format.to_owned()))
        } else if let Some(flag) = self.choose(&["header", "freeze"].map(same)) {
            (flag, SettingValue::Absent)
        } else if let Some(name) = self.choose(&[
            ("delimiters", "delimiter"),
            ("using delimiters", "delimiter"),
            same("delimiter"),
            same("null"),
            same("quote"),
            same("escape"),
            same("encoding"),
        ]) {
            self.eat("as");
            (
                name,
                SettingValue::Text(self.string().ok_or_else(|| self.unexpected())?),
            )
        } else if let Some(name) = self.choose(&[
            ("force quote", "force_quote"),
            ("force not null", "force_not_null"),
            ("force null", "force_null"),
        ]) {
            if self.eat_token(&Token::Mul) {
                (name, SettingValue::Star)
            } else {
                (name, SettingValue::Names(self.list(Self::name)?))
            }
        } else {
            return Ok(None);
        };
        Ok(Some(Setting {
            name: Name {
                text: name.to_owned(),
                at,
            },
            value,
        }))
    }
}

/// An option that we lack may still be turned off.
fn refuse_if_on(command: &str, option: &Setting) -> Result<()> {
    if option.boolean()? {
        let what = format!("{command} option {}", option.name.text.to_uppercase());
        return Err(Error::unsupported(what).at(option.name.at));
    }
    Ok(())
}
