//! Our sqlparser dialect: PostgreSQL's precedence, aliases and type names, and the operands that
//! sqlparser lacks or misreads.
//!
//! An operand that starts with a keyword or a sign comes out as `Expr::Prefixed` with that first token,
//! which keeps its position and tells `convert` what it is.

use std::cell::Cell;

use albireo_types::Error;
use sqlparser::ast::helpers::attached_token::AttachedToken;
use sqlparser::ast::{
    CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList,
    FunctionArguments, Ident, ObjectName, Value,
};
use sqlparser::dialect::{Dialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::tokens::Outline;
use super::words::{Parse, Words};
use super::{keywords, type_name};
use crate::position::{Locate, Position};

const OR: u8 = 10;
const AND: u8 = 20;
const NOT: u8 = 30;
const IS: u8 = 40;
const COMPARISON: u8 = 50;
const LIKE: u8 = 60;
const OTHER: u8 = 70;
const SUM: u8 = 80;
const PRODUCT: u8 = 90;
const POWER: u8 = 100;
const AT_TIME_ZONE: u8 = 110;
const COLLATE: u8 = 120;
const SIGN: u8 = 130;
const CAST: u8 = 140;

/// Keywords that are calls without parentheses.
pub(super) const VALUE_FUNCTIONS: &[&str] = &[
    "current_catalog",
    "current_date",
    "current_role",
    "current_schema",
    "current_time",
    "current_timestamp",
    "current_user",
    "localtime",
    "localtimestamp",
    "session_user",
    "system_user",
    "user",
];

/// Serves one statement.
pub(super) struct Postgres {
    pub outline: Outline,
    /// How far parsing ever got. sqlparser backtracks, and reports the failure of its last attempt.
    furthest: Cell<usize>,
    /// How many more operands may be read, so that backtracking cannot take more than linear time.
    fuel: Cell<usize>,
    refusal: Cell<Option<Error>>,
}

impl std::fmt::Debug for Postgres {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Postgres")
    }
}

pub(super) fn symbol_precedence(symbol: &str) -> u8 {
    match symbol {
        "<" | ">" | "=" | "<=" | ">=" | "<>" => COMPARISON,
        "+" | "-" => SUM,
        "*" | "/" | "%" => PRODUCT,
        "^" => POWER,
        _ => OTHER,
    }
}

pub(super) fn is_comparison(symbol: &str) -> bool {
    symbol_precedence(symbol) == COMPARISON
}

impl Dialect for Postgres {
    // The tokens come from our own lexer, so these two are never asked.
    fn is_identifier_start(&self, _: char) -> bool {
        false
    }

    fn is_identifier_part(&self, _: char) -> bool {
        false
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Parse<Expr>> {
        Some(self.operand(parser))
    }

    fn parse_data_type(&self, parser: &mut Parser) -> Option<Parse<DataType>> {
        Some(type_name::parse(parser))
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Parse<u8>> {
        self.reached(parser);
        let word_precedence = |ahead| match parser.word(ahead) {
            "between" | "in" | "like" | "ilike" | "overlaps" => LIKE,
            "similar" if parser.word(ahead + 1) == "to" => LIKE,
            _ => 0,
        };
        Some(Ok(match parser.token(0) {
            Token::CustomBinaryOperator(symbol) => symbol_precedence(symbol),
            Token::Eq => COMPARISON,
            Token::Mul => PRODUCT,
            Token::DoubleColon => CAST,
            _ => match parser.word(0) {
                "or" => OR,
                "and" => AND,
                "is" | "notnull" => IS,
                "collate" => COLLATE,
                "at" if parser.sees("at time zone") => AT_TIME_ZONE,
                "not" => word_precedence(1),
                _ => word_precedence(0),
            },
        }))
    }

    /// Only for the operands of `BETWEEN`, `LIKE` and subscripts; the rest go by the function above.
    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            Precedence::Between | Precedence::Like => LIKE,
            _ => 0,
        }
    }

    fn is_select_item_alias(&self, explicit: bool, _: &Keyword, parser: &mut Parser) -> bool {
        explicit || keywords::is_bare_label(current_word(parser))
    }

