//! The table of everything that can be called by name, built on first use.
//!
//! A scalar function is written once, as a plain function over native values:
//!
//! ```text
//! registry.add::<(Text, Int4), Result<Text>>("repeat", |_, (text, count)| ...);
//! ```
//!
//! The marker types in [`native`] give its SQL signature, whether it is strict and whether it can
//! fail. The row adapter and the Arrow loop are derived from them, once for each signature.

mod body;
pub mod native;
mod overload;
pub mod prepared;
mod reference;

use std::sync::LazyLock;

use albireo_types::{Result, Value};
use hashbrown::HashMap;

pub use body::Body;
pub use overload::{Category, Mismatch, Parameter, Signature, choose};

use crate::function::Call;
use crate::{Aggregate, Function, SetFunction, Volatility, aggregate, functions, set_function};
use body::{Typed, Untyped};
use native::{Arguments, Returns};

type Overloads<T> = HashMap<&'static str, Vec<T>>;

/// Names outside `pg_catalog` are qualified.
#[derive(Default)]
pub struct Registry {
    pub functions: Overloads<Function>,
    pub aggregates: Overloads<Aggregate>,
    pub set_functions: Overloads<SetFunction>,
}

pub static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut registry = Registry::default();
    functions::register(&mut registry);
    aggregate::register(&mut registry);
    set_function::register(&mut registry);
    registry
});

pub type UntypedBody = fn(&Call, &[&Value]) -> Result<Value>;

impl Registry {
    pub fn add<A: Arguments, R: Returns>(
        &mut self,
        name: &'static str,
        body: for<'a> fn(&'a Call<'a>, A::Native<'a>) -> R::Native<'a>,
    ) -> &mut Function {
        let signature = Signature::new(A::PARAMETERS, R::PARAMETER);
        let function = self.insert(name, signature, Box::new(Typed::<A, R>(body)));
        function.strict = !A::NULLABLE.contains(&true);
        function.can_fail = A::CAN_FAIL || R::CAN_FAIL;
        function
    }

    /// Adds a function over plain values, nulls included: one that is variadic, for example.
    pub fn add_untyped(
        &mut self,
        name: &'static str,
        parameters: &[Parameter],
        result: Parameter,
        body: UntypedBody,
    ) -> &mut Function {
        let signature = Signature::new(parameters, result);
        self.insert(name, signature, Box::new(Untyped(body)))
    }

    pub fn insert(
        &mut self,
        name: &'static str,
        signature: Signature,
        body: Box<dyn Body>,
    ) -> &mut Function {
        self.functions.entry(name).or_default().push_mut(Function {
            name,
            op: None,
            strict: false,
            volatility: Volatility::Immutable,
            can_fail: true,
            needs_session: false,
            signature,
            body,
        })
    }
}
