//! PostgreSQL's type names. Each becomes a `DataType::Custom` under its `pg_type` name, with an
//! interval's fields and a final `[]` among the modifiers.

use albireo_types::{IntervalField, IntervalFields};
use sqlparser::ast::{DataType, Ident, ObjectName, TypeModifier};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::keywords;
use super::words::{Parse, Words};

pub(super) const ARRAY_MARK: &str = "[]";

/// SQL's spellings, longest first, with the name in `pg_type` and whether modifiers may follow.
const SPELLINGS: &[(&str, &str, bool)] = &[
    ("smallint", "int2", false),
    ("int", "int4", false),
    ("integer", "int4", false),
    ("bigint", "int8", false),
    ("real", "float4", false),
    ("double precision", "float8", false),
    ("float", "float8", true),
    ("boolean", "bool", false),
    ("json", "json", false),
    ("numeric", "numeric", true),
    ("decimal", "numeric", true),
    ("dec", "numeric", true),
    ("varchar", "varchar", true),
    ("character varying", "varchar", true),
    ("char varying", "varchar", true),
    ("nchar varying", "varchar", true),
    ("national character varying", "varchar", true),
    ("national char varying", "varchar", true),
    ("character", "bpchar", true),
    ("char", "bpchar", true),
    ("nchar", "bpchar", true),
    ("national character", "bpchar", true),
    ("national char", "bpchar", true),
    ("bit varying", "varbit", true),
    ("bit", "bit", true),
    ("timestamp", "timestamp", true),
    ("time", "time", true),
    ("interval", "interval", true),
];

/// As in a cast or a column's definition.
pub(super) fn parse(parser: &mut Parser) -> Parse<DataType> {
    let (name, mut modifiers) = match parse_spelled(parser)? {
        Some((name, mut modifiers)) => {
            if modifiers.is_empty() && name.value == "bpchar" {
                modifiers.push(TypeModifier::Number("1".to_owned(), false));
            } else if modifiers.is_empty() && name.value == "interval" {
                modifiers = parse_interval_fields(parser)?;
            }
            (vec![name], modifiers)
        }
        None => (
            parser.dotted_name(keywords::can_name_type)?,
            parse_modifiers(parser)?,
        ),
    };
    let mut array = parser.eat("array");
    while parser.consume_token(&Token::LBracket) {
        // PostgreSQL, too, gives no meaning to the number of dimensions or their sizes.
        if matches!(parser.token(0), Token::Number(..)) {
            parser.advance_token();
        }
        parser.expect_token(&Token::RBracket)?;
        array = true;
    }
    if array {
        modifiers.push(TypeModifier::Identifier(Ident::new(ARRAY_MARK)));
    }
    Ok(DataType::Custom(ObjectName::from(name), modifiers))
}

/// One of SQL's own spellings, if it comes next.
pub(super) fn parse_spelled(parser: &mut Parser) -> Parse<Option<(Ident, Vec<TypeModifier>)>> {
    let (first, span) = (parser.word(0), parser.peek_token_ref().span);
    let found = SPELLINGS
        .iter()
        .find(|(spelling, ..)| spelling.starts_with(first) && parser.sees(spelling));
    let Some(&(spelling, mut name, takes_modifiers)) = found else {
        return Ok(None);
    };
    parser.eat(spelling);
    let mut modifiers = Vec::new();
    if takes_modifiers {
        modifiers = parse_modifiers(parser)?;
    }
    match (spelling, modifiers.as_slice()) {
        ("timestamp", _) if parser.eat("with time zone") => name = "timestamptz",
        ("time", _) if parser.eat("with time zone") => name = "timetz",
        ("timestamp" | "time", _) => _ = parser.eat("without time zone"),
        // Any other precision stays, to be refused with the other bad modifiers.
        ("float", [TypeModifier::Number(bits, _)]) => match bits.parse() {
            Ok(1..=24) => (name, modifiers) = ("float4", Vec::new()),
            Ok(25..=53) => modifiers.clear(),
            _ => {}
        },
        _ => {}
    }
    Ok(Some((Ident::with_span(span, name), modifiers)))
}

fn parse_modifiers(parser: &mut Parser) -> Parse<Vec<TypeModifier>> {
    if !parser.consume_token(&Token::LParen) {
        return Ok(Vec::new());
    }
    let modifiers = parser.parse_comma_separated(|parser| {
        let negative = parser.consume_token(&Token::CustomBinaryOperator("-".to_owned()));
        let Token::Number(digits, _) = parser.token(0) else {
            return parser.unexpected();
        };
        let number = format!("{}{digits}", if negative { "-" } else { "" });
        if number.parse::<i32>().is_err() {
            return parser.unexpected();
        }
        parser.advance_token();
        Ok(TypeModifier::Number(number, false))
    })?;
    parser.expect_token(&Token::RParen)?;
    Ok(modifiers)
}

/// `DAY TO SECOND(3)` and the like: nothing, or the first field, the last, and any precision.
pub(super) fn parse_interval_fields(parser: &mut Parser) -> Parse<Vec<TypeModifier>> {
    let first = parser.word(0).to_owned();
    if interval_fields(&first, &first).is_none() {
        return Ok(Vec::new());
    }
    parser.advance_token();
    let mut last = first.clone();
    if parser.eat("to") {
        last = parser.word(0).to_owned();
        if last == first || interval_fields(&first, &last).is_none() {
            return parser.unexpected();
        }
        parser.advance_token();
    }
    let precision = if last == "second" {
        parse_modifiers(parser)?
    } else {
        Vec::new()
    };
    let fields = [first, last].map(Ident::new);
    Ok(fields
        .map(TypeModifier::Identifier)
        .into_iter()
        .chain(precision)
        .collect())
}

/// The SQL standard's `INTERVAL '90' DAY (3)`, which PostgreSQL lacks: the most digits that the literal
/// may have. It does not change the value.
pub(super) fn parse_leading_precision(parser: &mut Parser, digits: usize) -> Parse<()> {
    if !parser.consume_token(&Token::LParen) {
        return Ok(());
    }
    match parser.token(0) {
        Token::Number(most, _) if most.parse().is_ok_and(|most: usize| digits <= most) => {}
        _ => return parser.unexpected(),
    }
    parser.advance_token();
    parser.expect_token(&Token::RParen).map(drop)
}

pub(super) fn interval_fields(first: &str, last: &str) -> Option<IntervalFields> {
    let field = |word| match word {
        "year" => Some(IntervalField::Year),
        "month" => Some(IntervalField::Month),
        "day" => Some(IntervalField::Day),
        "hour" => Some(IntervalField::Hour),
        "minute" => Some(IntervalField::Minute),
        "second" => Some(IntervalField::Second),
        _ => None,
    };
    IntervalFields::new(field(first)?, field(last)?)
}
