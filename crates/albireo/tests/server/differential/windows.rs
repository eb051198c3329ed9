//! Random calls of window functions. One whose result depends on the order of peers sorts by the
//! rows' ids too.

use super::domains::domain;
use super::generator::{Column, DIRECTIONS, Generator, list};
use super::sources::Source;

impl Generator {
    pub fn window_call(&mut self, source: &Source) -> Column {
        let scope = &source.columns;
        let partition = match self.chance(60) {
            true => format!("PARTITION BY {} ", self.pick(scope).sql),
            false => String::new(),
        };
        let key = self.pick(scope);
        let by_key = format!("ORDER BY {} {}", key.sql, self.one_of(DIRECTIONS));
        let by_row = format!("{by_key}, {}", list(&source.ids));
        let filled = |generator: &mut Self, templates, domain| {
            let template = generator.one_of(templates);
            Column {
                sql: generator.fill(template, domain, scope, 1),
                domain,
            }
        };
        let (call, window) = match self.below(10) {
            0 => {
                self.uses("ranking");
                let (calls, result) = self.pick(&[
                    ("rank(); dense_rank()", "int8"),
                    ("percent_rank(); cume_dist()", "double"),
                ]);
                (filled(self, calls, domain(result)), by_key)
            }
            1 => (
                {
                    let (call, result) =
                        self.pick(&[("row_number()", "int8"), ("ntile(3)", "small")]);
                    filled(self, call, domain(result))
                },
                by_row,
            ),
            2 => (
                filled(self, "lag({T}); lead({T}, 2); lag({T}, 1, {T})", key.domain),
                by_row,
            ),
            3 => {
                let call = filled(
                    self,
                    "first_value({T}); last_value({T}); nth_value({T}, 2)",
                    key.domain,
                );
                (call, format!("{by_row} {}", self.frame("ROWS", "1; 2")))
            }
            4 => (
                self.aggregate(scope, 1),
                self.pick(&[String::new(), by_key]),
            ),
            5 | 6 => (
                self.aggregate(scope, 1),
                format!("{by_row} {}", self.frame("ROWS", "0; 1; 3")),
            ),
            _ => {
                let frame = match key.domain.name {
                    "small" | "int8" | "float" | "money" | "numeric" => {
                        self.frame("RANGE", "0; 1; 5")
                    }
                    "day" | "moment" | "timestamptz" | "interval" => {
                        self.frame("RANGE", "interval '1 day'; interval '2 months'")
                    }
                    _ => self.frame("GROUPS", "0; 1; 2"),
                };
                (self.aggregate(scope, 1), format!("{by_key} {frame}"))
            }
        };
        Column {
            sql: format!("{} OVER ({partition}{window})", call.sql),
            ..call
        }
    }

    fn frame(&mut self, units: &'static str, offsets: &'static str) -> String {
        const BOUNDS: [&str; 5] = [
            "UNBOUNDED PRECEDING",
            "@ PRECEDING",
            "CURRENT ROW",
            "@ FOLLOWING",
            "UNBOUNDED FOLLOWING",
        ];
        let first = self.below(4);
        let last = first.max(1 + self.below(4));
        let [start, end] =
            [first, last].map(|bound| BOUNDS[bound].replace('@', self.one_of(offsets)));
        let mut frame = format!("{} BETWEEN {start} AND {end}", self.uses(units));
        if self.chance(15) {
            frame += &format!(
                " {} {}",
                self.uses("EXCLUDE"),
                self.one_of("CURRENT ROW; GROUP; TIES")
            );
        }
        frame
    }
}
