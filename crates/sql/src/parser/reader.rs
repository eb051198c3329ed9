//! One statement's parser. Queries, expressions and sort keys go to sqlparser; the statements around
//! them are read from its tokens, in `utility`, `control` and `ddl`.

use albireo_types::{Error, Result};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::convert::Converter;
use super::dialect::Postgres;
use super::keywords;
use super::lexer::{LexemeKind, Lexer};
use super::syntax::{
    Expr, Name, QualifiedName, Query, Setting, SettingValue, SortItem, Stored, TypeName,
};
use super::words::{Parse, Words};
use crate::limits::{MAX_DEPTH, too_deep};
use crate::position::{Locate, Position};

/// PostgreSQL's syntax that sqlparser stops at, by the words at which it stops.
const UNPARSED_FEATURES: &[(&[&str], &str)] = &[
    (&["tablesample"], "TABLESAMPLE"),
    (&["search", "depth"], "the SEARCH clause"),
    (&["search", "breadth"], "the SEARCH clause"),
    (&["cycle"], "the CYCLE clause"),
    (&["merge", "into"], "MERGE"),
    (&["json"], "IS JSON"),
    (&["not", "json"], "IS JSON"),
    (&["document"], "IS DOCUMENT"),
    (&["not", "document"], "IS DOCUMENT"),
    (&["normalized"], "IS NORMALIZED"),
    (&["not", "normalized"], "IS NORMALIZED"),
    (&["local"], "AT LOCAL"),
    (&["at", "local"], "AT LOCAL"),
    (&["from", "("], "ROWS FROM"),
    (&["with", "(", "old"], "RETURNING WITH"),
    (&["with", "(", "new"], "RETURNING WITH"),
    (&["uescape"], "UESCAPE"),
];

