//! Building expressions, walking them, and asking what they may do.

use albireo_types::{Type, Value};
use smallvec::{SmallVec, smallvec};

use crate::{
    Builtin, CompareOp, Constant, ElementTest, Expr, Function, VarId, Volatility, cast, functions,
};

/// The body of both `children` and `children_mut`.
macro_rules! children {
    ($expr:expr, $iter:ident, $($borrow:tt)+) => {
        match $expr {
            Expr::Const(_) | Expr::Var(..) | Expr::Param(..) => SmallVec::new(),
            Expr::Call(_, items, _)
            | Expr::And(items)
            | Expr::Or(items)
            | Expr::Coalesce(items, _)
            | Expr::Array(items, _)
            | Expr::Row(items)
            | Expr::Subquery { arguments: items, .. } => items.$iter().collect(),
            Expr::Cast { input, .. }
            | Expr::Not(input)
            | Expr::IsNull(input)
            | Expr::InSet(input, _) => smallvec![$($borrow)+ **input],
            Expr::Compare(_, left, right)
            | Expr::Same(left, right)
            | Expr::Quantified { left, array: right, .. } => {
                smallvec![$($borrow)+ **left, $($borrow)+ **right]
            }
            Expr::InList(input, items) => {
                std::iter::once($($borrow)+ **input).chain(items).collect()
            }
            Expr::Case { operand, branches, otherwise, .. } => {
                let operand = operand.$iter().map(|operand| $($borrow)+ **operand);
                let branches = branches.$iter().flat_map(|(when, then)| [when, then]);
                operand.chain(branches).chain([$($borrow)+ **otherwise]).collect()
            }
        }
    };
}

impl Expr {
    pub fn constant(value: Value, ty: Type) -> Self {
        Self::Const(Constant { value, ty })
    }

    pub fn null(ty: Type) -> Self {
        Self::constant(Value::Null, ty)
    }

    pub fn bool(value: bool) -> Self {
        Self::constant(Value::Bool(value), Type::BOOL)
    }

    pub fn and(items: Vec<Expr>) -> Self {
        let items = items.into_iter().flat_map(Self::conjuncts).collect();
        Self::connect(items, Self::And, true)
    }

    pub fn or(items: Vec<Expr>) -> Self {
        let items = items.into_iter().flat_map(Self::disjuncts).collect();
        Self::connect(items, Self::Or, false)
    }

    fn connect(mut items: Vec<Expr>, connective: fn(Vec<Expr>) -> Expr, empty: bool) -> Self {
        match items.len() {
            0 => Self::bool(empty),
            1 => items.remove(0),
            _ => connective(items),
        }
    }

    pub fn compare(op: CompareOp, left: Expr, right: Expr) -> Self {
        Self::Compare(op, Box::new(left), Box::new(right))
    }

    pub fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub fn cast(self, to: Type, explicit: bool) -> Self {
        if self.ty() == to {
            return self;
        }
        Self::Cast {
            input: Box::new(self),
            to,
            explicit,
        }
    }

    /// The operands of an `AND`, however nested; any other expression itself.
    pub fn conjuncts(self) -> Vec<Expr> {
        match self {
            Self::And(items) => items.into_iter().flat_map(Self::conjuncts).collect(),
            other => vec![other],
        }
    }

    pub fn disjuncts(self) -> Vec<Expr> {
        match self {
            Self::Or(items) => items.into_iter().flat_map(Self::disjuncts).collect(),
            other => vec![other],
        }
    }

    #[inline]
    pub fn ty(&self) -> Type {
        match self {
            Self::Const(Constant { ty, .. })
            | Self::Var(_, ty)
            | Self::Param(_, ty)
            | Self::Call(_, _, ty)
            | Self::Cast { to: ty, .. }
            | Self::Case { ty, .. }
            | Self::Coalesce(_, ty)
            | Self::Array(_, ty)
            | Self::Subquery { ty, .. } => *ty,
            Self::Row(_) => Type::RECORD,
            Self::Compare(..)
            | Self::Same(..)
            | Self::And(_)
            | Self::Or(_)
            | Self::Not(_)
            | Self::IsNull(_)
            | Self::InList(..)
            | Self::InSet(..)
            | Self::Quantified { .. } => Type::BOOL,
        }
    }

    pub fn as_constant(&self) -> Option<&Value> {
        match self {
            Self::Const(constant) => Some(&constant.value),
            _ => None,
        }
    }

