//! A scalar function or operator, as the rest of the system sees it.

use std::fmt;

use albireo_types::{FormatSettings, Result, TimeZone, Type, Value};

use crate::registry::{Body, Signature};
use crate::{Environment, Expr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Volatility {
    /// Depends on its arguments alone.
    Immutable,
    /// Constant within one statement.
    Stable,
    Volatile,
}

/// Functions that the optimizer or the analytic engine treats specially. Each names every overload,
/// so `Add` also covers dates and intervals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Builtin {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
    Negate,
    Abs,
    /// `text || text`.
    Concat,
    Like,
    NotLike,
    ILike,
    NotILike,
    StartsWith,
    /// Of text, by position.
    Substring,
    /// Takes the field's name, then the value. Gives `numeric`.
    Extract,
    /// As `Extract`, but gives `double precision`.
    DatePart,
    DateTrunc,
    Round,
    NullIf,
    Greatest,
    Least,
    Subscript,
    Slice,
}

pub struct Function {
    /// An operator's is its symbol.
    pub name: &'static str,
    pub op: Option<Builtin>,
    /// Whether any null argument makes the result null.
    pub strict: bool,
    pub volatility: Volatility,
    pub can_fail: bool,
    pub needs_session: bool,
    pub(crate) signature: Signature,
    pub(crate) body: Box<dyn Body>,
}

impl Function {
    pub fn is_operator(&self) -> bool {
        !self.name.starts_with(|first: char| first.is_alphabetic())
    }

    pub fn call(
        &self,
        arguments: &[&Value],
        types: &[Type],
        result: Type,
        environment: &dyn Environment,
    ) -> Result<Value> {
        let call = Call {
            environment,
            types: ArgumentTypes::Listed(types),
            result,
        };
        self.body.row(&call, arguments)
    }

    pub(crate) fn op(&mut self, op: Builtin) -> &mut Self {
        self.op = Some(op);
        self
    }

    pub(crate) fn stable(&mut self) -> &mut Self {
        self.volatility = Volatility::Stable;
        self
    }

    pub(crate) fn volatile(&mut self) -> &mut Self {
        self.volatility = Volatility::Volatile;
        self
    }

    pub(crate) fn infallible(&mut self) -> &mut Self {
        self.can_fail = false;
        self
    }

    /// Lets the last parameter repeat.
    pub(crate) fn variadic(&mut self) -> &mut Self {
        self.signature.variadic = true;
        self
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.name, self.signature.parameters)
    }
}

/// What a function's body knows besides its arguments.
pub(crate) struct Call<'a> {
    pub environment: &'a dyn Environment,
    pub types: ArgumentTypes<'a>,
    pub result: Type,
}

/// Few functions ask for types, so row evaluation does not collect them.
pub(crate) enum ArgumentTypes<'a> {
    Listed(&'a [Type]),
    Of(&'a [Expr]),
}

impl Call<'_> {
    pub fn argument_type(&self, position: usize) -> Type {
        match self.types {
            ArgumentTypes::Listed(types) => types[position],
            ArgumentTypes::Of(arguments) => arguments[position].ty(),
        }
    }

    pub fn format(&self) -> &FormatSettings {
        self.environment.format()
    }

    pub fn zone(&self) -> &TimeZone {
        &self.format().zone
    }
}
