//! From text to a syntax tree.
//!
//! `lexer` splits the text by PostgreSQL's rules, and `tokens` hands the pieces to sqlparser, which reads
//! queries with our `dialect`. `convert` makes our `syntax` of its tree. Utility statements and DDL are
//! read straight from the tokens.

mod control;
mod convert;
mod ddl;
mod dialect;
mod fingerprint;
mod keywords;
mod lexer;
pub(crate) mod literal;
mod reader;
pub(crate) mod syntax;
mod tokens;
mod type_name;
mod utility;
mod words;

use std::ops::Range;
use std::sync::Arc;

use albireo_types::Result;

pub use fingerprint::{Fingerprint, Literal};

use crate::position::{bail, in_characters, unlocated};
use crate::statement::Control;
use dialect::Postgres;
use lexer::{LexemeKind, Lexer};
use reader::Reader;

/// One statement, which can be bound any number of times.
#[derive(Clone, Debug)]
pub struct Parsed {
    pub(crate) syntax: Arc<syntax::Statement>,
    /// All the text that the client sent, in which positions are counted.
    pub(crate) source: Arc<str>,
    range: Range<usize>,
}

impl Parsed {
    /// The statement's own text, without its semicolon.
    pub fn text(&self) -> &str {
        &self.source[self.range.clone()]
    }

    pub fn control(&self) -> Option<&Control> {
        match &*self.syntax {
            syntax::Statement::Control(control) => Some(control),
            _ => None,
        }
    }
}

/// Parses statements with semicolons between them. Empty ones are left out.
pub fn parse(text: &str) -> Result<Vec<Parsed>> {
    parse_statements(text).map_err(|error| in_characters(error, text))
}

fn parse_statements(text: &str) -> Result<Vec<Parsed>> {
    let source: Arc<str> = text.into();
    let mut statements = Vec::new();
    let mut lexer = Lexer::new(text, 0);
    while lexer.offset() < text.len() {
        let (tokens, outline) = tokens::read_statement(&mut lexer)?;
        let dialect = Postgres::new(outline);
        let mut reader = Reader::new(text, &dialect, tokens);
        if !reader.at_end() {
            let range = reader.position().0..dialect.outline.end;
            let statement = reader.statement()?;
            let syntax = Arc::new(reader.finish(statement)?);
            statements.push(Parsed {
                syntax,
                source: source.clone(),
                range,
            });
        }
    }
    Ok(statements)
}

/// Parses all of a text that is not a statement. Errors have no position.
fn parse_fragment<T>(text: &str, parse: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
    let mut lexer = Lexer::new(text, 0);
    let (tokens, outline) = tokens::read_statement(&mut lexer).map_err(unlocated)?;
    let dialect = Postgres::new(outline);
    let mut reader = Reader::new(text, &dialect, tokens);
    let parsed = parse(&mut reader).and_then(|parsed| reader.finish(parsed));
    match parsed {
        Ok(_) if lexer.offset() < text.len() => Err(lexer.unexpected()),
        parsed => parsed,
    }
    .map_err(unlocated)
}

pub(crate) fn parse_query(text: &str) -> Result<syntax::Query> {
    parse_fragment(text, |reader| reader.query())
}

pub(crate) fn parse_expr(text: &str) -> Result<syntax::Expr> {
    parse_fragment(text, |reader| reader.expr())
}

pub(crate) fn parse_type_name(text: &str) -> Result<syntax::TypeName> {
    parse_fragment(text, |reader| reader.type_name())
}

pub(crate) fn parse_names(text: &str) -> Result<Vec<syntax::Name>> {
    parse_fragment(text, |reader| reader.list(Reader::name))
}

/// Splits `schema."Name"` as `regclass` does: keywords need no quotes.
pub fn parse_qualified_name(text: &str) -> Result<Vec<String>> {
    let mut lexer = Lexer::new(text, 0);
    let mut parts = Vec::new();
    while let Ok(Some(part)) = lexer.read()
        && matches!(part.kind, LexemeKind::Word | LexemeKind::QuotedName)
    {
        parts.push(literal::name(part).map_err(unlocated)?);
        match lexer.read() {
            Ok(None) => return Ok(parts),
            Ok(Some(dot)) if dot.is(".") => {}
            _ => break,
        }
    }
    bail!(INVALID_NAME, "invalid name syntax")
}
