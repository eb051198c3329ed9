//! Window definitions and the calls over them.

use albireo_expr::{
    Expr, Frame, FrameBound, FrameUnits, SortKey, VarId, WindowCall, WindowFunction, resolve,
};
use albireo_types::{Result, Type};

use super::Binder;
use super::catalog::first_repeated;
use super::coerce::types_of;
use super::scope::{Clause, Computed};
use crate::limits::QUERY_DEPTH;
use crate::parser::syntax::{self, Call, Name, Over};
use crate::plan::{Op, Plan, Window};
use crate::position::{Locate, Position, bail, error};

#[derive(Clone, Default)]
pub(super) struct WindowDefinition {
    partition_by: Vec<Expr>,
    order_by: Vec<SortKey>,
    frame: Option<Frame>,
}

/// Calls that sort their rows alike, and so share an operator.
pub(super) struct WindowGroup {
    partition_by: Vec<Expr>,
    order_by: Vec<SortKey>,
    calls: Vec<(VarId, WindowCall)>,
}

impl WindowGroup {
    /// Those that read the query's columns. Frame offsets cannot.
    pub fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let calls = self
            .calls
            .iter_mut()
            .flat_map(|(_, call)| call.arguments.iter_mut().chain(&mut call.filter));
        self.partition_by
            .iter_mut()
            .chain(self.order_by.iter_mut().map(|key| &mut key.expr))
            .chain(calls)
    }
}

