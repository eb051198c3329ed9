//! The shape of an unprepared statement: its text with parameters in place of literals, so that
//! statements which differ only in their values share one plan.
//!
//! A literal stays in the shape wherever a parameter could mean something else: a position in
//! `ORDER BY`, a type's modifier, `interval '1' day`. Statements that compare expressions with each
//! other, as `GROUP BY` does, have no shape.

use albireo_types::{EcoString, Type, Value};

use super::lexer::{Lexeme, LexemeKind, Lexer};
use super::literal;

/// A longer statement is unlikely to come again, and would crowd the cache.
const MAX_TEXT_BYTES: usize = 8192;
const MAX_LITERALS: usize = 256;
/// One bit of `Scan::fixed` for each level.
const MAX_NESTING: u32 = u64::BITS - 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Literal {
    Value(Value),
    /// A quoted string, to be read as the type that is inferred for its parameter.
    Text(EcoString),
}

/// Reused from statement to statement, so that reading one allocates only for long strings.
#[derive(Debug, Default)]
pub struct Fingerprint {
    shape: String,
    types: Vec<Option<Type>>,
    literals: Vec<Literal>,
}

/// What a token says about the one after it.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    /// An operand starts here.
    Operand,
    /// An item of a list starts here.
    Item,
    /// A function's first argument. A string there is often a field or a relation, best known early.
    Argument,
    /// A parenthesis here opens a type's modifiers.
    Modifiers,
    /// A parenthesis here opens a call.
    Call,
    Other,
}

struct Scan {
    next: Next,
    depth: u32,
    /// A bit for each level of parentheses at which literals stay.
    fixed: u64,
    /// The level of the outermost `ORDER BY` that is open.
    ordering: Option<u32>,
}

impl Fingerprint {
    /// False unless the text is one short `SELECT`, `INSERT`, `UPDATE` or `DELETE` that has a shape.
    pub fn read(&mut self, text: &str) -> bool {
        self.shape.clear();
        self.types.clear();
        self.literals.clear();
        text.len() <= MAX_TEXT_BYTES && self.scan(text).is_some()
    }

    /// Valid SQL if the text was.
    pub fn shape(&self) -> &str {
        &self.shape
    }

    /// The type of each parameter. `None` stands for a quoted string, whose type is inferred.
    pub fn types(&self) -> &[Option<Type>] {
        &self.types
    }

    pub fn literals(&self) -> &[Literal] {
        &self.literals
    }

    fn scan(&mut self, text: &str) -> Option<()> {
        let mut lexer = Lexer::new(text, 0);
        let first = lexer.read().ok()??;
        if !first.is_any(&["select", "insert", "update", "delete"]) {
            return None;
        }
        let mut scan = Scan {
            next: Next::Operand,
            depth: 0,
            fixed: 0,
            ordering: None,
        };
        let (mut copied, mut end) = (first.start, first.end());
        while let Some(lexeme) = lexer.read().ok()? {
            if lexeme.text == ";" {
                lexer.read().ok()?.is_none().then_some(())?;
                break;
            }
            if let Some((literal, ty)) = scan.literal(lexeme, &mut lexer) {
                self.shape.push_str(&text[copied..lexeme.start]);
                self.push_parameter(literal, ty)?;
                copied = lexer.offset();
                scan.next = Next::Other;
            } else {
                scan.pass(lexeme)?;
            }
            end = lexer.offset();
        }
        self.shape.push_str(&text[copied..end]);
        Some(())
    }

    fn push_parameter(&mut self, literal: Literal, ty: Option<Type>) -> Option<()> {
        self.literals.push(literal);
        self.types.push(ty);
        // The spaces keep it apart from a word that touched the literal, as in `limit'5'offset`.
        self.shape.push_str(" $");
        self.shape
            .push_str(itoa::Buffer::new().format(self.literals.len()));
        self.shape.push(' ');
        (self.literals.len() <= MAX_LITERALS).then_some(())
    }
}

