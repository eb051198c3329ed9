//! From sqlparser's tree, which covers many dialects, to ours.
//!
//! Every struct is taken apart field by field, so that a new release of sqlparser cannot add a clause
//! that passes unseen. What only other dialects have is a syntax error, and what PostgreSQL has and we
//! lack is `0A000`.

mod call;
mod expr;
mod from;
mod modify;
mod query;

use albireo_types::{Error, Result};
use sqlparser::ast;

use super::keywords;
use super::lexer::Lexer;
use super::syntax::{Name, QualifiedName, TypeName};
use super::tokens::{Outline, position};
use super::type_name::{ARRAY_MARK, interval_fields};
use crate::limits::{MAX_DEPTH, too_deep};
use crate::position::{Position, bail};

pub(super) struct Converter<'a> {
    source: &'a str,
    outline: &'a Outline,
    depth: usize,
    /// The last position seen, for errors about nodes that have none.
    latest: Position,
}

impl<'a> Converter<'a> {
    pub fn new(source: &'a str, outline: &'a Outline) -> Self {
        let latest = Position(outline.starts.first().copied().unwrap_or(0));
        Self {
            source,
            outline,
            depth: 0,
            latest,
        }
    }

    fn nested<T>(
        &mut self,
        levels: usize,
        convert: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.depth + levels > MAX_DEPTH {
            return Err(too_deep());
        }
        self.depth += levels;
        let result = convert(self);
        self.depth -= levels;
        result
    }

    fn each<From, To>(
        &mut self,
        items: impl IntoIterator<Item = From>,
        mut convert: impl FnMut(&mut Self, From) -> Result<To>,
    ) -> Result<Vec<To>> {
        items.into_iter().map(|item| convert(self, item)).collect()
    }

    fn syntax_error(&self, at: Position) -> Error {
        Lexer::new(self.source, at.0).unexpected()
    }

    /// A syntax error just after what was converted last.
    fn foreign_syntax(&self) -> Error {
        self.syntax_error(self.token_near(self.latest, 1))
    }

    fn refuse_if(&self, foreign: bool) -> Result<()> {
        if foreign {
            Err(self.foreign_syntax())
        } else {
            Ok(())
        }
    }

    /// The token that is `steps` after the one at `at`, not counting opening parentheses.
    pub fn token_near(&self, at: Position, steps: isize) -> Position {
        let starts = &self.outline.starts;
        let index = starts.partition_point(|&start| start < at.0);
        let near = starts.get(index.saturating_add_signed(steps));
        near.map_or(at, |&start| Position(start))
    }

    fn mark(&mut self, span: sqlparser::tokenizer::Span) -> Position {
        self.latest = position(span);
        self.latest
    }

    /// The name of a column, a table or an alias.
    pub fn name(&mut self, ident: ast::Ident) -> Result<Name> {
        let at = self.mark(ident.span);
        if ident.quote_style.is_none() && !keywords::can_name_column(&ident.value) {
            return Err(self.syntax_error(at));
        }
        Ok(Name {
            text: ident.value,
            at,
        })
    }

    fn idents(&self, name: ast::ObjectName) -> Result<Vec<ast::Ident>> {
        let parts = name.0.into_iter().map(|part| match part {
            ast::ObjectNamePart::Identifier(ident) => Ok(ident),
            ast::ObjectNamePart::Function(_) => Err(self.foreign_syntax()),
        });
        parts.collect()
    }

    pub fn dotted(&mut self, parts: Vec<ast::Ident>) -> Result<QualifiedName> {
        let at = parts
            .first()
            .map_or(self.latest, |first| position(first.span));
        if let Some(last) = parts.last() {
            self.mark(last.span);
        }
        let parts = parts.into_iter().map(|part| part.value).collect();
        QualifiedName::from_parts(parts, at).ok_or_else(|| self.foreign_syntax())
    }

    fn qualified_name(&mut self, name: ast::ObjectName) -> Result<QualifiedName> {
        let parts = self.idents(name)?;
        self.dotted(parts)
    }

    fn relation_name(&mut self, name: ast::ObjectName) -> Result<QualifiedName> {
        let parts = self.idents(name)?;
        if let Some(first) = parts.first() {
            self.name(first.clone())?;
        }
        self.dotted(parts)
    }

    fn simple_name(&mut self, name: ast::ObjectName) -> Result<Name> {
        let mut parts = self.idents(name)?.into_iter();
        let first = parts.next().ok_or_else(|| self.foreign_syntax())?;
        let name = self.name(first)?;
        self.refuse_if(parts.next().is_some())?;
        Ok(name)
    }

    pub fn type_name(&mut self, data_type: ast::DataType) -> Result<TypeName> {
        let ast::DataType::Custom(name, written) = data_type else {
            return Err(self.foreign_syntax());
        };
        let name = self.qualified_name(name)?;
        let (mut modifiers, mut fields, mut array) = (Vec::new(), Vec::new(), false);
        for modifier in written {
            match modifier {
                ast::TypeModifier::Number(digits, _) => {
                    modifiers.push(digits.parse().map_err(|_| self.foreign_syntax())?);
                }
                ast::TypeModifier::Identifier(word) if word.value == ARRAY_MARK => array = true,
                ast::TypeModifier::Identifier(word) => fields.push(word.value),
                ast::TypeModifier::String(_) => return Err(self.foreign_syntax()),
            }
        }
        if name.name == "float8" && !modifiers.is_empty() {
            bail!(
                INVALID_PARAMETER_VALUE,
                name.at,
                "precision for type float must be between 1 and 53 bits"
            );
        }
        let interval_fields = match fields.as_slice() {
            [first, last] => interval_fields(first, last),
            _ => None,
        };
        Ok(TypeName {
            name,
            modifiers,
            interval_fields,
            array,
        })
    }
}