impl Binder<'_> {
    pub(super) fn name_windows(&mut self, windows: &[(Name, syntax::Window)]) -> Result<()> {
        if let Some((name, _)) = first_repeated(windows, |(name, _)| &name.text) {
            bail!(
                WINDOWING_ERROR,
                name.at,
                "window \"{}\" is already defined",
                name.text
            );
        }
        for (name, window) in windows {
            let definition = self.window_definition(window, name.at)?;
            self.level()
                .named_windows
                .push((name.text.clone(), definition));
        }
        Ok(())
    }

    fn named_window(&mut self, name: &Name) -> Result<WindowDefinition> {
        let mut windows = self.level().named_windows.iter();
        let found = windows
            .find(|(known, _)| *known == name.text)
            .map(|(_, window)| window.clone());
        found.ok_or_else(|| {
            error!(UNDEFINED_OBJECT, "window \"{}\" does not exist", name.text).at(name.at)
        })
    }

    fn window_definition(
        &mut self,
        window: &syntax::Window,
        at: Position,
    ) -> Result<WindowDefinition> {
        let mut definition = WindowDefinition::default();
        if let Some(base) = &window.base {
            definition = self.named_window(base)?;
            let (name, at) = (&base.text, base.at);
            if !window.partition_by.is_empty() {
                bail!(
                    WINDOWING_ERROR,
                    at,
                    "cannot override PARTITION BY clause of window \"{name}\""
                );
            }
            if !window.order_by.is_empty() && !definition.order_by.is_empty() {
                bail!(
                    WINDOWING_ERROR,
                    at,
                    "cannot override ORDER BY clause of window \"{name}\""
                );
            }
            if definition.frame.is_some() {
                bail!(
                    WINDOWING_ERROR,
                    at,
                    "cannot copy window \"{name}\" because it has a frame clause"
                );
            }
        }
        self.in_clause(Clause::WindowDefinition, |binder| {
            definition
                .partition_by
                .extend(binder.each(&window.partition_by, Self::settled)?);
            definition
                .order_by
                .extend(binder.each(&window.order_by, Self::sort_key)?);
            Ok(())
        })?;
        if let Some(frame) = &window.frame {
            if frame.units == FrameUnits::Groups && definition.order_by.is_empty() {
                bail!(
                    WINDOWING_ERROR,
                    at,
                    "GROUPS mode requires an ORDER BY clause"
                );
            }
            let mut bound = |bound| self.frame_bound(bound, frame.units, &definition.order_by);
            let (start, end) = (bound(&frame.start)?, bound(&frame.end)?);
            definition.frame = Some(Frame {
                units: frame.units,
                start,
                end,
                exclusion: frame.exclusion,
            });
        }
        Ok(definition)
    }

    fn frame_bound(
        &mut self,
        bound: &syntax::FrameBound,
        units: FrameUnits,
        order_by: &[SortKey],
    ) -> Result<FrameBound> {
        let mut offset = |offset| self.frame_offset(offset, units, order_by);
        Ok(match bound {
            syntax::FrameBound::Preceding(None) => FrameBound::UnboundedPreceding,
            syntax::FrameBound::Preceding(Some(distance)) => {
                FrameBound::Preceding(offset(distance)?)
            }
            syntax::FrameBound::CurrentRow => FrameBound::CurrentRow,
            syntax::FrameBound::Following(Some(distance)) => {
                FrameBound::Following(offset(distance)?)
            }
            syntax::FrameBound::Following(None) => FrameBound::UnboundedFollowing,
        })
    }

    fn frame_offset(
        &mut self,
        offset: &syntax::Expr,
        units: FrameUnits,
        order_by: &[SortKey],
    ) -> Result<Expr> {
        let construct = format!("{units:?}").to_uppercase();
        let offset = self.without_columns(offset, Clause::FrameOffset, &construct)?;
        let ty = match (units, order_by) {
            (FrameUnits::Range, [key]) => {
                resolve::range_offset(key.expr.ty(), offset.0.ty()).at(offset.1)?
            }
            (FrameUnits::Range, _) => {
                bail!(
                    WINDOWING_ERROR,
                    offset.1,
                    "RANGE with offset PRECEDING/FOLLOWING requires exactly one ORDER BY column"
                )
            }
            _ => Type::INT8,
        };
        self.require(offset, ty, &construct)
    }

    pub(super) fn window_call(&mut self, call: &Call) -> Result<Expr> {
        let (name, at) = (call.name.name.as_str(), call.name.at);
        if call.within_group {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "OVER is not supported for ordered-set aggregate {name}"
            );
        }
        let arguments = self.arguments(call)?;
        let resolved = resolve::window(name, &types_of(&arguments)).at(at)?;
        let is_aggregate = matches!(resolved.function, WindowFunction::Aggregate(_));
        Self::check_star(call, is_aggregate)?;
        if call.distinct {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "DISTINCT is not implemented for window functions"
            );
        }
        if !call.order_by.is_empty() {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "aggregate ORDER BY is not implemented for window functions"
            );
        }
        if call.filter.is_some() && !is_aggregate {
            bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "FILTER is not implemented for non-aggregate window functions"
            );
        }
        let arguments = self.convert_all(arguments, &resolved.arguments)?;
        for argument in &arguments {
            if let Some(at) = self.level().find_computed(argument, Computed::Window) {
                bail!(
                    WINDOWING_ERROR,
                    at,
                    "window function calls cannot be nested"
                );
            }
            if let Some(at) = self.level().find_computed(argument, Computed::Set) {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    at,
                    "window function calls cannot contain set-returning function calls"
                );
            }
        }
        self.check_placement(Computed::Window, at)?;
        let filter = self.call_filter(call)?;
        let window = match &call.over {
            Some(Over::Named(name)) => self.named_window(name)?,
            Some(Over::Inline(window)) => self.window_definition(window, at)?,
            None => WindowDefinition::default(),
        };
        let WindowDefinition {
            partition_by,
            order_by,
            frame,
        } = window;
        let frame = frame.unwrap_or_default();
        let call = WindowCall {
            function: resolved.function,
            arguments,
            filter,
            frame,
            ty: resolved.result,
        };
        let var = self.add_window_call(
            WindowGroup {
                partition_by,
                order_by,
                calls: Vec::new(),
            },
            call,
            at,
        );
        let groups = self.level().windows.len();
        self.nested(groups * QUERY_DEPTH, |binder| Ok(binder.read(var)))
    }

    fn add_window_call(&mut self, group: WindowGroup, call: WindowCall, at: Position) -> VarId {
        let groups = &mut self.level().windows;
        let alike = |known: &WindowGroup| {
            known.partition_by == group.partition_by && known.order_by == group.order_by
        };
        let index = groups.iter().position(alike).unwrap_or_else(|| {
            groups.push(group);
            groups.len() - 1
        });
        if let Some((var, _)) = groups[index].calls.iter().find(|(_, known)| *known == call) {
            return *var;
        }
        let var = self.computed_var(Computed::Window, call.function.name(), call.ty, at);
        self.level().windows[index].calls.push((var, call));
        var
    }

    pub(super) fn add_windows(&mut self, input: Plan) -> Plan {
        let groups = std::mem::take(&mut self.level().windows);
        groups.into_iter().fold(
            input,
            |input,
             WindowGroup {
                 partition_by,
                 order_by,
                 calls,
             }| {
                Plan::new(Op::Window(Box::new(Window {
                    input,
                    partition_by,
                    order_by,
                    calls,
                })))
            },
        )
    }
}