    pub fn as_var(&self) -> Option<VarId> {
        match self {
            Self::Var(var, _) => Some(*var),
            _ => None,
        }
    }

    pub fn children(&self) -> SmallVec<[&Expr; 4]> {
        children!(self, iter, &)
    }

    pub fn children_mut(&mut self) -> SmallVec<[&mut Expr; 4]> {
        children!(self, iter_mut, &mut)
    }

    /// Whether `test` holds for this expression or for one inside it.
    pub fn any(&self, test: &mut impl FnMut(&Expr) -> bool) -> bool {
        test(self) || self.children().into_iter().any(|child| child.any(test))
    }

    pub fn for_each_var(&self, visit: &mut impl FnMut(VarId)) {
        if let Self::Var(var, _) = self {
            visit(*var);
        }
        for child in self.children() {
            child.for_each_var(visit);
        }
    }

    /// Replaces variables. What replaces them is left as it is.
    pub fn substitute(&mut self, replace: &mut impl FnMut(VarId) -> Option<Expr>) {
        if let Some(replacement) = self.as_var().and_then(&mut *replace) {
            *self = replacement;
            return;
        }
        for child in self.children_mut() {
            child.substitute(replace);
        }
    }

    /// Turns parameters into constants.
    pub fn bind_parameters(&mut self, parameters: &[Value]) {
        if let Self::Param(position, ty) = self
            && let Some(value) = parameters.get(*position)
        {
            *self = Self::constant(value.clone(), *ty);
        }
        for child in self.children_mut() {
            child.bind_parameters(parameters);
        }
    }

    /// That of the least stable function inside. What a subquery's plan calls is not counted.
    pub fn volatility(&self) -> Volatility {
        let children = self.children().into_iter().map(Self::volatility);
        children.fold(self.own_volatility(), Ord::max)
    }

    pub(crate) fn own_volatility(&self) -> Volatility {
        match self {
            Self::Cast { input, to, .. } => cast::volatility(input.ty(), *to),
            _ => self
                .function()
                .map_or(Volatility::Immutable, |function| function.volatility),
        }
    }

    pub fn needs_session(&self) -> bool {
        self.any(&mut |expr| match expr {
            Self::Cast { input, to, .. } => cast::needs_session(input.ty(), *to),
            _ => expr.function().is_some_and(|function| {
                // A function that takes any type may print it, which looks up a `regclass`.
                let prints_name = |argument: &Expr| cast::needs_session(argument.ty(), Type::TEXT);
                function.needs_session || expr.children().into_iter().any(prints_name)
            }),
        })
    }

    pub fn has_subquery(&self) -> bool {
        self.any(&mut |expr| matches!(expr, Self::Subquery { .. }))
    }

    /// Whether some row could make it raise an error.
    pub fn can_fail(&self) -> bool {
        self.any(&mut |expr| match expr {
            Self::Call(function, arguments, _) => call_can_fail(function, arguments),
            Self::Cast { input, to, .. } => cast::can_fail(input.ty(), *to),
            Self::Array(items, _) => items.iter().any(|item| item.ty().array),
            Self::Subquery { .. } => true,
            _ => expr.function().is_some_and(|function| function.can_fail),
        })
    }

    fn function(&self) -> Option<&'static Function> {
        match self {
            Self::Call(function, ..)
            | Self::Quantified {
                test: ElementTest::Operator(function),
                ..
            } => Some(function),
            _ => None,
        }
    }
}

/// Some functions fail only on a bad pattern, length or field, which is usually a constant.
fn call_can_fail(function: &Function, arguments: &[Expr]) -> bool {
    let constant = |position: usize| arguments.get(position).and_then(Expr::as_constant);
    match function.op {
        _ if !function.can_fail => false,
        Some(Builtin::Like | Builtin::NotLike | Builtin::ILike | Builtin::NotILike) => constant(1)
            .and_then(Value::as_str)
            .is_none_or(|pattern| pattern.ends_with('\\')),
        Some(Builtin::Substring) => constant(2)
            .and_then(Value::as_int)
            .is_none_or(|length| length < 0),
        Some(Builtin::Extract | Builtin::DatePart) => constant(0)
            .and_then(Value::as_str)
            .is_none_or(|field| !functions::extract::always_has(arguments[1].ty(), field)),
        _ => true,
    }
}
