//! Turns one statement's lexemes into the tokens that sqlparser reads.
//!
//! This pass refuses nesting that would overflow the stack later, and prepares what sqlparser's grammar
//! lacks. A locking clause or a frame's `EXCLUDE` is set aside in the `Outline`, under the position of a
//! name that sqlparser carries through to its tree in the clause's place.

use albireo_expr::FrameExclusion;
use albireo_types::{Error, Result};
use hashbrown::{HashMap, HashSet};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Word};

use super::lexer::{Lexeme, LexemeKind, Lexer};
use super::syntax::{Locking, Name};
use super::{keywords, literal};
use crate::limits::{
    MAX_CHAIN, MAX_DEPTH, MAX_PARENTHESES, MAX_SET_OPERATIONS, MAX_TOKENS, QUERY_DEPTH, too_deep,
};
use crate::plan::{LockStrength, LockWait};
use crate::position::{Locate, Position, bail};

/// Marks an operator that was written as `OPERATOR(...)`, which takes away its own precedence.
pub(super) const QUALIFIED_OPERATOR: &str = "pg_catalog.";

/// What the tokens themselves do not tell. Keys are byte offsets.
#[derive(Debug, Default)]
pub(super) struct Outline {
    /// Where each token starts, opening parentheses aside. sqlparser's tree has no place for operators'.
    pub starts: Vec<usize>,
    /// The opening parentheses that hold a query.
    pub queries: HashSet<usize>,
    pub locks: HashMap<usize, Locking>,
    pub exclusions: HashMap<usize, FrameExclusion>,
    /// The end of the last token.
    pub end: usize,
}

/// An open bracket, or the statement itself.
#[derive(Default)]
struct Group {
    /// The index of its first token after the bracket.
    first: usize,
    /// sqlparser builds operator chains in a loop, but they are dropped by recursion. These bound the
    /// height of the tree: of the current list item, of the brackets in it, and of the items before it.
    chain: usize,
    inner: usize,
    tallest: usize,
    set_operations: usize,
    joins: usize,
    /// The index of a `FETCH` whose clause has not ended.
    fetch: Option<usize>,
    /// Between `INSERT` and its source, where sqlparser takes some queries for an alias or a column list.
    awaits_source: bool,
}

struct Tokenizer<'a, 'l> {
    lexer: &'l mut Lexer<'a>,
    tokens: Vec<TokenWithSpan>,
    outline: Outline,
    group: Group,
    enclosing: Vec<Group>,
}

/// Reads up to a semicolon or the end. The last token is that semicolon or `EOF`.
pub(super) fn read_statement(lexer: &mut Lexer) -> Result<(Vec<TokenWithSpan>, Outline)> {
    let mut tokenizer = Tokenizer {
        lexer,
        tokens: Vec::new(),
        outline: Outline::default(),
        group: Group::default(),
        enclosing: Vec::new(),
    };
    loop {
        let Some(lexeme) = tokenizer.lexer.read()? else {
            let end = tokenizer.lexer.offset();
            tokenizer.push(Token::EOF, end, end);
            break;
        };
        if lexeme.is(";") {
            tokenizer.push(Token::SemiColon, lexeme.start, lexeme.end());
            break;
        }
        tokenizer.add(lexeme)?;
        tokenizer.outline.end = tokenizer.lexer.offset();
        if tokenizer.tokens.len() > MAX_TOKENS {
            bail!(
                PROGRAM_LIMIT_EXCEEDED,
                "statement has more than {MAX_TOKENS} tokens"
            );
        }
    }
    while tokenizer.close_group()?.is_some() {}
    Ok((tokenizer.tokens, tokenizer.outline))
}

/// Spans hold byte offsets in place of columns.
pub(super) fn position(span: Span) -> Position {
    Position(span.start.column as usize)
}

fn span(start: usize, end: usize) -> Span {
    Span::new(Location::new(1, start as u64), Location::new(1, end as u64))
}

fn keyword(text: &str) -> Token {
    Token::Word(Word {
        value: text.to_owned(),
        quote_style: None,
        keyword: keywords::for_sqlparser(text),
    })
}