impl Scan {
    /// Consumes a literal that starts with this lexeme, if a parameter can stand for it.
    fn literal(&self, lexeme: Lexeme, lexer: &mut Lexer) -> Option<(Literal, Option<Type>)> {
        let negative = lexeme.text == "-";
        let is_literal = negative || matches!(lexeme.kind, LexemeKind::Number | LexemeKind::String);
        if !is_literal
            || self.fixed != 0
            || !matches!(self.next, Next::Operand | Next::Item | Next::Argument)
        {
            return None;
        }
        let mut ahead = lexer.clone();
        let lexeme = if negative {
            ahead.read().ok()??
        } else {
            lexeme
        };
        // A cast binds tighter than a sign, and may read a string by the type's modifier.
        let after = ahead.peek();
        if after.is_some_and(|after| after.is_any(&["::", "[", ".", "uescape"])) {
            return None;
        }
        let found = match lexeme.kind {
            LexemeKind::String if !negative && self.next != Next::Argument => (
                Literal::Text(literal::quoted(lexeme).ok()?.as_ref().into()),
                None,
            ),
            LexemeKind::Number => {
                let (value, ty) = literal::number(lexeme.text, negative).ok()?;
                // A further sign, as in `-(2147483648)`, would change these literals' types.
                if ty != Type::INT4 || value == Value::Int(i32::MIN.into()) {
                    let (_, opposite) = literal::number(lexeme.text, !negative).ok()?;
                    (opposite == ty).then_some(())?;
                }
                (Literal::Value(value), Some(ty))
            }
            _ => return None,
        };
        *lexer = ahead;
        Some(found)
    }

    /// Takes note of a lexeme that stays in the shape. `None` if the statement can have no shape.
    fn pass(&mut self, lexeme: Lexeme) -> Option<()> {
        self.next = match (lexeme.kind, lexeme.text) {
            (LexemeKind::Parameter, _) => return None,
            (LexemeKind::Word, word) => self.pass_word(word)?,
            (LexemeKind::QuotedName, _) => Next::Modifiers,
            (LexemeKind::Operator, _) => Next::Operand,
            (_, ",") => Next::Item,
            // A sort key that repeats a result column is that column, which matters if it is volatile.
            (LexemeKind::Number | LexemeKind::String, _)
                if self
                    .ordering
                    .is_some_and(|level| level != self.depth || self.next != Next::Item) =>
            {
                return None;
            }
            (_, "(" | "[") => {
                self.depth += 1;
                (self.depth <= MAX_NESTING).then_some(())?;
                self.fixed |= u64::from(self.next == Next::Modifiers) << self.depth;
                if self.next == Next::Call {
                    Next::Argument
                } else {
                    Next::Operand
                }
            }
            (_, ")" | "]") => {
                self.end_clause();
                self.depth = self.depth.checked_sub(1)?;
                Next::Other
            }
            _ => Next::Other,
        };
        Some(())
    }

    fn end_clause(&mut self) {
        self.fixed &= !(1 << self.depth);
        self.ordering.take_if(|level| *level == self.depth);
    }

    fn pass_word(&mut self, word: &str) -> Option<Next> {
        let mut buffer = [0; 20];
        let Some(lower) = buffer.get_mut(..word.len()) else {
            return Some(Next::Call);
        };
        lower.copy_from_slice(word.as_bytes());
        lower.make_ascii_lowercase();
        Some(match &*lower {
            b"group" | b"over" | b"window" | b"distinct" => return None,
            b"order" => {
                self.fixed |= 1 << self.depth;
                self.ordering.get_or_insert(self.depth);
                Next::Other
            }
            b"by" => Next::Item,
            b"limit" | b"offset" | b"fetch" => {
                self.end_clause();
                Next::Operand
            }
            b"select" | b"where" | b"and" | b"or" | b"not" | b"in" | b"between" | b"like"
            | b"ilike" | b"when" | b"then" | b"else" | b"values" | b"on" => Next::Operand,
            b"numeric" | b"decimal" | b"dec" | b"float" | b"varchar" | b"char" | b"character"
            | b"nchar" | b"bpchar" | b"varying" | b"timestamp" | b"timestamptz" | b"interval"
            | b"second" | b"current_timestamp" | b"localtimestamp" | b"operator" => Next::Modifiers,
            _ => Next::Call,
        })
    }
}