    fn is_table_factor(&self, _: &Keyword, parser: &mut Parser) -> bool {
        let word = current_word(parser);
        keywords::can_name_function(word) || VALUE_FUNCTIONS.contains(&word)
    }

    fn is_table_factor_alias(&self, explicit: bool, word: &Keyword, parser: &mut Parser) -> bool {
        let starts_assignments = *word == Keyword::SET
            && !explicit
            && matches!(parser.token(0), Token::LParen | Token::Word(_))
            && keywords::can_name_column(parser.word(0));
        !starts_assignments && keywords::can_name_column(current_word(parser))
    }

    fn supports_string_literal_column_alias(&self, _: bool) -> bool {
        false
    }

    fn supports_left_associative_joins_without_parens(&self) -> bool {
        false
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }

    fn supports_cte_materialization(&self) -> bool {
        true
    }

    fn supports_empty_projections(&self) -> bool {
        true
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_insert_table_alias(&self) -> bool {
        true
    }

    fn supports_notnull_operator(&self) -> bool {
        true
    }

    fn supports_order_by_using_operator(&self) -> bool {
        true
    }

    fn supports_table_inheritance_markers(&self) -> bool {
        true
    }
}

impl Postgres {
    pub fn new(outline: Outline) -> Self {
        Self {
            fuel: Cell::new(100_000 + 8 * outline.starts.len()),
            outline,
            furthest: Cell::new(0),
            refusal: Cell::new(None),
        }
    }

    pub fn furthest(&self) -> Position {
        Position(self.furthest.get())
    }

    /// The real cause of a `RecursionLimitExceeded`, if it has another.
    pub fn take_refusal(&self) -> Option<Error> {
        self.refusal.take()
    }

    fn reached(&self, parser: &Parser) {
        self.furthest
            .set(self.furthest.get().max(parser.position().0));
    }

    /// sqlparser backtracks from every error but one, so that one carries ours out.
    fn refuse<T>(&self, what: &str, parser: &Parser) -> Parse<T> {
        self.refusal
            .set(Some(Error::unsupported(what).at(parser.position())));
        Err(ParserError::RecursionLimitExceeded)
    }

    fn operand(&self, parser: &mut Parser) -> Parse<Expr> {
        self.reached(parser);
        let fuel = self.fuel.get().checked_sub(1);
        self.fuel
            .set(fuel.ok_or(ParserError::RecursionLimitExceeded)?);
        match parser.token(0) {
            Token::Word(_) => self.word_operand(parser),
            Token::Number(..) | Token::EscapedStringLiteral(_) | Token::Placeholder(_) => {
                parser.parse_value().map(Expr::Value)
            }
            Token::LParen => {
                let start = Ident::with_span(parser.peek_token_ref().span, "(");
                self.parenthesized(parser)
                    .map(|inner| prefixed(start, inner))
            }
            Token::LBracket => prefix_form(parser, |parser| parser.parse_array_expr(false)),
            Token::CustomBinaryOperator(symbol) => match symbol_precedence(symbol) {
                SUM => prefix_form(parser, |parser| parser.parse_subexpr(SIGN)),
                OTHER => prefix_form(parser, |parser| parser.parse_subexpr(OTHER)),
                _ => parser.unexpected(),
            },
            _ => parser.unexpected(),
        }
    }

    /// A `Subquery`, or a `Tuple` of any length.
    fn parenthesized(&self, parser: &mut Parser) -> Parse<Expr> {
        let holds_query = self.outline.queries.contains(&parser.position().0)
            || matches!(parser.word(1), "select" | "with");
        parser.expect_token(&Token::LParen)?;
        let inner = if holds_query {
            Expr::Subquery(parser.parse_query()?)
        } else {
            Expr::Tuple(parser.parse_comma_separated0(Parser::parse_expr, Token::RParen)?)
        };
        parser.expect_token(&Token::RParen)?;
        Ok(inner)
    }

