//! Checks, in builds with assertions, that a finished plan keeps its promises to the executors.

use albireo_types::{Error, Result};

use crate::plan::{Op, Plan, Query, SubqueryKind, VarSet};

pub fn validate(query: &Query) -> Result<()> {
    let mut defined = VarSet::new();
    check(&query.root, &VarSet::new(), &mut defined)?;
    let results = query.columns.iter().flatten().map(|column| column.var);
    require(
        &results.collect(),
        &query.root.output.iter().copied().collect(),
        "a result",
    )?;
    for subquery in query.subqueries.iter().flatten() {
        let mut known: VarSet = subquery.inputs.iter().copied().collect();
        check(&subquery.plan, &known, &mut VarSet::new())?;
        if let SubqueryKind::Any { operands, .. } = &subquery.kind {
            known.extend(operands.iter().copied());
        }
        known.extend(subquery.plan.output.iter().copied());
        require(
            &super::results_of(subquery).into_iter().collect(),
            &known,
            "a subquery's result",
        )?;
    }
    Ok(())
}

fn check(plan: &Plan, outer: &VarSet, defined: &mut VarSet) -> Result<()> {
    let mut known = outer.clone();
    for input in plan.inputs() {
        let is_lateral = matches!(&plan.op, Op::Join(join) if join.lateral);
        check(input, if is_lateral { &known } else { outer }, defined)?;
        known.extend(input.output.iter().copied());
    }
    let own: VarSet = plan.defined_vars().into_iter().collect();
    let takes_locked_row = matches!(plan.op, Op::Lock(_) | Op::Update(_) | Op::Delete(_));
    if own.intersects(defined) && !takes_locked_row {
        return Err(Error::internal("a plan defines a variable twice"));
    }
    defined.add_all(&own);
    known.add_all(&own);
    let mut read = VarSet::new();
    plan.for_each_read(|var| read.insert(var));
    require(&read, &known, "an operand")
}

fn require(needed: &VarSet, known: &VarSet, what: &str) -> Result<()> {
    match needed.iter().find(|var| !known.contains(*var)) {
        Some(var) => Err(Error::internal(format!(
            "a plan does not offer {var:?}, {what}"
        ))),
        None => Ok(()),
    }
}
