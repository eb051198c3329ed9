//! The title and details of each operator.

use albireo_expr::{Expr, SortKey};
use itertools::Itertools;

use super::Printer;
use crate::optimizer::index_conditions;
use crate::plan::{Access, Aggregation, Join, JoinKind, Op, Plan, Scan, SetKind};
use crate::quote_identifier;

type Details = Vec<(&'static str, String)>;

impl Printer<'_> {
    pub(super) fn title(&self, plan: &Plan) -> String {
        let on = |what: &str, name: &str| format!("{what} on {}", quote_identifier(name));
        let title = match &plan.op {
            Op::Scan(scan) => return scan_title(scan),
            Op::Values { rows, .. } if rows.len() > 1 => "Values Scan".into(),
            Op::Values { .. } => "Result".into(),
            Op::SystemScan { view, .. } => on("System Scan", view.name),
            Op::Filter { .. } => "Filter".into(),
            Op::Project { .. } => "Project".into(),
            Op::Expand { calls, .. } => {
                format!(
                    "Function Scan on {}",
                    calls.iter().map(|call| call.function.name).join(", ")
                )
            }
            Op::Join(join) => join_title(join),
            Op::Aggregate(aggregation) if aggregation.groups.is_empty() => "Aggregate".into(),
            Op::Aggregate(_) => "HashAggregate".into(),
            Op::Window(_) => "WindowAgg".into(),
            Op::Sort { .. } => "Sort".into(),
            Op::Limit { .. } => "Limit".into(),
            Op::DistinctOn { .. } => "Unique".into(),
            Op::Append { .. } => "Append".into(),
            Op::SetOperation { kind, all, .. } => {
                let kind = if *kind == SetKind::Intersect {
                    "Intersect"
                } else {
                    "Except"
                };
                format!("HashSetOp {kind}{}", if *all { " All" } else { "" })
            }
            Op::With { name, .. } => format!("CTE {}", quote_identifier(name)),
            Op::CteScan { name, .. } => on("CTE Scan", name),
            Op::Recursive { .. } => "Recursive Union".into(),
            Op::Lock(_) => "LockRows".into(),
            Op::Insert(insert) => on("Insert", &insert.table.name),
            Op::Update(update) => on("Update", &update.target.table.name),
            Op::Delete(delete) => on("Delete", &delete.target.table.name),
        };
        if plan.vectorized {
            format!("Vectorized {title}")
        } else {
            title
        }
    }

    pub(super) fn details(&self, plan: &Plan) -> Details {
        let names = &self.names;
        let mut details = Details::new();
        if self.context.options.verbose {
            details.push((
                "Output",
                plan.output.iter().map(|var| names.var(*var)).join(", "),
            ));
        }
        details.extend(match &plan.op {
            Op::Values { rows, .. } if rows.is_empty() => vec![("One-Time Filter", "false".into())],
            Op::Scan(scan) => self.scan_details(scan),
            Op::Filter { conditions, .. } => vec![("Filter", self.all_of(conditions))],
            Op::Join(join) => self.join_details(join),
            Op::Aggregate(aggregation) => self.group_keys(aggregation),
            Op::Window(window) => vec![
                ("Partition Key", names.list(&window.partition_by)),
                ("Sort Key", self.sort_keys(&window.order_by)),
            ],
            Op::Sort { keys, keep, .. } => vec![
                ("Sort Key", self.sort_keys(keys)),
                ("Top Rows", names.list(keep)),
            ],
            Op::DistinctOn { keys, .. } => vec![("Group Key", names.list(keys))],
            Op::Insert(insert) => {
                let clause = insert.on_conflict.iter();
                let action = |updates: bool| if updates { "UPDATE" } else { "NOTHING" };
                clause
                    .map(|clause| {
                        (
                            "Conflict Resolution",
                            action(clause.update.is_some()).into(),
                        )
                    })
                    .collect()
            }
            _ => Vec::new(),
        });
        details.retain(|(_, detail)| !detail.is_empty());
        details
    }

    fn scan_details(&self, scan: &Scan) -> Details {
        let enforced = index_conditions(scan);
        let conditions = |wanted: bool| {
            let all = scan.filter.iter().enumerate();
            self.all_of(
                all.filter(|(position, _)| enforced.contains(position) == wanted)
                    .map(|(_, condition)| condition),
            )
        };
        let shards = (self.context.shards)(scan);
        let shards = if shards.is_empty() {
            "none".to_owned()
        } else {
            shards.iter().join(", ")
        };
        let pruning = if scan.routing.are_constant() {
            ""
        } else {
            "at run time"
        };
        vec![
            ("Index Cond", conditions(true)),
            ("Filter", conditions(false)),
            ("Shards", shards),
            ("Shard Pruning", pruning.to_owned()),
        ]
    }

    fn join_details(&self, join: &Join) -> Details {
        let keys = join.keys.iter().map(|key| {
            let (left, right) = (Box::new(key.left.clone()), Box::new(key.right.clone()));
            match key.nulls_equal {
                true => Expr::Same(left, right),
                false => Expr::Compare(albireo_expr::CompareOp::Eq, left, right),
            }
        });
        vec![
            ("Hash Cond", self.all_of(&keys.collect_vec())),
            ("Join Filter", self.all_of(&join.conditions)),
        ]
    }

    fn group_keys(&self, aggregation: &Aggregation) -> Details {
        let key = |position: &usize| &aggregation.groups[*position].1;
        match &aggregation.grouping_sets {
            None => vec![(
                "Group Key",
                self.names
                    .list(aggregation.groups.iter().map(|(_, expr)| expr)),
            )],
            Some(sets) => {
                let lists = sets
                    .sets
                    .iter()
                    .map(|set| format!("({})", self.names.list(set.iter().map(key))));
                lists.map(|list| ("Group Key", list)).collect()
            }
        }
    }

    fn sort_keys(&self, keys: &[SortKey]) -> String {
        keys.iter()
            .map(|key| key.display(&|var| self.names.var(var)))
            .join(", ")
    }

    fn all_of<'e>(&self, conditions: impl IntoIterator<Item = &'e Expr>) -> String {
        let shown = conditions
            .into_iter()
            .map(|condition| self.names.expr(condition))
            .collect_vec();
        if shown.len() > 1 {
            format!("({})", shown.join(" AND "))
        } else {
            shown.concat()
        }
    }
}

