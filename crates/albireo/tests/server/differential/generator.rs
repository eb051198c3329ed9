//! The state from which statements are generated, and the choices that they all make.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::domains::{DOMAINS, Domain};

pub const DIRECTIONS: &str = "; ; DESC; NULLS FIRST; DESC NULLS LAST";

#[derive(Clone)]
pub struct Column {
    /// A name, or in a query any expression.
    pub sql: String,
    pub domain: &'static Domain,
}

/// A table or a view. Besides `columns` it has an `id`, which no two rows share.
#[derive(Clone)]
pub struct Table {
    pub name: String,
    pub columns: Vec<Column>,
    pub has_primary_key: bool,
}

/// What a rollback restores.
#[derive(Clone, Default)]
pub struct Schema {
    pub tables: Vec<Table>,
    pub views: Vec<Table>,
    pub indexes: Vec<String>,
}

pub struct Generator {
    random: StdRng,
    pub schema: Schema,
    /// The constructs in the statement that is being generated.
    pub constructs: BTreeSet<&'static str>,
    /// The highest row id so far.
    pub last_id: usize,
    names: usize,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            schema: Schema::default(),
            constructs: BTreeSet::new(),
            last_id: 0,
            names: 0,
        }
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.random.random_range(0..limit)
    }

    pub fn chance(&mut self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items
            .choose(&mut self.random)
            .expect("something to pick")
            .clone()
    }

    /// One of the choices in a list separated by `;`.
    pub fn one_of(&mut self, choices: &'static str) -> &'static str {
        self.pick(&choices.split(';').collect::<Vec<_>>()).trim()
    }

    /// From one to `most` different items.
    pub fn some_of<T: Clone>(&mut self, items: &[T], most: usize) -> Vec<T> {
        let count = 1 + self.below(most);
        items.sample(&mut self.random, count).cloned().collect()
    }

    /// From one to `most` results of `make`.
    pub fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..=self.below(most)).map(|_| make(self)).collect()
    }

    pub fn uses(&mut self, construct: &'static str) -> &'static str {
        self.constructs.insert(construct);
        construct
    }

    /// As `one_of`, for choices that are constructs.
    pub fn uses_one_of(&mut self, choices: &'static str) -> &'static str {
        let choice = self.one_of(choices);
        self.uses(choice)
    }

    pub fn fresh_name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    /// Domains that have few expressions are picked less often.
    pub fn any_domain(&mut self) -> &'static Domain {
        let weight = |domain: &Domain| if domain.templates.is_empty() { 1 } else { 8 };
        DOMAINS.choose_weighted(&mut self.random, weight).unwrap()
    }

    /// A quoted value without a type, or null.
    pub fn value(&mut self, domain: &Domain, null_percent: usize) -> String {
        if self.chance(null_percent) {
            return "NULL".to_owned();
        }
        let value = self.pick(&domain.values.split('|').collect::<Vec<_>>());
        format!("'{}'", value.replace('\'', "''"))
    }
}

pub fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items
        .into_iter()
        .map(|item| item.as_ref().to_owned())
        .collect();
    items.join(", ")
}

impl AsRef<str> for Column {
    fn as_ref(&self) -> &str {
        &self.sql
    }
}

impl Table {
    /// Its columns as a query names them.
    pub fn columns_as(&self, alias: &str) -> Vec<Column> {
        let qualify = |column: &Column| Column {
            sql: format!("{alias}.{}", column.sql),
            ..*column
        };
        self.columns.iter().map(qualify).collect()
    }
}