    fn word_operand(&self, parser: &mut Parser) -> Parse<Expr> {
        let called = parser.token(1) == &Token::LParen;
        let previous = current_word(parser);
        match parser.word(0) {
            "null" | "true" | "false" => parser.parse_value().map(Expr::Value),
            "not" => prefix_form(parser, |parser| parser.parse_subexpr(NOT)),
            "case" => prefix_form(parser, Parser::parse_case_expr),
            "cast" => prefix_form(parser, |parser| parser.parse_cast_expr(CastKind::Cast)),
            "array" if parser.token(1) == &Token::LBracket => prefix_form(parser, |parser| {
                parser.advance_token();
                parser.parse_array_expr(true)
            }),
            "array" | "exists" | "row" | "any" | "some" | "all" if called => {
                prefix_form(parser, |parser| self.parenthesized(parser))
            }
            "grouping" if parser.word(1) == "sets" => prefix_form(parser, |parser| {
                parser.advance_token();
                self.parenthesized(parser)
            }),
            "symmetric" | "asymmetric" if previous == "between" => {
                prefix_form(parser, |parser| parser.parse_subexpr(LIKE))
            }
            "distinct" if previous == "by" => prefix_form(parser, Parser::parse_expr),
            "trim" if called => prefix_form(parser, Parser::parse_trim_expr),
            "extract" if called => special_call(parser, extract_arguments),
            "position" if called => special_call(parser, position_arguments),
            "substring" if called => special_call(parser, substring_arguments),
            "overlay" if called => special_call(parser, overlay_arguments),
            "variadic" => self.refuse("VARIADIC", parser),
            "collation" if parser.word(1) == "for" => self.refuse("COLLATION FOR", parser),
            "current" if parser.word(1) == "of" => self.refuse("WHERE CURRENT OF", parser),
            "treat" if called => self.refuse("TREAT", parser),
            word if called && !keywords::can_name_type(word) && is_markup_function(word) => {
                self.refuse(&word.to_uppercase(), parser)
            }
            word if word == "default" || VALUE_FUNCTIONS.contains(&word) => {
                let name = parser.parse_identifier()?;
                if called && (name.value.contains("time") || name.value == "current_schema") {
                    return parser.parse_function(ObjectName::from(name));
                }
                Ok(Expr::Identifier(name))
            }
            _ => match parser.maybe_parse(spelled_literal)?.flatten() {
                Some(literal) => Ok(literal),
                None => named_operand(parser, called),
            },
        }
    }
}

/// The unquoted word that was read last, or "".
fn current_word<'a>(parser: &'a Parser) -> &'a str {
    match &parser.get_current_token().token {
        Token::Word(word) if word.quote_style.is_none() => &word.value,
        _ => "",
    }
}

fn is_markup_function(word: &str) -> bool {
    word.starts_with("xml") || word.starts_with("json")
}

fn prefixed(prefix: Ident, value: Expr) -> Expr {
    Expr::Prefixed {
        prefix,
        value: Box::new(value),
    }
}

fn prefix_form<'a>(
    parser: &mut Parser<'a>,
    rest: impl FnOnce(&mut Parser<'a>) -> Parse<Expr>,
) -> Parse<Expr> {
    let first = parser.next_token();
    let prefix = Ident::with_span(first.span, first.token.to_string());
    rest(parser).map(|value| prefixed(prefix, value))
}

/// A column, a call, `table.*` or `type 'text'`.
fn named_operand(parser: &mut Parser, called: bool) -> Parse<Expr> {
    let parts = parser.dotted_name(if called {
        keywords::can_name_function
    } else {
        keywords::can_name_column
    })?;
    match parser.token(0) {
        Token::LParen => parser.parse_function(ObjectName::from(parts)),
        Token::EscapedStringLiteral(_) => {
            let text = Expr::Value(parser.parse_value()?);
            Ok(cast(
                text,
                DataType::Custom(ObjectName::from(parts), Vec::new()),
            ))
        }
        Token::Period => {
            parser.advance_token();
            let star = AttachedToken(parser.next_token());
            Ok(Expr::QualifiedWildcard(ObjectName::from(parts), star))
        }
        _ => Ok(Expr::CompoundIdentifier(parts)),
    }
}

