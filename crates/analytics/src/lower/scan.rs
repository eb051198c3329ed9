//! Column scans, and the parts of their filters that can skip whole morsels.

use std::ops::Bound::{Excluded, Included, Unbounded};

use albireo_columnar::{Predicate, Test};
use albireo_expr::{CompareOp, Expr, VarId};
use albireo_sql::plan::Scan;
use albireo_types::Result;

use super::join::plain_var;
use super::{KeyFilter, Lowering, Relation};
use crate::data::Shape;
use crate::kernel::Compiler;
use crate::operator::scan::{self, ScanSpec, range_predicate};

impl<'a> Lowering<'a, '_> {
    pub(super) fn scan(&mut self, plan: &'a Scan, filters: &[KeyFilter]) -> Result<Relation> {
        let scan = self.host.open_scan(plan)?;
        let shapes: Vec<Shape> = scan.columns().iter().map(Shape::of_scan_column).collect();
        let columns: Vec<(VarId, Shape)> = plan
            .columns
            .iter()
            .map(|(_, var)| *var)
            .zip(shapes.clone())
            .collect();
        let position = |var: VarId| columns.iter().position(|(column, _)| *column == var);

        let most_rows = scan.rows() as u64;
        let mut compiler = Compiler::new(
            self.host,
            &columns,
            most_rows as f64,
            self.environment.clone(),
        );
        let filter = compiler.conjunction(&plan.filter)?;
        let ranges = filter
            .conditions()
            .filter_map(|condition| condition.as_range());
        let mut predicates: Vec<Predicate> = ranges
            .map(|(column, range)| range_predicate(column, shapes[column], range))
            .collect();
        predicates.extend(plan.filter.iter().filter_map(|condition| {
            let (var, test) = pruning_test(condition, &mut compiler)?;
            Some(Predicate {
                column: position(var)?,
                test,
            })
        }));
        let join_keys = filters.iter().filter_map(|filter| {
            let column =
                position(filter.var).filter(|&column| shapes[column].narrow_range().is_some())?;
            Some((column, filter.keys.clone()))
        });
        let spec = ScanSpec {
            join_keys: join_keys.collect(),
            scan,
            shapes,
            predicates,
            filter,
        };
        Ok(Relation {
            streams: scan::scan(spec, self.runtime.threads),
            columns,
            most_rows,
        })
    }
}

fn pruning_test(condition: &Expr, compiler: &mut Compiler) -> Option<(VarId, Test)> {
    match condition {
        Expr::Compare(op, left, right) => {
            let mut sides = [(*op, left, right), (op.flipped(), right, left)].into_iter();
            let (op, var, value) = sides.find_map(|(op, column, other)| {
                Some((op, plain_var(column)?, compiler.try_constant(other)?))
            })?;
            let test = match op {
                _ if value.is_null() => Test::In(Vec::new()),
                CompareOp::Eq => Test::In(vec![value]),
                CompareOp::NotEq => Test::IsNotNull,
                CompareOp::Lt => Test::Range(Unbounded, Excluded(value)),
                CompareOp::LtEq => Test::Range(Unbounded, Included(value)),
                CompareOp::Gt => Test::Range(Excluded(value), Unbounded),
                CompareOp::GtEq => Test::Range(Included(value), Unbounded),
            };
            Some((var, test))
        }
        Expr::InSet(input, set) => Some((plain_var(input)?, Test::In(set.values.clone()))),
        Expr::IsNull(input) => Some((input.as_var()?, Test::IsNull)),
        Expr::Not(inner) => match &**inner {
            Expr::IsNull(input) => Some((input.as_var()?, Test::IsNotNull)),
            _ => None,
        },
        _ => None,
    }
}