fn scan_title(scan: &Scan) -> String {
    let method = match &scan.access {
        Access::Rows => "Row Scan".to_owned(),
        Access::Columns => "Column Scan".to_owned(),
        Access::Index(access) => {
            let direction = if access.reverse { " Backward" } else { "" };
            let index = quote_identifier(&scan.table.indexes[access.index].name);
            format!("Index Scan{direction} using {index}")
        }
    };
    let names = [&scan.table.name, &scan.alias].into_iter().dedup();
    format!(
        "{method} on {}",
        names.map(|name| quote_identifier(name)).join(" ")
    )
}

fn join_title(join: &Join) -> String {
    let kind = match join.kind {
        JoinKind::Inner if join.keys.is_empty() => return "Nested Loop".to_owned(),
        JoinKind::Inner => "",
        JoinKind::Left => "Left ",
        JoinKind::Right => "Right ",
        JoinKind::Full => "Full ",
        JoinKind::Semi => "Semi ",
        JoinKind::Anti => "Anti ",
        JoinKind::RightSemi => "Right Semi ",
        JoinKind::RightAnti => "Right Anti ",
        JoinKind::Mark(_) => "Mark ",
    };
    format!(
        "{} {kind}Join",
        if join.keys.is_empty() {
            "Nested Loop"
        } else {
            "Hash"
        }
    )
}
