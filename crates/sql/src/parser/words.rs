//! Reading sqlparser's tokens by their spelling, since most keywords are hidden from it.

use sqlparser::ast::Ident;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::tokens::position;
use crate::position::Position;

pub(super) type Parse<T> = Result<T, ParserError>;

pub(super) trait Words {
    /// The unquoted word `ahead` tokens from here, or "".
    fn word(&self, ahead: usize) -> &str;
    fn token(&self, ahead: usize) -> &Token;
    fn position(&self) -> Position;
    /// Whether these space-separated words come next.
    fn sees(&self, phrase: &str) -> bool;
    fn eat(&mut self, phrase: &str) -> bool;
    fn require(&mut self, phrase: &str) -> Parse<()>;
    /// Names with dots between them. The first, unless quoted, must be one that `allowed` accepts.
    fn dotted_name(&mut self, allowed: fn(&str) -> bool) -> Parse<Vec<Ident>>;
    fn unexpected<T>(&self) -> Parse<T>;
}

impl Words for Parser<'_> {
    fn word(&self, ahead: usize) -> &str {
        match self.token(ahead) {
            Token::Word(word) if word.quote_style.is_none() => &word.value,
            _ => "",
        }
    }

    fn token(&self, ahead: usize) -> &Token {
        &self.token_at(self.index() + ahead).token
    }

    fn position(&self) -> Position {
        position(self.peek_token_ref().span)
    }

    fn sees(&self, phrase: &str) -> bool {
        let mut words = phrase.split(' ').enumerate();
        words.all(|(ahead, word)| self.word(ahead) == word)
    }

    fn eat(&mut self, phrase: &str) -> bool {
        let found = self.sees(phrase);
        if found {
            phrase.split(' ').for_each(|_| self.advance_token());
        }
        found
    }

    fn require(&mut self, phrase: &str) -> Parse<()> {
        if phrase.split(' ').all(|word| self.eat(word)) {
            Ok(())
        } else {
            self.unexpected()
        }
    }

    fn dotted_name(&mut self, allowed: fn(&str) -> bool) -> Parse<Vec<Ident>> {
        if !allowed(self.word(0)) {
            return self.unexpected();
        }
        let mut parts = vec![self.parse_identifier()?];
        while self.token(0) == &Token::Period && self.token(1) != &Token::Mul {
            self.advance_token();
            parts.push(self.parse_identifier()?);
        }
        Ok(parts)
    }

    fn unexpected<T>(&self) -> Parse<T> {
        let location = self.peek_token_ref().span.start;
        Err(ParserError::ParserError(location.to_string()))
    }
}
