//! Calls of scalar, aggregate and set-returning functions.

use albireo_expr::{AggregateCall, Expr, FunctionKind, SortKey, VarId, Volatility, cast, resolve};
use albireo_types::{Error, KeyOrder, Result, Type, Value};

use super::Binder;
use super::coerce::{Operand, types_of};
use super::scope::{Clause, Computed};
use crate::limits::MAX_ARGUMENTS;
use crate::parser::syntax::{Call, SortItem};
use crate::plan::SetCall;
use crate::position::{Locate, Position, bail, error};

/// The only schema besides `pg_catalog` that has functions.
const OWN_SCHEMA: &str = "albireo";
/// `GROUPING()` gives one bit of an integer for each.
const MAX_GROUPING_ARGUMENTS: usize = 31;

impl Binder<'_> {
    /// The function's schema, unless that is `pg_catalog`, and its kind if it exists.
    pub(super) fn look_up<'c>(
        &self,
        call: &'c Call,
    ) -> Result<(Option<&'c str>, Option<FunctionKind>)> {
        let name = &call.name;
        let exists = |schema| resolve::kind_of(schema, &name.name).is_some();
        let schema = match self.schema_of(name)? {
            Some(_) if self.is_builtin(name)? => None,
            None if !exists(None) && self.search_path.iter().any(|schema| schema == OWN_SCHEMA) => {
                Some(OWN_SCHEMA).filter(|_| exists(Some(OWN_SCHEMA)))
            }
            schema => schema,
        };
        Ok((schema, resolve::kind_of(schema, &name.name)))
    }

    pub(super) fn call(&mut self, call: &Call) -> Result<Expr> {
        let (name, at) = (call.name.name.as_str(), call.name.at);
        if call.is_plain("coalesce") {
            let operands = self.each(&call.arguments, Self::operand)?;
            let (exprs, ty) = self.unify(operands, "COALESCE")?;
            return self.refuse_conditional_sets(Expr::Coalesce(exprs, ty), "COALESCE");
        }
        if call.is_plain("grouping") {
            return self.at_aggregate_level(
                at,
                |binder| binder.each(&call.arguments, Self::settled),
                Self::add_grouping,
            );
        }
        let (schema, kind) = self.look_up(call)?;
        match (kind, call.aggregate_clause()) {
            (Some(FunctionKind::Aggregate | FunctionKind::Window), _) if call.over.is_some() => {
                self.window_call(call)
            }
            (Some(FunctionKind::Window), _) if call.within_group => {
                Err(Error::unsupported("a hypothetical-set aggregate").at(at))
            }
            (Some(FunctionKind::Window), _) => bail!(
                WRONG_OBJECT_TYPE,
                at,
                "window function {name} requires an OVER clause"
            ),
            (Some(FunctionKind::Aggregate), _) => {
                self.at_aggregate_level(at, |binder| binder.aggregate(call), Self::add_aggregate)
            }
            (Some(_), Some("OVER")) => {
                bail!(
                    WRONG_OBJECT_TYPE,
                    at,
                    "OVER specified, but {name} is not a window function nor an aggregate function"
                )
            }
            (Some(_), Some(clause)) => {
                let clause = if clause == "*" {
                    format!("{name}(*)")
                } else {
                    clause.to_owned()
                };
                bail!(
                    WRONG_OBJECT_TYPE,
                    at,
                    "{clause} specified, but {name} is not an aggregate function"
                )
            }
            (Some(FunctionKind::Set), None) => self.set_value(call, schema),
            (Some(FunctionKind::Scalar) | None, _) => self.scalar_or_cast(call, schema).at(at),
        }
    }

    pub(super) fn arguments(&mut self, call: &Call) -> Result<Vec<Operand>> {
        let (name, at) = (call.name.name.as_str(), call.name.at);
        if call.arguments.len() > MAX_ARGUMENTS && !matches!(name, "greatest" | "least") {
            bail!(
                TOO_MANY_ARGUMENTS,
                at,
                "cannot pass more than {MAX_ARGUMENTS} arguments to a function"
            );
        }
        let mut arguments = self.each(&call.arguments, Self::operand)?;
        let parameters = resolve::parameter_names(name);
        let mut given = vec![true; arguments.len()];
        // Every parameter that has a name also has a default of zero.
        let zero = (Expr::constant(Value::Int(0), Type::INT4), at);
        arguments.resize(arguments.len().max(parameters.len()), zero);
        given.resize(arguments.len(), false);
        for (parameter, value) in &call.named_arguments {
            if parameters.is_empty() {
                return Err(
                    Error::unsupported(format!("a named argument of {name}")).at(parameter.at)
                );
            }
            let Some(position) = parameters.iter().position(|known| *known == parameter.text)
            else {
                bail!(
                    UNDEFINED_FUNCTION,
                    at,
                    "function {name} has no parameter \"{}\"",
                    parameter.text
                );
            };
            if std::mem::replace(&mut given[position], true) {
                bail!(
                    SYNTAX_ERROR,
                    parameter.at,
                    "argument name \"{}\" used more than once",
                    parameter.text
                );
            }
            arguments[position] = self.operand(value)?;
        }
        Ok(arguments)
    }

    /// `int4(x)` and `date(x)` are casts.
    fn scalar_or_cast(&mut self, call: &Call, schema: Option<&str>) -> Result<Expr> {
        let name = &call.name.name;
        let mut arguments = self.arguments(call)?;
        if let [(argument, _)] = arguments.as_slice()
            && schema.is_none()
            && call.aggregate_clause().is_none()
            && let Some(ty) = Type::from_name(name).filter(|ty| *ty != Type::UNKNOWN)
            && cast::context(argument.ty(), ty).is_some()
        {
            return self.explicit_cast(arguments.remove(0), ty, call.name.at);
        }
        self.scalar_call(schema, name, arguments)
    }

    pub(super) fn scalar_call(
        &mut self,
        schema: Option<&str>,
        name: &str,
        arguments: Vec<Operand>,
    ) -> Result<Expr> {
        let resolved = resolve::function(schema, name, &types_of(&arguments))?;
        self.volatile_calls += usize::from(resolved.function.volatility == Volatility::Volatile);
        let arguments = self.convert_all(arguments, &resolved.arguments)?;
        Ok(Expr::Call(resolved.function, arguments, resolved.result))
    }

    pub(super) fn sort_key(&mut self, item: &SortItem) -> Result<SortKey> {
        Ok(SortKey {
            expr: self.settled(&item.expr)?,
            order: key_order(item),
        })
    }

    pub(super) fn call_filter(&mut self, call: &Call) -> Result<Option<Expr>> {
        let filter = call.filter.as_ref();
        filter
            .map(|filter| {
                self.in_clause(Clause::Filter, |binder| binder.condition(filter, "FILTER"))
            })
            .transpose()
    }

    pub(super) fn check_star(call: &Call, is_aggregate: bool) -> Result<()> {
        let (name, at) = (&call.name.name, call.name.at);
        if is_aggregate && !call.star && call.arguments.is_empty() && !call.within_group {
            bail!(
                WRONG_OBJECT_TYPE,
                at,
                "{name}(*) must be used to call a parameterless aggregate function"
            );
        }
        Ok(())
    }

    fn aggregate(&mut self, call: &Call) -> Result<AggregateCall> {
        let (name, at) = (call.name.name.as_str(), call.name.at);
        let mut arguments = self.arguments(call)?;
        if call.within_group {
            arguments.extend(self.each(&call.order_by, |binder, item| binder.operand(&item.expr))?);
        }
        let resolved = resolve::aggregate(name, &types_of(&arguments)).at(at)?;
        Self::check_star(call, true)?;
        match (resolved.function.ordered_set, call.within_group) {
            (true, false) => bail!(
                WRONG_OBJECT_TYPE,
                at,
                "WITHIN GROUP is required for ordered-set aggregate {name}"
            ),
            (false, true) => bail!(
                WRONG_OBJECT_TYPE,
                at,
                "{name} is not an ordered-set aggregate, so it cannot have WITHIN GROUP"
            ),
            _ => {}
        }
        let written: Vec<_> = arguments
            .iter()
            .filter(|_| call.distinct)
            .map(|(expr, _)| expr.clone())
            .collect();
        let arguments = self.convert_all(arguments, &resolved.arguments)?;
        let order_by = self.each(
            call.order_by.iter().enumerate(),
            |binder, (position, item)| {
                if call.within_group {
                    let (expr, _) = binder
                        .duplicate(&(arguments[call.arguments.len() + position].clone(), at))?;
                    return Ok(SortKey {
                        expr,
                        order: key_order(item),
                    });
                }
                let key = binder.sort_key(item)?;
                let repeats_argument =
                    call.arguments.contains(&item.expr) || written.contains(&key.expr);
                if call.distinct && !repeats_argument {
                    bail!(
                        INVALID_COLUMN_REFERENCE,
                        item.expr.start(),
                        "in an aggregate with DISTINCT, ORDER BY expressions must appear \
                     in argument list"
                    );
                }
                Ok(key)
            },
        )?;
        let filter = self.call_filter(call)?;
        Ok(AggregateCall {
            function: resolved.function,
            arguments,
            distinct: call.distinct,
            filter,
            order_by,
            ty: resolved.result,
        })
    }

    /// An aggregate belongs to the innermost query whose columns it reads, which may be an outer one.
    /// That is known only once its arguments are bound, and then they are bound again out there.
    fn at_aggregate_level<T>(
        &mut self,
        at: Position,
        bind: impl Fn(&mut Self) -> Result<T>,
        add: impl FnOnce(&mut Self, T, Position) -> Result<VarId>,
    ) -> Result<Expr> {
        let (start, innermost) = (self.work, self.levels.len() - 1);
        let mut reads = self.level().reads.len();
        let mut bound = bind(self)?;
        let owner = self
            .levels
            .iter()
            .rposition(|level| level.last_read > start)
            .unwrap_or(innermost);
        let mut inner_levels = self.levels.split_off(owner + 1);
        let var = (|| {
            if owner != innermost {
                for captures in inner_levels
                    .iter_mut()
                    .filter_map(|level| level.captures.as_mut())
                {
                    captures.retain(|capture| capture.since <= start);
                }
                reads = self.level().reads.len();
                bound = bind(self)?;
            }
            self.level().reads.truncate(reads);
            self.check_placement(Computed::Aggregate, at)?;
            add(self, bound, at)
        })();
        self.levels.append(&mut inner_levels);
        Ok(self.reach(owner, self.read(var?)))
    }

    pub(super) fn check_placement(&mut self, computed: Computed, at: Position) -> Result<()> {
        let clause = self.level().clause;
        if clause.allows(computed) {
            Ok(())
        } else {
            Err(computed.misplaced(clause).at(at))
        }
    }

    pub(super) fn computed_var(
        &mut self,
        computed: Computed,
        name: &str,
        ty: Type,
        at: Position,
    ) -> VarId {
        let var = self.new_var(name, ty);
        self.level().computed.insert(var, (computed, at));
        var
    }

    fn add_aggregate(&mut self, call: AggregateCall, at: Position) -> Result<VarId> {
        let level = self.level();
        for input in call.inputs() {
            if let Some(at) = level.find_computed(input, Computed::Aggregate) {
                bail!(
                    GROUPING_ERROR,
                    at,
                    "aggregate function calls cannot be nested"
                );
            }
            if let Some(at) = level.find_computed(input, Computed::Window) {
                bail!(
                    GROUPING_ERROR,
                    at,
                    "aggregate function calls cannot contain window function calls"
                );
            }
            if let Some(at) = level.find_computed(input, Computed::Set) {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    at,
                    "aggregate function calls cannot contain set-returning function calls"
                );
            }
        }
        let repeatable = call
            .inputs()
            .chain(&call.filter)
            .all(|input| input.volatility() != Volatility::Volatile);
        if let Some((var, _)) = level
            .aggregates
            .iter()
            .find(|(_, known)| repeatable && *known == call)
        {
            return Ok(*var);
        }
        let compared = level.aggregates.len();
        self.spend(compared / 16)?;
        let var = self.computed_var(Computed::Aggregate, call.function.name, call.ty, at);
        self.level().aggregates.push((var, call));
        Ok(var)
    }

    fn add_grouping(&mut self, arguments: Vec<Expr>, at: Position) -> Result<VarId> {
        if arguments.len() > MAX_GROUPING_ARGUMENTS {
            bail!(
                TOO_MANY_ARGUMENTS,
                at,
                "GROUPING must have fewer than 32 arguments"
            );
        }
        if let Some((var, _)) = self
            .level()
            .groupings
            .iter()
            .find(|(_, known)| *known == arguments)
        {
            return Ok(*var);
        }
        let var = self.computed_var(Computed::Aggregate, "grouping", Type::INT4, at);
        self.level().groupings.push((var, arguments));
        Ok(var)
    }

    /// With fresh variables for its columns.
    pub(super) fn set_call(
        &mut self,
        schema: Option<&str>,
        name: &str,
        arguments: Vec<Operand>,
    ) -> Result<SetCall> {
        let resolved = resolve::set_function(schema, name, &types_of(&arguments))?;
        let function = resolved.function;
        self.volatile_calls += usize::from(function.volatility == Volatility::Volatile);
        let vars = match function.columns {
            [] => vec![self.new_var(name, resolved.result)],
            columns => columns
                .iter()
                .map(|(name, ty)| self.new_var(*name, *ty))
                .collect(),
        };
        Ok(SetCall {
            function,
            arguments: self.convert_all(arguments, &resolved.arguments)?,
            vars,
        })
    }

    /// A set-returning function inside an expression.
    fn set_value(&mut self, call: &Call, schema: Option<&str>) -> Result<Expr> {
        let at = call.name.at;
        let arguments = self.arguments(call)?;
        let set = self.set_call(schema, &call.name.name, arguments).at(at)?;
        if self.level().clause == Clause::FromFunction {
            return Err(error!(
                FEATURE_NOT_SUPPORTED,
                "set-returning functions must appear at top level of FROM"
            )
            .at(at));
        }
        self.check_placement(Computed::Set, at)?;
        let level = self.level();
        // What its arguments hold shows through it, so that GROUP BY can refuse an aggregate there.
        let inner = [Computed::Aggregate, Computed::Window]
            .into_iter()
            .find_map(|kind| {
                let at = set
                    .arguments
                    .iter()
                    .find_map(|argument| level.find_computed(argument, kind))?;
                Some((kind, at))
            });
        if let Some(inner) = inner {
            level
                .over_computed
                .extend(set.vars.iter().map(|var| (*var, inner)));
        }
        let same = |known: &&SetCall| {
            std::ptr::eq(known.function, set.function) && known.arguments == set.arguments
        };
        let vars = match level.set_calls.iter().find(same) {
            Some(known) => known.vars.clone(),
            None => {
                level
                    .computed
                    .extend(set.vars.iter().map(|var| (*var, (Computed::Set, at))));
                level.set_calls.push(set.clone());
                set.vars
            }
        };
        Ok(match vars.as_slice() {
            [var] => self.read(*var),
            _ => Expr::Row(vars.iter().map(|var| self.read(*var)).collect()),
        })
    }
}

pub(super) fn key_order(item: &SortItem) -> KeyOrder {
    KeyOrder {
        descending: item.descending,
        nulls_first: item.nulls_first,
    }
}