/// `timestamp with time zone '...'`, `interval '1' day` and the like.
fn spelled_literal(parser: &mut Parser) -> Parse<Option<Expr>> {
    let Some((name, mut modifiers)) = type_name::parse_spelled(parser)? else {
        return Ok(None);
    };
    let Token::EscapedStringLiteral(literal) = parser.token(0) else {
        return parser.unexpected();
    };
    let digits = literal.bytes().filter(u8::is_ascii_digit).count();
    let text = Expr::Value(parser.parse_value()?);
    if name.value == "interval" && modifiers.is_empty() {
        modifiers = type_name::parse_interval_fields(parser)?;
        if matches!(modifiers.as_slice(), [first, last] if first == last) {
            type_name::parse_leading_precision(parser, digits)?;
        }
    }
    Ok(Some(cast(
        text,
        DataType::Custom(ObjectName::from(name), modifiers),
    )))
}

fn cast(text: Expr, data_type: DataType) -> Expr {
    Expr::Cast {
        kind: CastKind::Cast,
        expr: Box::new(text),
        data_type,
        format: None,
    }
}

/// A function whose arguments have keywords between them, as a plain call.
fn special_call(
    parser: &mut Parser,
    arguments: fn(&mut Parser) -> Parse<Vec<Expr>>,
) -> Parse<Expr> {
    let name = parser.parse_identifier()?;
    parser.expect_token(&Token::LParen)?;
    let arguments = arguments(parser)?.into_iter().map(FunctionArgExpr::Expr);
    parser.expect_token(&Token::RParen)?;
    Ok(Expr::Function(Function {
        name: ObjectName::from(name),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args: arguments.map(FunctionArg::Unnamed).collect(),
            clauses: Vec::new(),
        }),
        within_group: Vec::new(),
        filter: None,
        null_treatment: None,
        over: None,
    }))
}

fn extract_arguments(parser: &mut Parser) -> Parse<Vec<Expr>> {
    let field = match parser.token(0) {
        Token::Word(word) => word.value.clone(),
        Token::EscapedStringLiteral(text) => text.clone(),
        _ => return parser.unexpected(),
    };
    let field = Value::EscapedStringLiteral(field).with_span(parser.next_token().span);
    parser.require("from")?;
    Ok(vec![Expr::Value(field), parser.parse_expr()?])
}

fn position_arguments(parser: &mut Parser) -> Parse<Vec<Expr>> {
    let needle = parser.parse_subexpr(LIKE)?;
    parser.require("in")?;
    Ok(vec![parser.parse_expr()?, needle])
}

fn substring_arguments(parser: &mut Parser) -> Parse<Vec<Expr>> {
    let mut arguments = parser.parse_comma_separated(Parser::parse_expr)?;
    if arguments.len() > 1 {
        return Ok(arguments);
    }
    if parser.eat("similar") {
        arguments.push(parser.parse_expr()?);
        parser.require("escape")?;
        arguments.push(parser.parse_expr()?);
        return Ok(arguments);
    }
    let span = parser.peek_token_ref().span;
    let mut after = |word| parser.eat(word).then(|| parser.parse_expr()).transpose();
    let (start, length) = match (after("from")?, after("for")?) {
        (None, Some(length)) => match after("from")? {
            Some(start) => (Some(start), Some(length)),
            None => {
                let one = Value::Number("1".to_owned(), false).with_span(span);
                let integer = ObjectName::from(Ident::with_span(span, "int4"));
                let length = cast(length, DataType::Custom(integer, Vec::new()));
                (Some(Expr::Value(one)), Some(length))
            }
        },
        in_order => in_order,
    };
    arguments.extend(start.into_iter().chain(length));
    Ok(arguments)
}

fn overlay_arguments(parser: &mut Parser) -> Parse<Vec<Expr>> {
    let mut arguments = parser.parse_comma_separated(Parser::parse_expr)?;
    if arguments.len() == 1 && parser.eat("placing") {
        arguments.push(parser.parse_expr()?);
        parser.require("from")?;
        arguments.push(parser.parse_expr()?);
        if parser.eat("for") {
            arguments.push(parser.parse_expr()?);
        }
    }
    Ok(arguments)
}