pub(super) struct Reader<'a> {
    pub parser: Parser<'a>,
    source: &'a str,
    dialect: &'a Postgres,
    converter: Converter<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a str, dialect: &'a Postgres, tokens: Vec<TokenWithSpan>) -> Self {
        Self {
            parser: Parser::new(dialect)
                .with_recursion_limit(MAX_DEPTH)
                .with_tokens_with_locations(tokens),
            source,
            dialect,
            converter: Converter::new(source, &dialect.outline),
        }
    }

    pub fn position(&self) -> Position {
        self.parser.position()
    }

    pub fn word(&self) -> &str {
        self.parser.word(0)
    }

    pub fn sees(&self, phrase: &str) -> bool {
        self.parser.sees(phrase)
    }

    pub fn sees_token(&self, token: &Token) -> bool {
        self.parser.token(0) == token
    }

    pub fn eat(&mut self, phrase: &str) -> bool {
        self.parser.eat(phrase)
    }

    /// Consumes the first of the phrases that comes next, and gives the value beside it.
    pub fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        let found = choices.iter().find(|(phrase, _)| self.eat(phrase));
        found.map(|(_, value)| *value)
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    pub fn eat_token(&mut self, token: &Token) -> bool {
        self.parser.consume_token(token)
    }

    pub fn require(&mut self, phrase: &str) -> Result<()> {
        self.run(|parser| parser.require(phrase))
    }

    pub fn require_token(&mut self, token: &Token) -> Result<()> {
        if self.eat_token(token) {
            Ok(())
        } else {
            Err(self.unexpected())
        }
    }

    pub fn at_end(&self) -> bool {
        matches!(self.parser.token(0), Token::SemiColon | Token::EOF)
    }

    pub fn finish<T>(&self, parsed: T) -> Result<T> {
        if self.at_end() {
            Ok(parsed)
        } else {
            Err(self.unexpected())
        }
    }

    pub fn unexpected(&self) -> Error {
        self.error_at(self.position())
    }

    pub fn unsupported(&self, what: impl std::fmt::Display) -> Error {
        Error::unsupported(what).at(self.position())
    }

    /// Fails with `0A000` if one of the phrases comes next.
    pub fn refuse(&self, context: &str, phrases: &[&str]) -> Result<()> {
        match phrases.iter().find(|phrase| self.sees(phrase)) {
            Some(phrase) => {
                let what = format!("{context} {}", phrase.to_uppercase());
                Err(self.unsupported(what.trim_start()))
            }
            None => Ok(()),
        }
    }

    fn error_at(&self, at: Position) -> Error {
        let lexer = Lexer::new(self.source, at.0);
        // An expression takes a subscript after any name, so this name is the target of an assignment.
        let before = Lexer::new(self.source, self.converter.token_near(at, -1).0).peek();
        let after_name = before.is_some_and(|before| {
            matches!(before.kind, LexemeKind::Word | LexemeKind::QuotedName)
                && keywords::can_name_column(&before.text.to_ascii_lowercase())
        });
        if after_name && lexer.clone().eat(&["["]) {
            return Error::unsupported("assigning to part of an array").at(at);
        }
        match UNPARSED_FEATURES
            .iter()
            .find(|(words, _)| lexer.clone().eat(words))
        {
            Some((_, feature)) => Error::unsupported(feature).at(at),
            None => lexer.unexpected(),
        }
    }

    fn run<T>(&mut self, parse: impl FnOnce(&mut Parser<'a>) -> Parse<T>) -> Result<T> {
        parse(&mut self.parser).map_err(|error| match error {
            ParserError::RecursionLimitExceeded => {
                self.dialect.take_refusal().unwrap_or_else(too_deep)
            }
            ParserError::ParserError(message) | ParserError::TokenizerError(message) => {
                // sqlparser gives the position only as the end of its message.
                let reported = message.rsplit_once(", Column: ");
                let reported = reported.and_then(|(_, offset)| offset.parse().ok());
                let reported = reported.filter(|&offset| self.source.is_char_boundary(offset));
                let offset = reported.unwrap_or(self.position().0);
                self.error_at(Position(offset.max(self.dialect.furthest().0)))
            }
        })
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn parenthesized<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.require_token(&Token::LParen)?;
        let inner = inner(self)?;
        self.require_token(&Token::RParen)?;
        Ok(inner)
    }

    /// A list in parentheses, if one comes next.
    pub fn optional_list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if self.sees_token(&Token::LParen) {
            self.parenthesized(|reader| reader.list(item))
        } else {
            Ok(Vec::new())
        }
    }

    pub fn name(&mut self) -> Result<Name> {
        let ident = self.run(Parser::parse_identifier)?;
        self.converter.name(ident)
    }

    pub fn qualified_name(&mut self) -> Result<QualifiedName> {
        self.dotted_name(keywords::can_name_column)
    }

    pub fn dotted_name(&mut self, allowed: fn(&str) -> bool) -> Result<QualifiedName> {
        let parts = self.run(|parser| parser.dotted_name(allowed))?;
        self.converter.dotted(parts)
    }

    /// A table's name, with the `ONLY` or `*` that would matter if tables had descendants.
    pub fn table_name(&mut self) -> Result<QualifiedName> {
        let only = self.eat("only");
        let name = self.qualified_name()?;
        if !only {
            self.eat_token(&Token::Mul);
        }
        Ok(name)
    }

    pub fn type_name(&mut self) -> Result<TypeName> {
        let data_type = self.run(Parser::parse_data_type)?;
        self.converter.type_name(data_type)
    }

    pub fn expr(&mut self) -> Result<Expr> {
        let expr = self.run(Parser::parse_expr)?;
        self.converter.expr(expr)
    }

    pub fn sort_item(&mut self) -> Result<SortItem> {
        let item = self.run(Parser::parse_order_by_expr)?;
        self.converter.sort_item(item)
    }

    /// A query that only reads.
    pub fn query(&mut self) -> Result<Query> {
        let query = self.run(Parser::parse_query)?;
        self.converter.query(*query)
    }

    /// A query, or an `INSERT`, `UPDATE` or `DELETE`.
    pub fn query_or_change(&mut self) -> Result<Box<Query>> {
        let query = self.run(Parser::parse_query)?;
        if !self.at_end() && !self.sees_token(&Token::RParen) {
            return Err(self.unexpected());
        }
        self.converter.statement(*query).map(Box::new)
    }

    pub fn stored<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<Stored<T>> {
        let start = self.position().0;
        let syntax = parse(self)?;
        let end = self.parser.get_current_token().span.end.column as usize;
        Ok(Stored {
            syntax,
            text: self.source[start..end].to_owned(),
        })
    }

    pub fn string(&mut self) -> Option<String> {
        let Token::EscapedStringLiteral(text) = self.parser.token(0) else {
            return None;
        };
        let text = text.clone();
        self.parser.advance_token();
        Some(text)
    }

    pub fn signed_number(&mut self) -> Option<String> {
        let (sign, digits) = match (self.parser.token(0), self.parser.token(1)) {
            (Token::Number(digits, _), _) => ("", digits),
            (Token::CustomBinaryOperator(sign), Token::Number(digits, _))
                if sign == "-" || sign == "+" =>
            {
                (sign.as_str(), digits)
            }
            _ => return None,
        };
        let number = format!(
            "{}{}",
            sign.trim_start_matches('+'),
            digits.replace('_', "")
        );
        for _ in 0..=sign.len() {
            self.parser.advance_token();
        }
        Some(number)
    }

    /// The value of a setting or an option: a word, a string or a number.
    pub fn scalar(&mut self) -> Result<String> {
        if let Some(text) = self.string().or_else(|| self.signed_number()) {
            return Ok(text);
        }
        if !matches!(self.word(), "true" | "false" | "on")
            && !keywords::can_name_function(self.word())
        {
            return Err(self.unexpected());
        }
        Ok(self.run(Parser::parse_identifier)?.value)
    }

    /// `(name value, ...)` as in `COPY`, `EXPLAIN` and `VACUUM`.
    pub fn utility_options(&mut self) -> Result<Vec<Setting>> {
        self.optional_list(|reader| {
            let name = reader.option_name()?;
            let value = match reader.parser.token(0) {
                Token::Comma | Token::RParen => SettingValue::Absent,
                Token::LParen => SettingValue::Names(reader.optional_list(Self::option_column)?),
                Token::Mul => {
                    reader.parser.advance_token();
                    SettingValue::Star
                }
                _ => SettingValue::Text(reader.scalar()?),
            };
            Ok(Setting { name, value })
        })
    }

    /// `WITH (name = value, ...)`, if it comes next.
    pub fn storage_options(&mut self) -> Result<Vec<Setting>> {
        if !self.sees("with") || self.parser.token(1) != &Token::LParen {
            return Ok(Vec::new());
        }
        self.parser.advance_token();
        self.optional_list(Self::storage_option)
    }

    pub fn storage_option(&mut self) -> Result<Setting> {
        let name = self.option_name()?;
        let value = if self.eat_token(&Token::Eq) {
            SettingValue::Text(self.scalar()?)
        } else {
            SettingValue::Absent
        };
        Ok(Setting { name, value })
    }

    pub fn option_name(&mut self) -> Result<Name> {
        let name = self.dotted_name(|_| true)?;
        Ok(Name {
            text: name.to_string(),
            at: name.at,
        })
    }

    fn option_column(&mut self) -> Result<Name> {
        let at = self.position();
        Ok(Name {
            text: self.scalar()?,
            at,
        })
    }
}
