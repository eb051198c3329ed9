//! Random expressions of a given domain over the columns in scope, subqueries included.

use super::domains::{Domain, GENERIC, domain};
use super::generator::{Column, Generator, list};

const COMPARISONS: &str = "=; =; <>; <; <=; >; >=";

/// Only expressions at least this deep hold subqueries, which bounds how far those nest.
const SUBQUERY_DEPTH: usize = 2;

impl Generator {
    pub fn expression(
        &mut self,
        wanted: &'static Domain,
        scope: &[Column],
        depth: usize,
    ) -> String {
        if depth == 0 || self.chance(25) {
            return self.leaf(wanted, scope);
        }
        if depth >= SUBQUERY_DEPTH && !wanted.loose && self.chance(6) {
            return self.scalar_subquery(wanted, scope, depth);
        }
        let generic = wanted.templates.is_empty() || self.chance(15);
        let template = self.one_of(if generic { GENERIC } else { wanted.templates });
        self.fill(template, wanted, scope, depth - 1)
    }

    /// An expression of the domain of some column in scope.
    pub fn any_expression(&mut self, scope: &[Column], depth: usize) -> Column {
        let domain = self.likely_domain(scope);
        Column {
            sql: self.expression(domain, scope, depth),
            domain,
        }
    }

    fn likely_domain(&mut self, scope: &[Column]) -> &'static Domain {
        let wanted = self.any_domain();
        if scope.is_empty() || scope.iter().any(|column| column.domain.name == wanted.name) {
            wanted
        } else {
            self.pick(scope).domain
        }
    }

    pub fn column_of(&mut self, wanted: &Domain, scope: &[Column]) -> Option<String> {
        let columns: Vec<_> = scope
            .iter()
            .filter(|column| column.domain.name == wanted.name)
            .collect();
        (!columns.is_empty()).then(|| self.pick(&columns).sql.clone())
    }

    fn leaf(&mut self, wanted: &Domain, scope: &[Column]) -> String {
        match self.column_of(wanted, scope) {
            Some(column) if self.chance(80) => column,
            _ => self.literal(wanted),
        }
    }

    fn literal(&mut self, wanted: &Domain) -> String {
        let value = self.value(wanted, 4);
        let bare = value.trim_matches('\'');
        if wanted.name == "small" && bare != "NULL" {
            return format!("({bare})");
        }
        format!("{value}::{}", wanted.sql_type)
    }

    /// Fills in a template whose own domain is `own`.
    pub fn fill(
        &mut self,
        template: &str,
        own: &'static Domain,
        scope: &[Column],
        depth: usize,
    ) -> String {
        let shared = self.likely_domain(scope);
        let mut operands: Vec<String> = Vec::new();
        let mut pieces = template.split('{');
        let mut sql = pieces.next().unwrap().to_owned();
        for piece in pieces {
            let (name, rest) = piece.split_once('}').unwrap();
            let operand = match name {
                "1" => operands[0].clone(),
                "T" => self.expression(own, scope, depth),
                "A" => self.expression(shared, scope, depth),
                _ => self.expression(domain(name), scope, depth),
            };
            sql = sql + &operand + rest;
            operands.push(operand);
        }
        sql
    }

    /// Often a column against constants, which is what indexes and pruning act on.
    pub fn condition(&mut self, scope: &[Column], depth: usize) -> String {
        let column = self.any_expression(scope, 0);
        let (sql, comparison) = (&column.sql, self.one_of(COMPARISONS));
        // Without a type, a constant takes the column's and becomes a parameter of a cached plan.
        let [first, second] = [(); 2].map(|()| match self.chance(50) {
            true => self.literal(column.domain),
            false => self.value(column.domain, 2),
        });
        match self.below(14) {
            0..3 => format!("{sql} {comparison} {first}"),
            3 => format!("{sql} BETWEEN SYMMETRIC {first} AND {second}"),
            4 => format!("{sql} IN ({first}, {second})"),
            5 | 6 if depth > 0 => {
                let [left, right] = [(); 2].map(|()| self.condition(scope, depth - 1));
                format!("({left} {} {right})", self.one_of("AND; OR; OR"))
            }
            10 if depth > 0 => {
                // The optimizer factors out what the arms share.
                let [shared, left, right] = [(); 3].map(|()| self.condition(scope, 0));
                format!("({shared} AND {left} OR {right} AND {shared})")
            }
            7..10 if depth >= SUBQUERY_DEPTH => self.subquery_test(scope, depth),
            _ => self.expression(domain("bool"), scope, depth.max(1)),
        }
    }

    /// An equality between columns of two scopes. Every table has a `small` column.
    pub fn equality(&mut self, left: &[Column], right: &[Column]) -> String {
        let preferred = if self.chance(50) {
            self.any_domain()
        } else {
            domain("small")
        };
        for wanted in [preferred, domain("small")] {
            if let (Some(left), Some(right)) =
                (self.column_of(wanted, left), self.column_of(wanted, right))
            {
                return format!("{left} = {right}");
            }
        }
        panic!("a relation has no small column");
    }

    /// A subquery's clauses from FROM on, its columns, and a sort key that tells its rows apart.
    pub fn inner_query(&mut self, outer: &[Column], depth: usize) -> (String, Vec<Column>, String) {
        let source = if self.chance(20) {
            self.source_within(0)
        } else {
            self.simple_source(0)
        };
        let inner = source.columns;
        let both = [outer, &inner].concat();
        let correlates = outer.iter().any(|column| column.domain.name == "small");
        let condition = match self.below(if correlates { 5 } else { 1 }) {
            0 => self.condition(&inner, depth - 1),
            1 => self.condition(&both, depth - 1),
            2 => self
                .equality(&inner, outer)
                .replace('=', self.one_of(COMPARISONS)),
            _ => {
                self.uses("correlated subquery");
                format!(
                    "{} AND {}",
                    self.equality(&inner, outer),
                    self.condition(&both, depth - 1)
                )
            }
        };
        (
            format!("FROM {} WHERE {condition}", source.sql),
            inner,
            list(source.ids),
        )
    }

    fn subquery_test(&mut self, scope: &[Column], depth: usize) -> String {
        let (clauses, inner, _) = self.inner_query(scope, depth);
        let item = self.any_expression(&inner, 0);
        let operand = self.leaf(item.domain, scope);
        let small = self.column_of(domain("small"), &inner).unwrap();
        let outer = self.leaf(domain("small"), scope);
        let tail = match self.below(10) {
            0 => {
                let call = self
                    .one_of("count(*); avg(@); coalesce(min(@), 0)")
                    .replace('@', &small);
                return format!(
                    "{outer} {} (SELECT {call} {clauses})",
                    self.one_of(COMPARISONS)
                );
            }
            1 => {
                let (test, items) = (self.one_of("IN; NOT IN"), format!("{}, {small}", item.sql));
                return format!("({operand}, {outer}) {test} (SELECT {items} {clauses})");
            }
            2 => " GROUP BY 1 HAVING count(*) > 1",
            3 => " ORDER BY 1 LIMIT 3",
            _ => "",
        };
        let subquery = format!("(SELECT {} {clauses}{tail})", item.sql);
        match self.uses_one_of("EXISTS; NOT EXISTS; IN; NOT IN; ANY; ALL") {
            test @ ("EXISTS" | "NOT EXISTS") => format!("{test} {subquery}"),
            test @ ("IN" | "NOT IN") => format!("{operand} {test} {subquery}"),
            quantifier => format!(
                "{operand} {} {quantifier} {subquery}",
                self.one_of(COMPARISONS)
            ),
        }
    }

    fn scalar_subquery(
        &mut self,
        wanted: &'static Domain,
        scope: &[Column],
        depth: usize,
    ) -> String {
        self.uses("scalar subquery");
        let (clauses, inner, ids) = self.inner_query(scope, depth);
        // An aggregate over no column of its own query would belong to the outer one.
        let small = self.column_of(domain("small"), &inner).unwrap();
        match wanted.name {
            "small" if self.chance(60) => format!("(SELECT max({small}) {clauses})"),
            "int8" => format!(
                "(SELECT {} {clauses})",
                self.one_of("count(*); sum(@)").replace('@', &small)
            ),
            "ints" => format!("ARRAY(SELECT {small} {clauses} ORDER BY 1 LIMIT 4)"),
            _ => {
                let item = self.leaf(wanted, &inner);
                format!("(SELECT {item} {clauses} ORDER BY {ids} LIMIT 1)")
            }
        }
    }
}