fn keyword_of(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// No real name is empty.
fn placeholder_name() -> Token {
    Token::make_word("", Some('"'))
}

impl<'a> Tokenizer<'a, '_> {
    fn push(&mut self, token: Token, start: usize, end: usize) {
        if token != Token::LParen {
            self.outline.starts.push(start);
        }
        self.tokens
            .push(TokenWithSpan::new(token, span(start, end)));
    }

    fn emit(&mut self, token: Token, lexeme: Lexeme) {
        self.push(token, lexeme.start, self.lexer.offset());
    }

    fn add(&mut self, lexeme: Lexeme<'a>) -> Result<()> {
        let token = match lexeme.kind {
            LexemeKind::Word => return self.add_word(lexeme),
            LexemeKind::Punctuation => return self.add_punctuation(lexeme),
            LexemeKind::QuotedName => Token::make_word(&literal::name(lexeme)?, Some('"')),
            LexemeKind::Number => Token::Number(lexeme.text.to_owned(), false),
            // sqlparser would take a plain string for a name, or for an interval in a window frame.
            LexemeKind::String => Token::EscapedStringLiteral(literal::quoted(lexeme)?.into()),
            LexemeKind::BitString => {
                return Err(Error::unsupported("a bit string").at(lexeme.position()));
            }
            LexemeKind::Parameter => Token::Placeholder(lexeme.text.to_owned()),
            LexemeKind::Operator => {
                self.lengthen_chain()?;
                match lexeme.text {
                    "*" => Token::Mul,
                    "=" => Token::Eq,
                    "=>" => Token::RArrow,
                    "!=" => Token::CustomBinaryOperator("<>".to_owned()),
                    symbol => Token::CustomBinaryOperator(symbol.to_owned()),
                }
            }
        };
        self.emit(token, lexeme);
        Ok(())
    }

    fn add_punctuation(&mut self, lexeme: Lexeme) -> Result<()> {
        let token = match lexeme.text {
            "(" => Token::LParen,
            "[" => Token::LBracket,
            ")" => Token::RParen,
            "]" => Token::RBracket,
            "," => Token::Comma,
            "." => Token::Period,
            ":" => Token::Colon,
            "::" => Token::DoubleColon,
            ":=" => Token::RArrow,
            _ => Token::Backslash,
        };
        match token {
            Token::LParen | Token::LBracket => {
                if self.enclosing.len() >= MAX_PARENTHESES {
                    return Err(too_deep());
                }
                if self.follows(
                    [Keyword::ON, Keyword::CONFLICT],
                    self.group.first.saturating_sub(1),
                ) {
                    return Err(
                        Error::unsupported("ON CONFLICT on an expression").at(lexeme.position())
                    );
                }
                self.enclosing.push(std::mem::take(&mut self.group));
                self.group.first = self.tokens.len() + 1;
            }
            Token::RParen | Token::RBracket => {
                if let Some(first) = self.close_group()?
                    && self.holds_query(first)
                {
                    let open = position(self.tokens[first - 1].span);
                    self.outline.queries.insert(open.0);
                    let whole = self
                        .lexer
                        .peek()
                        .is_none_or(|next| next.is_any(&["on", "returning", ";", ")"]));
                    if std::mem::take(&mut self.group.awaits_source) && whole {
                        self.tokens.remove(first - 1);
                        return Ok(());
                    }
                }
            }
            Token::Comma => self.end_item(),
            Token::DoubleColon => self.lengthen_chain()?,
            _ => {}
        }
        self.emit(token, lexeme);
        Ok(())
    }

    fn add_word(&mut self, lexeme: Lexeme<'a>) -> Result<()> {
        let value = literal::name(lexeme)?;
        let previous = self.tokens.last();
        let after_as = previous.is_some_and(|token| keyword_of(token) == Keyword::AS);
        let after_operator = previous.is_some_and(|token| {
            matches!(token.token, Token::Eq | Token::CustomBinaryOperator(_))
                || matches!(keyword_of(token), Keyword::LIKE | Keyword::ILIKE)
        });
        if previous.is_some_and(|token| token.token == Token::Period) {
            self.emit(Token::make_word(&value, Some('"')), lexeme);
            return Ok(());
        }
        let mut meaning = keywords::for_sqlparser(&value);
        match value.as_str() {
            "for" if self.add_locking(lexeme)? => return Ok(()),
            "exclude" if self.add_exclusion() => return Ok(()),
            "operator" if self.add_qualified_operator(lexeme)? => return Ok(()),
            "isnull" if !after_as => {
                self.emit(keyword("is"), lexeme);
                self.emit(keyword("null"), lexeme);
                return self.lengthen_chain();
            }
            "n" if self
                .lexer
                .peek()
                .is_some_and(|next| next.start == lexeme.end() && next.text.starts_with('\'')) =>
            {
                self.emit(keyword("nchar"), lexeme);
                return Ok(());
            }
            // The dialect reads `ALL (...)` as it does `ANY (...)`, after any operator.
            "all" if after_operator => meaning = Keyword::NoKeyword,
            "filter" if !self.lexer.clone().eat(&["(", "where"]) => meaning = Keyword::NoKeyword,
            "union" | "intersect" | "except" => self.group.set_operations += 1,
            "join" => self.group.joins += 1,
            "all" if self.follows([Keyword::GROUP, Keyword::BY], self.tokens.len()) => {
                return Ok(());
            }
            "into" => self.group.awaits_source = self.follows([Keyword::INSERT], self.tokens.len()),
            "select" | "values" | "with" => self.group.awaits_source = false,
            "table" if std::mem::take(&mut self.group.awaits_source) => {
                for token in [keyword("select"), Token::Mul, keyword("from")] {
                    self.emit(token, lexeme);
                }
                return Ok(());
            }
            "fetch" => self.group.fetch = Some(self.tokens.len()),
            "row" | "rows" if self.end_fetch(lexeme)? => return Ok(()),
            _ => {}
        }
        if meaning != Keyword::NoKeyword {
            self.lengthen_chain()?;
        }
        let word = Word {
            value,
            quote_style: None,
            keyword: meaning,
        };
        self.emit(Token::Word(word), lexeme);
        Ok(())
    }

    /// Whether these keywords come just before the token at `index`.
    fn follows<const N: usize>(&self, keywords: [Keyword; N], index: usize) -> bool {
        let before = self.tokens[..index].last_chunk::<N>();
        before.is_some_and(|tokens| tokens.each_ref().map(keyword_of) == keywords)
    }

    fn lengthen_chain(&mut self) -> Result<()> {
        self.group.chain += 1;
        self.check_height()
    }

    fn check_height(&self) -> Result<()> {
        let group = &self.group;
        if group.chain + group.inner > MAX_CHAIN
            || group.set_operations >= MAX_SET_OPERATIONS
            || group.joins > MAX_DEPTH / QUERY_DEPTH
        {
            return Err(too_deep());
        }
        Ok(())
    }

    fn end_item(&mut self) {
        let group = &mut self.group;
        group.tallest = group.tallest.max(group.chain + group.inner);
        (group.chain, group.inner, group.joins) = (0, 0, 0);
    }

    /// Gives the index of the group's first token, unless no bracket is open.
    fn close_group(&mut self) -> Result<Option<usize>> {
        let Some(enclosing) = self.enclosing.pop() else {
            return Ok(None);
        };
        self.end_item();
        let closed = std::mem::replace(&mut self.group, enclosing);
        let height = closed.tallest + closed.set_operations;
        self.group.inner = self.group.inner.max(height);
        self.check_height()?;
        Ok(Some(closed.first))
    }

    /// Tells `((SELECT 1) UNION ...)` from `((SELECT 1) + ...)` without trying both.
    fn holds_query(&self, first: usize) -> bool {
        let inside = &self.tokens[first..];
        let Some(head) = inside.first() else {
            return false;
        };
        if head.token != Token::LParen {
            return match keyword_of(head) {
                Keyword::SELECT | Keyword::WITH | Keyword::TABLE => true,
                Keyword::VALUES => inside.get(1).is_some_and(|t| t.token == Token::LParen),
                _ => false,
            };
        }
        if !self.outline.queries.contains(&position(head.span).0) {
            return false;
        }
        let mut depth = 0_isize;
        let mut after = inside.iter().skip_while(|token| {
            depth += isize::from(token.token == Token::LParen);
            depth -= isize::from(token.token == Token::RParen);
            depth > 0
        });
        after.nth(1).is_none_or(|next| {
            use Keyword::{EXCEPT, FETCH, FOR, INTERSECT, LIMIT, OFFSET, ORDER, UNION};
            [UNION, INTERSECT, EXCEPT, ORDER, LIMIT, OFFSET, FETCH, FOR].contains(&keyword_of(next))
        })
    }

    fn add_locking(&mut self, lexeme: Lexeme) -> Result<bool> {
        let strengths: [(&[&str], _); 4] = [
            (&["update"], LockStrength::Update),
            (&["no", "key", "update"], LockStrength::NoKeyUpdate),
            (&["share"], LockStrength::Share),
            (&["key", "share"], LockStrength::KeyShare),
        ];
        let found = strengths.iter().find(|(words, _)| self.lexer.eat(words));
        let Some(&(_, strength)) = found else {
            return Ok(self.lexer.eat(&["read", "only"]));
        };
        let mut tables = Vec::new();
        while self
            .lexer
            .eat(&[if tables.is_empty() { "of" } else { "," }])
        {
            let name = self.lexer.peek();
            let name = name.filter(|n| matches!(n.kind, LexemeKind::Word | LexemeKind::QuotedName));
            let name = name.ok_or_else(|| self.lexer.unexpected())?;
            self.lexer.read()?;
            tables.push(Name {
                text: literal::name(name)?,
                at: name.position(),
            });
        }
        let wait = if self.lexer.eat(&["nowait"]) {
            LockWait::NoWait
        } else if self.lexer.eat(&["skip", "locked"]) {
            LockWait::SkipLocked
        } else {
            LockWait::Block
        };
        let locking = Locking {
            strength,
            wait,
            tables,
        };
        self.outline.locks.insert(lexeme.start, locking);
        for token in [
            keyword("for"),
            keyword("update"),
            keyword("of"),
            placeholder_name(),
        ] {
            self.emit(token, lexeme);
        }
        Ok(true)
    }

    /// Makes `LIMIT count` of `FETCH FIRST count ROWS ONLY`, where sqlparser takes only a literal.
    fn end_fetch(&mut self, lexeme: Lexeme) -> Result<bool> {
        let Some(fetch) = self.group.fetch.take() else {
            return Ok(false);
        };
        let clause = &self.tokens[fetch + 1..];
        if !matches!(
            clause.first().map(keyword_of),
            Some(Keyword::FIRST | Keyword::NEXT)
        ) {
            return Ok(false);
        }
        let count_tokens = clause.len() - 1;
        if !self.lexer.eat(&["only"]) {
            if count_tokens > 1 && self.lexer.clone().eat(&["with", "ties"]) {
                return Err(
                    Error::unsupported("WITH TIES after an expression").at(lexeme.position())
                );
            }
            return Ok(false);
        }
        self.tokens.remove(fetch + 1);
        self.tokens[fetch].token = keyword("limit");
        if count_tokens == 0 {
            self.emit(Token::Number("1".to_owned(), false), lexeme);
        }
        Ok(true)
    }

    fn add_exclusion(&mut self) -> bool {
        let ends_frame = self.tokens.last().is_some_and(|token| {
            matches!(
                keyword_of(token),
                Keyword::ROW | Keyword::PRECEDING | Keyword::FOLLOWING
            )
        });
        let first = self.group.first;
        if !ends_frame || first == 0 {
            return false;
        }
        let exclusions: [(&[&str], _); 4] = [
            (&["current", "row", ")"], FrameExclusion::CurrentRow),
            (&["group", ")"], FrameExclusion::Group),
            (&["ties", ")"], FrameExclusion::Ties),
            (&["no", "others", ")"], FrameExclusion::NoOthers),
        ];
        let found = exclusions
            .iter()
            .find(|(words, _)| self.lexer.clone().eat(words));
        let Some(&(words, exclusion)) = found else {
            return false;
        };
        self.lexer.eat(&words[..words.len() - 1]);
        let head = &self.tokens[first];
        let head_span = head.span;
        use Keyword::{GROUPS, ORDER, PARTITION, RANGE, ROWS};
        if [PARTITION, ORDER, ROWS, RANGE, GROUPS].contains(&keyword_of(head)) {
            self.tokens
                .insert(first, TokenWithSpan::new(placeholder_name(), head_span));
        }
        self.outline
            .exclusions
            .insert(position(head_span).0, exclusion);
        true
    }

    /// Makes one token of `OPERATOR(pg_catalog.~)`.
    fn add_qualified_operator(&mut self, lexeme: Lexeme) -> Result<bool> {
        let mut ahead = self.lexer.clone();
        if !ahead.eat(&["("]) {
            return Ok(false);
        }
        let _ = ahead.eat(&["pg_catalog", "."]) || ahead.eat(&["\"pg_catalog\"", "."]);
        match ahead.read()? {
            Some(symbol) if symbol.kind == LexemeKind::Operator && ahead.eat(&[")"]) => {
                *self.lexer = ahead;
                let symbol = if symbol.is("!=") { "<>" } else { symbol.text };
                let symbol = format!("{QUALIFIED_OPERATOR}{symbol}");
                self.emit(Token::CustomBinaryOperator(symbol), lexeme);
                self.lengthen_chain()?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}
